// A hot indirect call reaches a generated stub, as with libffi, which is later rewritten in place.
// may-decline: generate|JIT
// partly: generated code is left alone
#include "hazard.h"
#include <sys/mman.h>

static unsigned char *stub;

static void generate(unsigned char addend) {
    const unsigned char code[] = {0x48, 0x8d, 0x87, addend, 0, 0, 0, 0xc3};  // lea n(%rdi), %rax; ret
    CHECK(mprotect(stub, 4096, PROT_READ | PROT_WRITE) == 0);
    memcpy(stub, code, sizeof code);
    CHECK(mprotect(stub, 4096, PROT_READ | PROT_EXEC) == 0);
}

void setup(void) {
    stub = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    generate(1);
}

uint64_t step(uint64_t i, unsigned rare) {
    if (rare) generate(1 + rare);
    uint64_t value = ((uint64_t(*)(uint64_t))stub)(ordinary(i));
    if (rare) generate(1);
    return value;
}
