// A handler sees the original registers and stack pointer when an indirect branch's operand faults.
// fires: guard
#include "hazard.h"
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

// Each keeps its stack pointer in rdx, then branches through *slot.
uint64_t by_call(uint64_t i, void *slot), by_jump(uint64_t i, void *slot);
#define FILL ".irp r,rax,rcx,r8,r9,r10,r11; lea 0x1234(%rdi), %\\r; .endr; mov %rsp, %rdx\n"
__asm__("by_call: .cfi_startproc; push %rbx; .cfi_adjust_cfa_offset 8\n" FILL
        "call *(%rsi); pop %rbx; .cfi_adjust_cfa_offset -8; ret; .cfi_endproc\n"
        "by_jump: .cfi_startproc\n" FILL "jmp *(%rsi); .cfi_endproc");

static uint64_t (*function)(uint64_t) = ordinary;

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    static const int filled[] = {REG_RAX, REG_RCX, REG_R8, REG_R9, REG_R10, REG_R11};
    for (size_t at = 0; at < COUNT(filled); at++)
        CHECK(registers[filled[at]] == registers[REG_RDI] + 0x1234);
    CHECK(registers[REG_RSP] == registers[REG_RDX] && registers[REG_RSI] == 0);
    registers[REG_RSI] = (greg_t)&function;
    registers[REG_RDI]++;
}

void setup(void) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    CHECK(sigaction(SIGSEGV, &action, nullptr) == 0);
}

uint64_t step(uint64_t i, unsigned rare) {
    static void *volatile const slots[] = {&function, nullptr};
    return mix(by_call(i, slots[rare % 2]), by_jump(i, slots[rare / 2 % 2]));
}
