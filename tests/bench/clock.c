// To preload under valgrind, which hides the vDSO: a clock that makes no system call either.
#include <stdint.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static uint64_t nanoseconds = 1000000000;
    nanoseconds += 100;
    *time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
    return 0;
}
