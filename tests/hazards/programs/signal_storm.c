// A timer interrupts the copy anywhere, and its handler runs the same hot code.
#include "hazard.h"
#include <signal.h>
#include <sys/time.h>

static volatile uint64_t ticks, expected;

static void on_tick(int number) {
    CHECK(ordinary(7) == expected);
    ticks++;
}

void setup(void) {
    expected = ordinary(7);
    signal(SIGALRM, on_tick);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, nullptr) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    uint64_t before = ticks, result = ordinary(i);
    while (rare && ticks == before) CHECK(ordinary(i) == result);
    return result;
}
