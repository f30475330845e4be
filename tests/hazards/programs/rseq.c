// The kernel restarts a critical section only at its own address, and only if rseq is registered.
#include "hazard.h"
#include <sched.h>
#include <signal.h>
#include <sys/rseq.h>
#include <sys/time.h>

static volatile int released = 1;

static void release(int number) { released = 1; }

void setup(void) { signal(SIGALRM, release); }

// Spins in a critical section until released, and says whether the kernel aborted it.
OPAQUE int aborted(struct rseq *area) {
    int result;
    __asm__ volatile(".pushsection __rseq_cs, \"aw\"; .balign 32\n"
                     "0: .long 0, 0; .quad 1f, 2f - 1f, 3f; .popsection\n"
                     ".pushsection __rseq_cs_ptr_array, \"aw\"; .quad 0b; .popsection\n"
                     "lea 0b(%%rip), %%rax; mov %%rax, %1\n"
                     "1: cmpl $0, %2; je 1b; movl $1, %2\n"
                     "2: mov $0, %0; jmp 4f\n"
                     ".byte 0x0f, 0xb9, 0x3d; .long 0x53053053\n"
                     "3: mov $1, %0\n"
                     "4:"
                     : "=&a"(result), "=m"(area->rseq_cs), "+m"(released)::"cc");
    return result;
}

uint64_t step(uint64_t i, unsigned rare) {
    struct rseq *area = (void *)((char *)__builtin_thread_pointer() + __rseq_offset);
    // A signal that comes just before the section aborts nothing, so a rare step may try again.
    int attempts = rare == 1 && __rseq_size ? 50 : 0, was_aborted = 0;
    do {
        if (attempts) {
            released = 0;
            setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 1000}}, nullptr);
        }
        was_aborted = aborted(area);
        while (!released) {}
    } while (attempts-- > 0 && !was_aborted);
    return rare == 1 ? 2 * (__rseq_size > 0) + was_aborted : ordinary(i);
}
