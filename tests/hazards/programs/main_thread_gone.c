// The main thread has exited, so the process's own id names a zombie with no memory.
// may-decline: main thread
#include "hazard.h"
#include <pthread.h>

static void *run(void *body) { exit(((int (*)(void))body)()); }

int host(int (*body)(void)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, nullptr, run, body) == 0);
    pthread_exit(nullptr);
}

uint64_t step(uint64_t i, unsigned rare) { return ordinary(i + rare); }
