// A handler mends a faulting store, or the operand of an indirect call, and the instruction reruns.
// fires: guard
#include "hazard.h"
#include <signal.h>
#include <sys/mman.h>

static struct page {
    volatile uint64_t cell;
    uint64_t (*function)(uint64_t);
} *page;
static volatile uint64_t faults;

static void on_fault(int number, siginfo_t *info, void *context) {
    faults = mix(faults, (char *)info->si_addr - (char *)page);
    CHECK(mprotect(page, 4096, PROT_READ | PROT_WRITE) == 0);
}

void setup(void) {
    page = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    page->function = ordinary;
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    CHECK(sigaction(SIGSEGV, &action, nullptr) == 0);
}

OPAQUE uint64_t store(uint64_t i) { return page->cell = i * 0x777; }
OPAQUE uint64_t call(uint64_t i) { return page->function(i) + 1; }

uint64_t step(uint64_t i, unsigned rare) {
    faults = 0;
    if (rare) mprotect(page, 4096, PROT_READ);
    i = store(i);
    if (rare) mprotect(page, 4096, PROT_NONE);
    i = call(i);
    return mix(i, faults);
}
