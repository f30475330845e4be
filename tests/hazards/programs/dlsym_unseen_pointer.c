// Hot indirect calls and tail calls, guarded or not, turn out to reach dlsym and its kin, whose
// answer depends on the module that calls them.
// linked: a b
// loaded: plugin
// partly: the targets of an unguarded call are too short to enter their copies
#include "hazard.h"
#include <dlfcn.h>

typedef void *Finder(uintptr_t, uintptr_t, uintptr_t);
uint64_t layer(void), find(uint64_t i, unsigned rare);

#if defined LIBRARY_a
#define BUILT_IN(n) OPAQUE static void *built_in_##n(uintptr_t a, uintptr_t b, uintptr_t c) { return (char *)layer + n; }
#define NAME(n) built_in_##n,
#define SIXTEEN(M) M(0) M(1) M(2) M(3) M(4) M(5) M(6) M(7) M(8) M(9) M(10) M(11) M(12) M(13) M(14) M(15)
SIXTEEN(BUILT_IN)
// Too many to guard.
static Finder *volatile const usual[] = {SIXTEEN(NAME)};

uint64_t layer(void) { return 1; }

OPAQUE static void *forward(uintptr_t a, uintptr_t b, uintptr_t c, Finder *finder) { return finder(a, b, c); }

OPAQUE static uint64_t ask(Finder *one, Finder *many, uintptr_t a, uintptr_t b, uintptr_t c) {
    void *guarded = one(a, b, c), *called = many(a, b, c), *forwarded = forward(a, b, c, many);
    return !!guarded + 2 * (called == guarded) + 4 * (forwarded == guarded);
}

uint64_t find(uint64_t i, unsigned rare) {
    // Only the executable has a search path that leads to it.
    uintptr_t library = (uintptr_t) "libplugin.so", next = (uintptr_t)RTLD_NEXT;
    const struct { void *finder; uintptr_t a, b, c; } unusual[] = {
        {dlsym, next, (uintptr_t) "layer"},
        {dlvsym, next, (uintptr_t) "getpid", (uintptr_t) "GLIBC_2.2.5"},
        {dlopen, library, RTLD_NOW},
        {dlmopen, LM_ID_BASE, library, RTLD_NOW},
    }, *it = &unusual[rare % 4];
    Finder *finder = it->finder;
    return ask(rare ? finder : usual[0], rare ? finder : usual[i % 16], it->a, it->b, it->c);
}
#elif defined LIBRARY_b
uint64_t layer(void) { return 2; }
#elif !defined LIBRARY_plugin
uint64_t step(uint64_t i, unsigned rare) {
    uint64_t found = find(i, rare);
    CHECK(!rare || found == (rare % 4 < 2 ? 7 : 6));
    return ordinary(i) + found;
}
#endif
