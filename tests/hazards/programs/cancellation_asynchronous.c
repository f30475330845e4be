// A thread is cancelled at whichever instruction of the copy it has reached.
// flags: -fexceptions
#include "hazard.h"
#include <pthread.h>

static volatile int spinning, cleaned;
static uint64_t (*volatile indirect)(uint64_t) = ordinary;

static void clean(void *unused) { cleaned = 1; }

OPAQUE uint64_t spin(uint64_t value, uint64_t turns) {
    while (turns--) value = indirect(value), spinning = 1;
    return value;
}

static uint64_t (*volatile may_throw)(uint64_t, uint64_t) = spin;

static void *victim(void *unused) {
    pthread_cleanup_push(clean, nullptr);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
    may_throw(1, UINT64_MAX);
    pthread_cleanup_pop(0);
    return nullptr;
}

uint64_t step(uint64_t i, unsigned rare) {
    if (!rare) return spin(i, 3);
    pthread_t thread;
    void *result;
    spinning = cleaned = 0;
    CHECK(pthread_create(&thread, nullptr, victim, nullptr) == 0);
    while (!spinning) usleep(50);
    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result == PTHREAD_CANCELED && cleaned);
    return i;
}
