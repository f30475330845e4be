// A fault in the copy with no handler ends the program by the same signal.
// status: -11
#include "hazard.h"

uint64_t step(uint64_t i, unsigned rare) {
    static uint64_t cell = 5;
    static uint64_t *volatile pointers[] = {&cell, nullptr};
    return ordinary(i) + *pointers[rare / LAST];
}
