// An async-profiler whose start never ends.
#include <unistd.h>

void asprof_init(void) {
    for (;;) pause();
}

const char *asprof_error_str(const char *error) { return error; }
const char *asprof_execute(const char *command, void *output) { return "it has not started"; }
