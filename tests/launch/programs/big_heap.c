// Grows its heap past the first 2 GiB of the address space, and touches none of it.
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int steps = 0;
    while (steps < 24 && sbrk(128 << 20) != (void *)-1) steps++;
    printf("%d\n", steps);
}
