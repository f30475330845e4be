// A stop signal that arrives during start-up stays pending while threads are created.
#include "hazard.h"
#include <pthread.h>
#include <signal.h>

static void *nothing(void *unused) { return unused; }

static uint64_t survives_new_threads(void) {
    sigset_t wanted = {0};
    sigaddset(&wanted, SIGTERM);
    CHECK(pthread_sigmask(SIG_BLOCK, &wanted, nullptr) == 0 && kill(getpid(), SIGTERM) == 0);
    pthread_t thread;
    for (int i = 0; i < 3; i++)
        CHECK(pthread_create(&thread, nullptr, nothing, nullptr) == 0 && pthread_join(thread, nullptr) == 0);
    return sigtimedwait(&wanted, nullptr, &(struct timespec){0});
}

void setup(void) { CHECK(survives_new_threads() == SIGTERM); }

uint64_t step(uint64_t i, unsigned rare) { return rare ? survives_new_threads() : ordinary(i); }
