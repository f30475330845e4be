// A load in a hot loop stays in the loop, and a locked update stays locked.
#include "hazard.h"
#include <pthread.h>
#include <stdatomic.h>

static atomic_int open_gate = 1;
static atomic_ulong total;

OPAQUE void count(unsigned times) {
    while (!atomic_load_explicit(&open_gate, memory_order_acquire)) {}
    while (times--) total++;
}

static void *rival(void *unused) {
    open_gate = 1;
    count(20000);
    return nullptr;
}

uint64_t step(uint64_t i, unsigned rare) {
    pthread_t thread;
    total = i;
    if (rare == 1) {
        open_gate = 0;
        CHECK(pthread_create(&thread, nullptr, rival, nullptr) == 0);
    }
    count(rare == 1 ? 20000 : 3);
    if (rare == 1) CHECK(pthread_join(thread, nullptr) == 0);
    return total;
}
