// Thread-local variables of each model, first touched by a new thread from inside the copy.
// linked: a
// loaded: b
// partly: the dynamic loader is left alone
#include "hazard.h"

#if defined LIBRARY_a
__thread uint64_t exported = 11;
static __thread uint64_t hidden = 13;
uint64_t linked_swap(uint64_t value) {
    uint64_t old = exported + hidden;
    exported = value, hidden = ~value;
    return old;
}
#elif defined LIBRARY_b
static __thread uint64_t late[512] = {17};
uint64_t loaded_swap(uint64_t value) {
    uint64_t old = late[0];
    late[0] = value;
    return old;
}
#else
#include <dlfcn.h>
#include <pthread.h>

extern __thread uint64_t exported;
static __thread volatile uint64_t own = 19;
uint64_t linked_swap(uint64_t), (*loaded)(uint64_t);

void setup(void) { CHECK(loaded = dlsym(dlopen("libb.so", RTLD_NOW), "loaded_swap")); }

OPAQUE void *swap_all(void *value) {
    uint64_t old = mix(own, linked_swap((uintptr_t)value));
    own = exported;
    return (void *)mix(old, loaded((uintptr_t)value));
}

uint64_t step(uint64_t i, unsigned rare) {
    pthread_t thread;
    void *fresh = nullptr;
    swap_all((void *)i);
    if (rare) CHECK(!pthread_create(&thread, nullptr, swap_all, nullptr) && !pthread_join(thread, &fresh));
    return mix((uintptr_t)swap_all(nullptr), (uintptr_t)fresh);
}
#endif
