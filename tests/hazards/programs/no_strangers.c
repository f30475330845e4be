// The program is left with no child, SIGCHLD, thread or descriptor that it did not make.
#include "hazard.h"
#include <dirent.h>
#include <signal.h>
#include <sys/wait.h>

static volatile int child_signals;

static void on_child(int number) { child_signals++; }

void setup(void) { signal(SIGCHLD, on_child); }

static uint64_t entries(const char *path) {
    uint64_t count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

uint64_t step(uint64_t i, unsigned rare) {
    switch (rare) {
    case 1: return waitpid(-1, nullptr, WNOHANG | __WALL) == -1 && errno == ECHILD;
    case 2: return child_signals;
    case 3: return entries("/proc/self/task");
    case 4: return entries("/proc/self/fd");
    default: return ordinary(i);
    }
}
