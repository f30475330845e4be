// A thread is cancelled, or exits, below copied frames. Each cleanup handler runs.
// flags: -fexceptions
#include "hazard.h"
#include <pthread.h>

static uint64_t trail;

static void clean(void *mark) { trail = mix(trail, (uintptr_t)mark); }

OPAQUE uint64_t inner(uint64_t i, unsigned rare) {
    pthread_cleanup_push(clean, (void *)1);
    i = ordinary(i);
    if (rare % 2) pthread_exit((void *)7);
    while (rare) pause();
    pthread_cleanup_pop(0);
    return i;
}

OPAQUE void *outer(void *rare) {
    uint64_t result;
    pthread_cleanup_push(clean, (void *)2);
    result = inner(0x12345, (uintptr_t)rare);
    pthread_cleanup_pop(0);
    return (void *)result;
}

uint64_t step(uint64_t i, unsigned rare) {
    if (!rare) return i + (uintptr_t)outer(nullptr);
    pthread_t thread;
    void *result;
    trail = 0;
    CHECK(pthread_create(&thread, nullptr, outer, (void *)(uintptr_t)rare) == 0);
    if (rare % 2 == 0) CHECK(pthread_cancel(thread) == 0);
    CHECK(pthread_join(thread, &result) == 0 && trail == mix(mix(0, 1), 2));
    return (uintptr_t)result;
}
