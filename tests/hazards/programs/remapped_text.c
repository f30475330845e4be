// The program moves its own code to anonymous memory, as servers do to get huge pages.
// may-decline: generate|JIT|file
#include "hazard.h"
#include <sys/mman.h>

extern char _init[], etext[];

void setup(void) {
    char *start = (char *)((uintptr_t)_init & -4096);
    size_t size = (etext - start + 4095) & -4096;
    char *copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(copy, start, size);
    CHECK(mprotect(copy, size, PROT_READ | PROT_EXEC) == 0);
    CHECK(mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == start);
}

uint64_t step(uint64_t i, unsigned rare) {
    const char *volatile text = rare ? "-0x7f" : "1234567890123";
    return ordinary(i) + strtoul(text, nullptr, 0);
}
