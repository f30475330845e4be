// As in mysqld, every thread blocks the stop signals and one collects them with sigwait.
#include "hazard.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

static sigset_t wanted;
static sem_t arrived;
static int received;

static void *collect(void *unused) {
    for (;;) CHECK(sigwait(&wanted, &received) == 0 && sem_post(&arrived) == 0);
}

static uint64_t round_trip(int number) {
    CHECK(kill(getpid(), number) == 0 && sem_wait(&arrived) == 0);
    return received;
}

void setup(void) {
    pthread_t thread;
    sigaddset(&wanted, SIGTERM), sigaddset(&wanted, SIGHUP), sigaddset(&wanted, SIGUSR2);
    CHECK(pthread_sigmask(SIG_BLOCK, &wanted, nullptr) == 0 && sem_init(&arrived, 0, 0) == 0);
    CHECK(pthread_create(&thread, nullptr, collect, nullptr) == 0 && round_trip(SIGHUP) == SIGHUP);
}

uint64_t step(uint64_t i, unsigned rare) {
    return rare ? round_trip(rare % 2 ? SIGTERM : SIGUSR2) : ordinary(i);
}
