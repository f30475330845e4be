// Handlers step over ud2 and return from int3, on hot and on rare paths.
// partly: much of its time is the kernel's
#include "hazard.h"
#include <signal.h>
#include <ucontext.h>

static void on_trap(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (number == SIGILL) registers[REG_RIP] += 2;
    registers[REG_RAX] += number;
}

void setup(void) {
    struct sigaction action = {.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO};
    CHECK(sigaction(SIGILL, &action, nullptr) == 0 && sigaction(SIGTRAP, &action, nullptr) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    uint64_t value = i;
    for (int turn = 0; turn < 10; turn++) value = ordinary(value);
    if (i == 0) __asm__ volatile("ud2; not %0; int3; neg %0" : "+a"(value));
    if (rare) __asm__ volatile("int3; not %0; ud2" : "+a"(value));
    return value;
}
