// The stack overflows inside the copy, and the handler runs on a stack set up long before.
#include "hazard.h"
#include <setjmp.h>
#include <signal.h>
#include <sys/resource.h>

static char spare[1 << 17];
static sigjmp_buf back;

static void on_overflow(int number) {
    char *frame = __builtin_frame_address(0);
    CHECK(frame > spare && frame < spare + sizeof spare);
    siglongjmp(back, number);
}

void setup(void) {
    CHECK(setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 20, 1 << 20}) == 0);
    CHECK(sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, nullptr) == 0);
    struct sigaction action = {.sa_handler = on_overflow, .sa_flags = SA_ONSTACK};
    CHECK(sigaction(SIGSEGV, &action, nullptr) == 0);
}

OPAQUE uint64_t descend(uint64_t depth) {
    volatile uint64_t frame[32];
    frame[0] = depth;
    return depth ? mix(descend(depth - 1), frame[0]) : 0;
}

uint64_t step(uint64_t i, unsigned rare) {
    if (rare && sigsetjmp(back, 1)) return ~i;
    return descend(rare ? UINT64_MAX : i % 8);
}
