// The same calls made straight through read-only GOT slots, whose values are constants.
// linked: a
// flags: -fno-plt -Wl,-z,now,-z,relro
// fires: bind import thread
#include "cloned_library_function.c"
