// Spawned programs, and the one that finally replaces this one, inherit nothing of ours.
// status: 12
#include "hazard.h"

#define REPORT "env | sort | cksum; ls /proc/self/fd; ulimit -n; exec grep ^Sig[BI] /proc/self/status"

uint64_t step(uint64_t i, unsigned rare) {
    if (rare == LAST) execl("/bin/sh", "sh", "-c", "(" REPORT "); exit 12", nullptr);
    if (rare != 1) return ordinary(i);
    char text[512] = {0};
    FILE *child = popen(REPORT, "r");
    CHECK(child && fread(text, 1, sizeof text - 1, child) > 0);
    return mix_text(pclose(child), text);
}
