// Dispositions, the mask, pending signals and a running timer are as the program left them.
#include "hazard.h"
#include <signal.h>
#include <sys/time.h>

static void handler(int number) {}

void setup(void) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_NODEFER};
    sigaddset(&action.sa_mask, SIGHUP);
    CHECK(sigaction(SIGUSR1, &action, nullptr) == 0 && sigaction(SIGILL, &action, nullptr) == 0);
    signal(SIGPIPE, SIG_IGN);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR2), sigaddset(&blocked, SIGRTMIN), sigaddset(&blocked, SIGBUS);
    CHECK(sigprocmask(SIG_BLOCK, &blocked, nullptr) == 0);
    CHECK(raise(SIGUSR2) == 0 && kill(getpid(), SIGRTMIN) == 0);
    CHECK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){{900, 0}, {900, 0}}, nullptr) == 0);
}

static uint64_t dispositions(void) {
    uint64_t hash = 0;
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, nullptr, &action) != 0) continue;
        hash = mix(hash, action.sa_handler == handler ? 2 : (uintptr_t)action.sa_handler);
        if (action.sa_handler == handler)
            hash = mix(mix(hash, action.sa_flags), sigismember(&action.sa_mask, SIGHUP));
    }
    return hash;
}

uint64_t step(uint64_t i, unsigned rare) {
    union { sigset_t set; uint64_t bits; } signals;
    struct itimerval timer;
    stack_t stack;
    switch (rare) {
    case 1: return dispositions();
    case 2: sigprocmask(SIG_BLOCK, nullptr, &signals.set); return signals.bits;
    case 3: sigpending(&signals.set); return signals.bits;
    case 4: getitimer(ITIMER_VIRTUAL, &timer); return timer.it_interval.tv_sec;
    case 5: sigaltstack(nullptr, &stack); return stack.ss_flags;
    default: return ordinary(i);
    }
}
