// dlmopen loads a second libc, whose code has the same build id at another address.
// loaded: a
// partly: a library loaded later is not optimized from a saved profile
#include "hazard.h"

#ifdef LIBRARY_a
uint64_t parse(const char *text, int base) { return strtoul(text, nullptr, base) + 1; }
#else
#include <dlfcn.h>

static uint64_t (*parse)(const char *, int);

void setup(void) { CHECK(parse = dlsym(dlmopen(LM_ID_NEWLM, "liba.so", RTLD_NOW), "parse")); }

uint64_t step(uint64_t i, unsigned rare) {
    const char *volatile text = rare ? "  -0x7f" : "12345";
    return mix(parse(text, rare ? 0 : 10), strtoul(text, nullptr, 16)) + ordinary(i);
}
#endif
