// A callee changes its return address, but only on a path that the profile never saw.
#include "hazard.h"

FUNCTION skips
    add $0x4321, %rdi
    test %esi, %esi
    jnz 1f
    ret
1:  addq $2, (%rsp)
    ret
END skips

FUNCTION step
    call skips
    jmp 1f  // Two bytes, which a rare step returns past.
    not %rdi
1:  add $0x12345, %rdi
    jmp ordinary
END step
