// Stack arguments, varargs, alloca, over-aligned locals and a canary, all in inlinable callees.
// flags: -fstack-protector-all -fstack-clash-protection
#include "hazard.h"
#include <alloca.h>
#include <stdarg.h>

OPAQUE uint64_t many(long a, long b, long c, long d, long e, long f, long g, long rare) {
    return rare ? ordinary(a + g) : a + b + c + d + e + f + g;
}

OPAQUE uint64_t variadic(int count, ...) {
    va_list list;
    va_start(list, count);
    double sum = 0;
    while (count--) sum += va_arg(list, double);
    va_end(list);
    return sum;
}

OPAQUE uint64_t dynamic(size_t size) {
    alignas(64) volatile char aligned[64];
    volatile char *bytes = alloca(size + 1);
    bytes[size] = aligned[0] = size;
    volatile uintptr_t address = (uintptr_t)aligned;
    return bytes[size] + address % 64;
}

uint64_t step(uint64_t i, unsigned rare) {
    uint64_t sum = many(i, 2, 3, 4, 5, 6, i * 7, rare) + dynamic(rare ? 9000 * rare : i);
    return sum + variadic(rare ? 9 : 2, 1., 2. * i, 3., 4., 5., 6., 7., 8., 9.);
}
