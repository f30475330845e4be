// /proc/self/exe, the name, the command line and $ORIGIN still describe the program.
// loaded: a
#include "hazard.h"
#ifndef LIBRARY_a
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/auxv.h>

static uint64_t contents(const char *path) {
    char text[4096] = {0};
    int file = open(path, O_RDONLY);
    ssize_t size = read(file, text, sizeof text - 1);
    CHECK(size > 0 && close(file) == 0);
    return mix_text(size, text);
}

uint64_t step(uint64_t i, unsigned rare) {
    if (!rare) return ordinary(i);
    char path[4096] = {0};
    switch (rare) {
    case 1: CHECK(readlink("/proc/self/exe", path, sizeof path - 1) > 0); return mix_text(0, path);
    case 2: return contents("/proc/self/comm");
    case 3: return contents("/proc/self/cmdline");
    case 4: return mix_text(0, (char *)getauxval(AT_EXECFN));
    case 5: return dlopen("$ORIGIN/liba.so", RTLD_NOW) != nullptr;
    default: return mix_text(0, program_invocation_name);
    }
}
#endif
