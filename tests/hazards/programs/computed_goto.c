// A threaded interpreter: label addresses are data that must keep their values.
// partly: an unguarded indirect jump leaves the copy
#include "hazard.h"

uint64_t step(uint64_t i, unsigned rare) {
    static void *const labels[] = {&&add, &&scramble, &&invert, &&compare, &&stop};
    static const unsigned char usual[] = {0, 1, 0, 0, 1, 4}, unusual[] = {0, 2, 1, 3, 0, 2, 4};
    const unsigned char *next = rare ? unusual : usual;
    void *volatile remembered = nullptr;
    goto *labels[*next++];
add:
    i += 0x12345;
    remembered = &&add;
    goto *labels[*next++];
scramble:
    i = mix(i, 1);
    goto *labels[*next++];
invert:
    i = ~i;
    goto *labels[*next++];
compare:
    CHECK(remembered == labels[0]);
    goto *labels[*next++];
stop:
    return i;
}
