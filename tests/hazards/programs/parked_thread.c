// A thread blocks below hot frames, and returns into them after the code has changed hands.
#include "hazard.h"
#include <pthread.h>
#include <semaphore.h>

static sem_t go, done;
static uint64_t answer;

static void nothing(void) {}
static void park(void) { CHECK(sem_post(&done) == 0 && sem_wait(&go) == 0); }

OPAQUE uint64_t inner(uint64_t value, void (*wait)(void)) {
    value = ordinary(value);
    wait();
    return value * 0x777;
}

OPAQUE uint64_t outer(uint64_t value, void (*wait)(void)) { return inner(value + 0x12345, wait) + 1; }

[[noreturn]] static void *sleeper(void *unused) {
    for (;;) answer = outer(1, park);
}

void setup(void) {
    pthread_t thread;
    CHECK(sem_init(&go, 0, 0) == 0 && sem_init(&done, 0, 0) == 0);
    CHECK(pthread_create(&thread, nullptr, sleeper, nullptr) == 0 && sem_wait(&done) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    if (!rare) return outer(i, nothing);
    CHECK(sem_post(&go) == 0 && sem_wait(&done) == 0);
    return answer;
}
