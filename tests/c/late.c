/* A library that is loaded after the profiler. Its frame has a size that only the running code knows. */
#include <unistd.h>

__attribute__((noinline)) void late_wait(unsigned millis) {
    volatile char scratch[millis];
    scratch[0] = 0;
    usleep(1000 * millis + scratch[0]);
}

/* Reached by a direct call, which is what proves a frame of that kind. */
void late_entry(unsigned millis) {
    late_wait(millis);
    __asm__ volatile("");
}
