// The kernel's vDSO finds its data relative to its own address, and belongs to no file.
// partly: the vDSO is left alone
#include "hazard.h"
#include <sched.h>
#include <time.h>

uint64_t step(uint64_t i, unsigned rare) {
    struct timespec before, after;
    clockid_t clock = rare ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC;
    CHECK(clock_gettime(clock, &before) == 0);
    for (int turn = 0; turn < 5; turn++) i = ordinary(i);
    CHECK(clock_gettime(clock, &after) == 0 && after.tv_sec >= before.tv_sec);
    CHECK(time(nullptr) > 1000000000 && sched_getcpu() >= 0);
    return i;
}
