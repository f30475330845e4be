// After a stop the kernel fails these waits with EINTR, though no handler ran.
#include "hazard.h"
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/socket.h>

static void *sleeper(void *which) {
    int ends[2];
    char byte;
    struct epoll_event event;
    sigset_t never;
    sigemptyset(&never), sigaddset(&never, SIGUSR1);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    struct timeval limit = {900};
    CHECK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0);
    switch ((uintptr_t)which) {
    case 0: epoll_wait(epoll_create1(0), &event, 1, -1); break;
    case 1: epoll_wait(epoll_create1(0), &event, 1, 900000); break;
    case 2: epoll_pwait(epoll_create1(0), &event, 1, -1, &never); break;
    case 3: sigtimedwait(&never, nullptr, &(struct timespec){900}); break;
    case 4: recv(ends[0], &byte, 1, 0); break;
    }
    dprintf(2, "wait %d ended: %m\n", (int)(uintptr_t)which);
    _exit(1);
}

void setup(void) {
    pthread_t thread;
    for (uintptr_t which = 0; which < 5; which++)
        CHECK(pthread_create(&thread, nullptr, sleeper, (void *)which) == 0);
}

uint64_t step(uint64_t i, unsigned rare) { return ordinary(i + rare); }
