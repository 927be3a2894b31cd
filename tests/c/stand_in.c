/* Libraries with the faults that the real one cannot be made to show. build.rs defines one fault for each. */

#include <string.h>
#include "asprof.h"

void asprof_init(void) {}

const char *asprof_error_str(asprof_error_t err) {
#ifdef FAILING
    return NULL;
#else
    return err;
#endif
}

#ifndef NO_EXECUTE
asprof_error_t asprof_execute(const char *command, asprof_writer_t out) {
    if (!strstr(command, "version")) return "the stand-in fails";
    if (out) {
        /* In pieces, and not NUL-terminated. */
#ifdef VERSION_3
        out("3.x", 2);
#else
        out("4.x", 2);
#endif
        out(NULL, 0);
        out("0x", 1);
    }
    return NULL;
}
#endif

#ifdef FAILING
asprof_thread_local_data *asprof_get_thread_local_data(void) { return NULL; }
asprof_jfr_event_key asprof_register_jfr_event(const char *name) { return -1; }
#endif

#ifdef EMIT_FAILS
static __thread asprof_thread_local_data data;
asprof_thread_local_data *asprof_get_thread_local_data(void) { return &data; }
asprof_jfr_event_key asprof_register_jfr_event(const char *name) { return 1; }
#endif

#if defined(FAILING) || defined(EMIT_FAILS)
asprof_error_t asprof_emit_jfr_event(asprof_jfr_event_key key, const uint8_t *bytes, size_t len) { return "emit fails"; }
#endif
