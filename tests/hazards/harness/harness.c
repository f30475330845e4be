// The main() of every hazard program: runs rounds of step() and obeys commands on standard input.
//
//   rare                   take the rare paths, and print what they return
//   blend                  from now on take them all the time, so that a profile sees them too
//   watch START END ...    sample the program counter, and say how often it lay in those ranges
//   (end of input)         take the rare paths and the last step, then exit
//
// Each answer ends with a line that starts with "ready". Every round is compared with the first
// of its kind, so damage done while a profiler comes or goes is caught as well.
#include "hazard.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>

#define SAMPLE_SIGNAL (SIGRTMIN + 7)

enum { STRIDE = STEPS / RARE_STEPS, SAMPLES = 200, MAX_RANGES = 64, LIFETIME_SECONDS = 300 };

struct plan {
    unsigned char rare[STEPS];
    int ran;
    uint64_t first[STEPS];
};

static struct plan usual, unusual, final;
static uint64_t results[STEPS];
static volatile uintptr_t sampled_pc;

__attribute__((weak)) void setup(void) {}

OPAQUE uint64_t ordinary(uint64_t value) {
    for (unsigned turn = 0; turn < 12; turn++) value = value & 64 ? mix(value, turn) : value * 5 + 77;
    return value;
}

uint64_t wait_for(pid_t child) {
    int status;
    CHECK(child > 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Every plan goes through the same instructions, so this loop is in the copy for all of them.
OPAQUE void run_round(struct plan *plan) {
    for (uint64_t i = 0; i < STEPS; i++) results[i] = step(i, plan->rare[i]);
    if (!plan->ran) memcpy(plan->first, results, sizeof results);
    plan->ran = 1;
    if (memcmp(plan->first, results, sizeof results) == 0) return;
    for (int i = 0, shown = 0; i < STEPS; i++)
        if (results[i] != plan->first[i] && shown++ < 4)
            dprintf(2, "step(%d, %d) was %" PRIx64 ", is %" PRIx64 "\n", i, plan->rare[i],
                    plan->first[i], results[i]);
    _exit(98);
}

static void report_round(struct plan *plan) {
    run_round(plan);
    uint64_t all = 0;
    for (int i = 0; i < STEPS; i++) {
        all = mix(all, results[i]);
        if (plan->rare[i]) dprintf(1, "step(%d, %d) = %" PRIx64 "\n", i, plan->rare[i], results[i]);
    }
    dprintf(1, "all steps = %" PRIx64 "\n", all);
}

static void on_sample(int number, siginfo_t *info, void *context) {
    sampled_pc = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
}

// A one-shot timer for each sample, so that a slow machine cannot drown in signals.
static void watch(char *arguments) {
    uintptr_t bounds[2 * MAX_RANGES];
    size_t count = 0;
    while (count < COUNT(bounds) && (bounds[count] = strtoull(arguments, &arguments, 0))) count++;

    struct sigaction action = {.sa_sigaction = on_sample, .sa_flags = SA_SIGINFO | SA_RESTART}, old;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
    event._sigev_un._tid = gettid();
    timer_t timer;
    CHECK(sigaction(SAMPLE_SIGNAL, &action, &old) == 0);
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    int inside = 0;
    for (int sample = 0; sample < SAMPLES; sample++) {
        // A timer that fires before the call returns samples only that call.
        long nanoseconds = 30000 + 105 * sample;
        do {
            struct itimerspec delay = {.it_value.tv_nsec = nanoseconds *= 2};
            sampled_pc = 0;
            CHECK(timer_settime(timer, 0, &delay, nullptr) == 0);
        } while (sampled_pc && nanoseconds < 10000000);
        while (!sampled_pc) run_round(&usual);
        for (size_t at = 0; at + 1 < count; at += 2)
            inside += bounds[at] <= sampled_pc && sampled_pc < bounds[at + 1];
    }
    CHECK(timer_delete(timer) == 0 && sigaction(SAMPLE_SIGNAL, &old, nullptr) == 0);
    dprintf(1, "ready %d %d\n", inside, SAMPLES);
}

// Usual rounds keep most of the time, however slow the rare paths are.
static void work_until_input(int blend) {
    double deadline = now() + LIFETIME_SECONDS;
    struct pollfd input = {.fd = 0, .events = POLLIN};
    while (poll(&input, 1, 0) <= 0) {
        double start = now();
        CHECK(start < deadline);
        if (blend) run_round(&unusual);
        double until = now() + 3 * (now() - start) + 200e-6;
        do {
            for (int round = 0; round < 4; round++) run_round(&usual);
        } while (now() < until);
    }
}

static int serve(void) {
    run_round(&usual);
    dprintf(1, "ready\n");
    for (int blend = 0;;) {
        work_until_input(blend);
        char command[4096] = {0};
        if (TEMP_FAILURE_RETRY(read(0, command, sizeof command - 1)) <= 0) break;
        if (strncmp(command, "watch", 5) == 0) {
            watch(command + 5);
            continue;
        }
        if (strcmp(command, "blend\n") == 0) {
            blend = 1;
        } else {
            CHECK(strcmp(command, "rare\n") == 0);
            report_round(&unusual);
        }
        dprintf(1, "ready\n");
    }
    report_round(&final);
    return 0;
}

// A program may define this to serve from somewhere other than the main thread's own stack.
__attribute__((weak)) int host(int (*body)(void)) { return body(); }

int main(void) {
    for (int rare = 1; rare <= RARE_STEPS; rare++) unusual.rare[rare * STRIDE - 2] = rare;
    final = unusual;
    final.rare[STEPS - 1] = LAST;
    setup();
    return host(serve);
}
