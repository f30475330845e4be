// The process under test. It answers each line of input with one line, and aborts as soon as it
// notices anything that it could not have noticed natively.
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(fact) ((fact) ? (void)0 : (dprintf(2, "subject, line %d: %m\n", __LINE__), abort()))

enum { SITES = 10000, STRIDE = 256, MARK = 1 << 20 };
extern "C" {
// Site i returns i, and the tests' copy of it returns i + MARK.
extern char sites[], spin[], critical[];
long relay(long (*)());
long registers_survive(long system_call);
}

static std::atomic<long> signals_taken, signals_sent, answers_given;
static std::atomic<bool> quiet;

static long marked_sites() {
    long marked = 0;
    for (long i = 0; i < SITES; i++) {
        long value = ((long (*)())(sites + i * STRIDE))();
        CHECK(value == i || value == i + MARK);
        marked += value != i;
    }
    return marked;
}

static void start(void (*body)(long), long argument = 0) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    pthread_attr_setdetachstate(&small, PTHREAD_CREATE_DETACHED);
    CHECK(pthread_create(&thread, &small, (void *(*)(void *))body, (void *)argument) == 0);
}

static void block_signals(int how) {
    sigset_t one;
    sigemptyset(&one), sigaddset(&one, SIGRTMIN);
    pthread_sigmask(how, &one, nullptr);
}

static void wait_forever(long kind) {
    int ends[2];
    char byte;
    epoll_event event;
    sigset_t never;
    sigemptyset(&never), sigaddset(&never, SIGUSR1);
    timeval limit = {900};
    timespec time = {900};
    switch (kind) {
    case 0: poll(nullptr, 0, 900000); break;
    case 1: epoll_wait(epoll_create1(0), &event, 1, -1); break;
    case 2: epoll_pwait(epoll_create1(0), &event, 1, 900000, &never); break;
    case 3: sigtimedwait(&never, nullptr, &time); break;
    case 4: nanosleep(&time, nullptr); break;
    case 5: sigsuspend(&never); break;
    default:
        socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
        setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
        recv(ends[0], &byte, 1, 0);
    }
    CHECK(!"the wait ended");
}

// Keeps known values in its registers and red zone, in user code and in a system call by turns.
static void grind() {
    block_signals(SIG_UNBLOCK);
    for (long round = 0;; round++) {
        CHECK(registers_survive(round % 8 != 0));
        sigset_t mask;
        pthread_sigmask(SIG_SETMASK, nullptr, &mask);
        CHECK(!sigismember(&mask, SIGTERM));
    }
}

static void keep_doing(long chore) {
    for (;; usleep(500)) {
        if (chore == 0) marked_sites(), usleep(5000);
        if (chore == 1) start([](long) {});
        if (chore == 2 && !quiet) signals_sent += sigqueue(getpid(), SIGRTMIN, {}) == 0;
    }
}

static void filter(int call, unsigned argument_bits, unsigned action) {
    sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, (unsigned)call, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET, argument_bits, 0, 1),
        BPF_STMT(BPF_RET, action),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    sock_fprog program = {6, code};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void *return_address;

// Throws through `relay`, and gives where that ran. If asked, the exception also passes through the
// loader's iteration, which not even natively works with a static unwinder.
static long throw_through_relay(bool iterating) {
    static bool iterates;
    iterates = iterating;
    try {
        relay([]() -> long {
            return_address = __builtin_return_address(0);
            if (!iterates) throw 7;
            return dl_iterate_phdr([](dl_phdr_info *, size_t, void *) -> int { throw 7; }, nullptr);
        });
    } catch (int) {
        return (long)return_address;
    }
    abort();
}

// The delay starts with the answer, which an earlier exec would swallow.
static void exec_soon(long delay) {
    while (!answers_given) usleep(100);
    usleep(delay), execl("/proc/self/exe", "subject", nullptr);
}

static void serve(long);

static long obey(const char *line) {
    char word[32], text[256] = "";
    sscanf(line, "%31s %255s", word, text);
    long number = atol(text);
    static void *library;
    auto is = [&](const char *command) { return strcmp(word, command) == 0; };
    if (is("sites")) return (long)sites;
    if (is("relay")) return (long)relay;
    if (is("spin")) return (long)spin;
    if (is("critical")) return (long)critical;
    if (is("marked")) return marked_sites();
    if (is("throw")) return throw_through_relay(number);
    if (is("idle")) while (number--) start(wait_forever, 0);
    if (is("wait")) start(wait_forever, number);
    if (is("chore")) start(keep_doing, number);
    if (is("spinner")) start((void (*)(long))spin);
    if (is("lost-signals")) return quiet = true, signals_sent - signals_taken;
    if (is("no-huge")) return prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    if (is("huge-disabled")) return prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0);
    if (is("lock-memory")) return mlockall(MCL_FUTURE);
    if (is("become")) return setuid(number);
    if (is("deny-exec")) return prctl(65, 1, 0, 0, 0);
    if (is("kill-on-exec")) filter(SYS_mprotect, PROT_EXEC, SECCOMP_RET_KILL_PROCESS);
    if (is("kill-on-mprotect")) filter(SYS_mprotect, ~0u, SECCOMP_RET_KILL_PROCESS);
    if (is("kill-on-madvise")) filter(SYS_madvise, ~0u, SECCOMP_RET_KILL_PROCESS);
    if (is("strict")) return prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
    if (is("jit")) return (long)mmap(nullptr, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (is("symbol")) return (long)dlsym(RTLD_DEFAULT, text);
    if (is("open")) return (long)dlsym(library = dlopen(text, RTLD_LAZY), "plugin");
    if (is("open-apart")) return (long)dlsym(library = dlmopen(LM_ID_NEWLM, text, RTLD_LAZY), "plugin");
    if (is("call")) return ((long (*)())dlsym(library, "plugin"))();
    if (is("call-through-relay")) return ((long (*)(void *))dlsym(library, "attempt"))((void *)relay);
    if (is("close")) return dlclose(library);
    if (is("exec")) execl("/proc/self/exe", "subject", nullptr);
    if (is("exec-soon")) {
        answers_given = 0;
        start(exec_soon, number);
    }
    if (is("vfork")) {
        static char stack[1 << 16];
        auto child = [](void *) { return dprintf(1, "0\n"), usleep(200000), marked_sites() != 0 ? 1 : 0; };
        int status;
        waitpid(clone(child, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, nullptr), &status, 0);
        return status;
    }
    if (is("fork")) {
        // The child takes over the conversation, and ends with the parent.
        if (fork()) wait(nullptr), _exit(0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        return getpid();
    }
    // From here on the main thread, which is the one that is borrowed, does something else.
    if (is("main-exits")) start(serve), pthread_exit(nullptr);
    if (is("main-grinds")) start(serve), grind();
    if (is("main-waits")) start(serve), wait_forever(number);
    return 0;
}

static void serve(long) {
    char line[300];
    for (long answer = 0;; answer = obey(line)) {
        CHECK(write(1, line, sprintf(line, "%ld\n", answer)) > 0);
        answers_given++;
        long size = read(0, line, sizeof line - 1);
        CHECK(size >= 0);
        if (size == 0) _exit(0);
        line[size] = 0;
    }
}

int main() {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGRTMIN, [](int) { signals_taken++; });
    block_signals(SIG_BLOCK);
    serve(0);
}
