// A signalfd made at the start still delivers once the profiler has gone.
#include "hazard.h"
#include <signal.h>
#include <sys/signalfd.h>

static int descriptor;

static uint64_t round_trip(int value) {
    struct signalfd_siginfo info;
    CHECK(sigqueue(getpid(), SIGUSR1, (union sigval){.sival_int = value}) == 0);
    CHECK(read(descriptor, &info, sizeof info) == sizeof info);
    return mix(info.ssi_signo, info.ssi_int);
}

void setup(void) {
    sigset_t wanted;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1);
    CHECK(sigprocmask(SIG_BLOCK, &wanted, nullptr) == 0);
    CHECK((descriptor = signalfd(-1, &wanted, SFD_CLOEXEC)) >= 0);
    CHECK(round_trip(5) == mix(SIGUSR1, 5));
}

uint64_t step(uint64_t i, unsigned rare) { return rare ? round_trip(rare) : ordinary(i); }
