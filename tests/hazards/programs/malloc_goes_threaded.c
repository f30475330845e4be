// malloc is profiled with one thread, when it skips its locks, and then gets a second.
// partly: the locked paths were never seen
#include "hazard.h"
#include <pthread.h>

OPAQUE uint64_t churn(uint64_t value) {
    volatile uint64_t *blocks[12];
    for (size_t at = 0; at < COUNT(blocks); at++) *(blocks[at] = malloc(40)) = value + at;
    for (size_t at = 0; at < COUNT(blocks); at++) value = mix(value, *blocks[at]), free((void *)blocks[at]);
    return value;
}

static void *rival(void *value) {
    for (int turn = 0; turn < 300; turn++) value = (void *)churn((uintptr_t)value);
    return value;
}

uint64_t step(uint64_t i, unsigned rare) {
    if (!rare) return churn(i);
    pthread_t thread;
    void *theirs;
    CHECK(pthread_create(&thread, nullptr, rival, nullptr) == 0);
    void *ours = rival(nullptr);
    CHECK(pthread_join(thread, &theirs) == 0 && ours == theirs);
    return (uintptr_t)ours;
}
