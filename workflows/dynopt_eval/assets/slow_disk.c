// Preloaded into a server, makes its disk a slow one: positioned reads, writes and syncs queue for
// one device that does SLOW_DISK_IOPS of them a second. A fast disk would leave a small server
// bound by its CPU, and a limit by cgroup would change the machine's own settings.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000 };
static int64_t service_time;
static _Atomic int64_t free_at;

__attribute__((constructor)) static void configure(void) {
    const char *iops = getenv("SLOW_DISK_IOPS");
    service_time = iops && atol(iops) > 0 ? SECOND / atol(iops) : 0;
}

static void queue(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = time.tv_sec * SECOND + time.tv_nsec, before = free_at, done;
    do done = (before > now ? before : now) + service_time;
    while (!atomic_compare_exchange_weak(&free_at, &before, done));
    time = (struct timespec){done / SECOND, done % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, nullptr) == EINTR) {}
}

#define QUEUED(type, name, parameters, arguments)                     \
    type name parameters {                                            \
        static __typeof__(name) *_Atomic real;                        \
        if (!real) real = (__typeof__(name) *)dlsym(RTLD_NEXT, #name); \
        queue();                                                      \
        return real arguments;                                        \
    }

QUEUED(ssize_t, pread, (int fd, void *data, size_t size, off_t at), (fd, data, size, at))
QUEUED(ssize_t, pread64, (int fd, void *data, size_t size, off_t at), (fd, data, size, at))
QUEUED(ssize_t, pwrite, (int fd, const void *data, size_t size, off_t at), (fd, data, size, at))
QUEUED(ssize_t, pwrite64, (int fd, const void *data, size_t size, off_t at), (fd, data, size, at))
QUEUED(int, fsync, (int fd), (fd))
QUEUED(int, fdatasync, (int fd), (fd))
