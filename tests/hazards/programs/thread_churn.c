// Threads start and end all the time, also while the others are being stopped.
#include "hazard.h"
#include <pthread.h>

static void *brief(void *value) { return (void *)ordinary((uintptr_t)value); }

static void *spawn(void *unused) {
    for (;; usleep(100)) {
        pthread_t thread;
        void *result;
        CHECK(pthread_create(&thread, nullptr, brief, (void *)7) == 0);
        CHECK(pthread_join(thread, &result) == 0 && result == brief((void *)7));
    }
}

void setup(void) {
    pthread_t thread;
    for (int count = 0; count < 2; count++) CHECK(pthread_create(&thread, nullptr, spawn, nullptr) == 0);
}

uint64_t step(uint64_t i, unsigned rare) { return ordinary(i + rare); }
