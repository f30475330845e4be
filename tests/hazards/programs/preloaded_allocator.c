// An LD_PRELOAD allocator serves the program and libc alike, on hot and on rare paths.
// preloaded: a
// flags: -fno-builtin
#include "hazard.h"

#define MAGIC 0x5ca1ab1e

#ifdef LIBRARY_a
void *__libc_malloc(size_t), __libc_free(void *);

// Blocks carry a header, so one that reaches the wrong allocator is noticed.
struct header { void *base; size_t size, magic; };

void *memalign(size_t alignment, size_t size) {
    char *base = __libc_malloc(size + alignment + 32);
    if (!base) return nullptr;
    struct header *block = (void *)(((uintptr_t)base + 32 + alignment - 1) & -alignment);
    block[-1] = (struct header){base, size, MAGIC};
    return block;
}
void *malloc(size_t size) { return memalign(16, size); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **block, size_t alignment, size_t size) {
    return (*block = memalign(alignment, size)) ? 0 : ENOMEM;
}
void *calloc(size_t count, size_t size) { return memset(malloc(count * size), 0, count * size); }
void free(void *block) {
    if (!block) return;
    CHECK(((struct header *)block)[-1].magic == MAGIC);
    __libc_free(((struct header *)block)[-1].base);
}
void *realloc(void *old, size_t size) {
    size_t kept = old ? ((struct header *)old)[-1].size : 0;
    void *block = memcpy(malloc(size), old ? old : "", kept < size ? kept : size);
    free(old);
    return block;
}
#else
uint64_t step(uint64_t i, unsigned rare) {
    size_t *volatile block = rare % 2 ? (void *)strdup("text") : malloc(rare ? 1 << 20 : i + 1);
    CHECK(block[-1] == MAGIC);
    uint64_t size = block[-2];
    free(block);
    return size;
}
#endif
