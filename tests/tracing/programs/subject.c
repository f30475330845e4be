/* One scenario for each thing that a collector must get right; the first argument names it. */

#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* Runs exactly 2 * rounds instructions in its loop. */
static void spin(long rounds) { __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds)); }

static void *spinner(void *rounds) {
  spin((long)rounds);
  return nullptr;
}

static int threads(long rounds) {
  pthread_t all[4];
  for (int i = 0; i < 4; i++) pthread_create(&all[i], nullptr, spinner, (void *)rounds);
  for (int i = 0; i < 4; i++) pthread_join(all[i], nullptr);
  return 0;
}

static volatile sig_atomic_t handled;
static char *guarded;

static void count(int number) {
  handled++;
  if (number == SIGSEGV) mprotect(guarded, 4096, PROT_READ | PROT_WRITE);
}

/* Signals that are raised, that come from a fault, and that interrupt a loop. */
static int signals(void) {
  signal(SIGUSR1, count), signal(SIGSEGV, count), signal(SIGALRM, count);
  for (int i = 0; i < 5; i++) raise(SIGUSR1);
  guarded = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *(volatile char *)guarded = 1;
  for (int expected = 7; expected <= 200; expected++) {
    ualarm(300, 0);
    while (handled < expected) {}
  }
  printf("%d handled\n", handled);
  return 0;
}

static int children(long rounds) {
  pid_t child = fork();
  int forked, spawned;
  if (child == 0) spin(rounds), exit(3);
  waitpid(child, &forked, 0);
  posix_spawnp(&child, "sh", nullptr, nullptr, (char *[]){"sh", "-c", "exit 4", nullptr}, environ);
  waitpid(child, &spawned, 0);
  printf("%d %d\n", WEXITSTATUS(forked), WEXITSTATUS(spawned));
  return 0;
}

/* Code that is replaced at the same address. */
static int generated(void) {
  char *code = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int nops = 1; nops <= 2; nops++) {
    mprotect(code, 4096, PROT_READ | PROT_WRITE);
    memset(code, 0x90, 100 * nops), code[100 * nops] = 0xc3;
    mprotect(code, 4096, PROT_READ | PROT_EXEC);
    ((void (*)(void))code)();
  }
  return 0;
}

/* More blocks than a buffer holds, with no backward branch among them. */
static int forward(long rounds) {
  while (rounds--) __asm__ volatile(".rept 20000; jmp 1f; 1:; .endr");
  return 0;
}

/* Keeps values in the flags and in a vector register while buffers fill. */
static int registers(long rounds) {
  long lanes[2] = {1, 2}, carry = 0;
  __asm__ volatile("movdqu %0, %%xmm0; movdqa %%xmm0, %%xmm1; stc; 1: paddq %%xmm1, %%xmm0; loop 1b;"
                   "adc $0, %1; movdqu %%xmm0, %0"
                   : "+m"(lanes), "+r"(carry), "+c"(rounds)
                   :
                   : "xmm0", "xmm1");
  printf("%ld %ld %ld\n", lanes[0], lanes[1], carry);
  return 0;
}

/* Spins for as many rounds as each line says, and answers. */
static void *serve(void *unused) {
  for (long rounds; scanf("%ld", &rounds) == 1; fflush(stdout)) spin(rounds), puts("done");
  return unused;
}

/* Stops as database servers do: SIGTERM is blocked everywhere, and one thread waits for it. */
static int server(void) {
  sigset_t stop;
  pthread_t worker;
  int number;
  sigemptyset(&stop), sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);
  pthread_create(&worker, nullptr, serve, nullptr);
  sigwait(&stop, &number);
  _exit(42);
}

int main(int count, char **words) {
  const char *name = words[1];
  long rounds = count > 2 ? atol(words[2]) : 1;
  if (!strcmp(name, "spin")) return spin(rounds), puts("spun"), 7;
  if (!strcmp(name, "threads")) return threads(rounds);
  if (!strcmp(name, "signals")) return signals();
  if (!strcmp(name, "children")) return children(rounds);
  if (!strcmp(name, "generated")) return generated();
  if (!strcmp(name, "forward")) return forward(rounds);
  if (!strcmp(name, "registers")) return registers(rounds);
  if (!strcmp(name, "server")) return server();
  if (!strcmp(name, "exec")) return execlp("echo", "echo", "next", nullptr);
  if (!strcmp(name, "failed-exec")) return execl("/", "/", nullptr), spin(rounds), 0;
  if (!strcmp(name, "last-thread")) pthread_exit(nullptr);
  if (!strcmp(name, "crash")) __builtin_trap();
  return 2;
}
