// No wait ends early or with EINTR because its thread was stopped or borrowed.
#include "hazard.h"
#include <pthread.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/select.h>

static void *sleeper(void *which) {
    int ends[2];
    char byte;
    sem_t never;
    CHECK(pipe(ends) == 0 && sem_init(&never, 0, 0) == 0);
    switch ((uintptr_t)which) {
    case 0: CHECK(read(ends[0], &byte, 1) <= 0); break;
    case 1: poll(&(struct pollfd){ends[0], POLLIN}, 1, 900000); break;
    case 2: select(0, nullptr, nullptr, nullptr, &(struct timeval){900}); break;
    case 3: nanosleep(&(struct timespec){900}, nullptr); break;
    case 4: sem_timedwait(&never, &(struct timespec){time(nullptr) + 900}); break;
    case 5: pause(); break;
    }
    dprintf(2, "wait %d ended: %m\n", (int)(uintptr_t)which);
    _exit(1);
}

void setup(void) {
    pthread_t thread;
    for (uintptr_t which = 0; which < 6; which++)
        CHECK(pthread_create(&thread, nullptr, sleeper, (void *)which) == 0);
}

uint64_t step(uint64_t i, unsigned rare) { return ordinary(i + rare); }
