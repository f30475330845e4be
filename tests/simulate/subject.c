/* Works for a while, waits for its input to end, and works again, now also on paths that are new.
   It allocates nothing and keeps its data aligned, so that every run takes the same paths. */
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))
typedef long (*Step)(long);

static alignas(4096) char text[256] = "1234567 and some more words", copy[256];
static int numbers[6];
static volatile long sink;
static jmp_buf landing;

APART static long twice(long x) { return 2 * x + 1; }
APART static long half(long x) { return x / 2 + 7; }
APART static long seldom(long x) { return x ^ 0x5555; }
APART static long unseen(long x) { return x * x % 1021; }
static Step steps[] = {twice, half, twice, half, twice, half, twice, seldom, unseen};

struct Object { long field; Step method; };
static struct Object objects[] = {{1, twice}, {2, half}, {3, unseen}};

APART static long through_memory(struct Object *object, long x) { return object->method(x) + 1; }
APART static long through_register(Step step, long x) { return step(x) + step(x + 1); }
APART static long tail_call(Step step, long x) { return step(x + 100000); }

APART static long table(int key, long x) {
    switch (key) {
    case 0: return x + 100003;
    case 1: return x * 100005;
    case 2: sink = x; return 5;
    case 3: return x - sink;
    case 4: return unseen(x) + 2;
    case 5: sink += 3; return x;
    default: return 0;
    }
}

/* Its one caller inlines it, so the new path leaves an inlined body and returns for real. */
APART static long inlined(long x, int late) {
    if (__builtin_expect(late && x % 3 == 0, 0)) return unseen(x) + sink;
    return twice(x) + 100001;
}

APART static long recursive(int depth) {
    if (depth == 0) return 100001;
    long below = recursive(depth - 1);
    sink = below;
    return below + (depth & 1 ? recursive(depth - 1) : 100003);
}

APART static void jump_out(int depth) {
    if (depth == 0) longjmp(landing, 1);
    if (depth > 0) jump_out(depth - 1);
    sink++;
}

APART static void long_jump(int depth) {
    if (!setjmp(landing)) jump_out(depth);
}

static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
static void handler(int signal) { sink += recursive(2) + signal; }

APART static long library(int i) {
    memcpy(copy, text, 8 + i % 70);
    for (int n = 0; n < 6; n++) numbers[n] = 100000 + n * 5;
    int key = 100000 + i % 30;
    void *(*volatile search)(const void *, const void *, size_t, size_t, __compar_fn_t) = bsearch;
    long found = search(&key, numbers, 6, sizeof key, compare) != nullptr;
    return found + strlen(copy) + strtol(text + i % 4, nullptr, 10) + (strchr(text, 'a' + i % 26) != 0);
}

APART static void work(int rounds, int late) {
    long x = 1;
    for (int i = 0; i < rounds; i++) {
        x = through_memory(&objects[i % (2 + late)], x) % 100003;
        x += through_register(steps[i % (8 + late)], x);
        x += tail_call(steps[i % (2 + 7 * late)], x);
        x += table(i % (4 + 3 * late), x);
        x += inlined(x, late) + recursive(i % 4) + library(i);
        if (i % 8 == 0) long_jump(i % 5 - 1);
        if (late && i % 16 == 0) raise(SIGUSR1);
    }
    sink = x;
}

int main(int count, char **arguments) {
    signal(SIGUSR1, handler);
    /* With lazy binding, the loader's search would depend on what else is loaded. */
    raise(SIGUSR1);
    work(count > 1 ? atoi(arguments[1]) : 2000, 0);
    char byte;
    while (read(0, &byte, 1) > 0) {}
    work(40, 1);
    return 0;
}
