// A hot indirect call, or a hot indirect tail call, turns out to reach dlsym, which asks who called.
// linked: a
// limit-without: guard inline
#include "hazard.h"
#include <dlfcn.h>

uint64_t layer(void);

#ifdef LIBRARY_a
uint64_t layer(void) { return 2; }
#else
typedef void *Finder(void *, const char *);

static uint64_t own(void) { return 1; }
OPAQUE void *built_in(void *handle, const char *name) { return own; }
OPAQUE void *forward(Finder *finder) { return finder(RTLD_NEXT, "layer"); }

uint64_t step(uint64_t i, unsigned rare) {
    static Finder *volatile const finders[] = {built_in, dlsym};
    uint64_t (*first)(void) = finders[rare % 2](RTLD_NEXT, "layer");
    uint64_t (*second)(void) = forward(finders[rare / 2 % 2]);
    CHECK(first && second);
    return ordinary(i) + first() + 10 * second();
}
#endif
