// A fault handler looks the interrupted address up in a table of its own, to find a recovery point.
// limit: a handler is shown the address in the copy
#include "hazard.h"
#include <signal.h>
#include <ucontext.h>

uint64_t try_load(const uint64_t *pointer);
extern char may_fault[], recover[];
__asm__("try_load: .cfi_startproc; mov $0x1234, %eax\n"
        "may_fault: add (%rdi), %rax\n"
        "recover: ret; .cfi_endproc");

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *pc = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    CHECK(*pc == (greg_t)may_fault);
    *pc = (greg_t)recover;
}

void setup(void) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    CHECK(sigaction(SIGSEGV, &action, nullptr) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    static const uint64_t cell = 5, *volatile const pointers[] = {&cell, nullptr};
    return ordinary(try_load(pointers[rare % 2]) + i) + 1;
}
