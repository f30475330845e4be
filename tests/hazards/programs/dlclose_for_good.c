// Another library stays where a hot one was, so undo must not write the old bytes there.
// loaded: a b
// partly: a library loaded later is not optimized from a saved profile
#include "hazard.h"

#if defined LIBRARY_a
uint64_t plugin(uint64_t value) { return value * 0x1000 + 0x12345; }
#elif defined LIBRARY_b
// The same function in other instructions.
uint64_t plugin(uint64_t value) {
    __asm__("rol $6, %0; nop; rol $6, %0; and $-0x1000, %0" : "+r"(value));
    return value + 0x12345;
}
#else
#include <dlfcn.h>

static void *first;
static uint64_t (*plugin)(uint64_t);

void setup(void) { CHECK(plugin = dlsym(first = dlopen("liba.so", RTLD_NOW), "plugin")); }

uint64_t step(uint64_t i, unsigned rare) {
    if (rare && first) {
        CHECK(dlclose(first) == 0 && (plugin = dlsym(dlopen("libb.so", RTLD_NOW), "plugin")));
        first = nullptr;
    }
    return plugin(ordinary(i)) + 1;
}
#endif
