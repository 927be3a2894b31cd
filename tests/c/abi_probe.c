/* What a C compiler makes of the header. The signatures are checked here, the layout in tests/it/abi.rs. */

#include "asprof.h"

#define SAME(a, b) _Static_assert(__builtin_types_compatible_p(a, b), #a " is not " #b)
#define FUNCTION(name, result, ...) \
    SAME(name##_t, result (*)(__VA_ARGS__)); \
    SAME(__typeof__(&name), name##_t)

SAME(asprof_error_t, const char *);
SAME(asprof_writer_t, void (*)(const char *, size_t));
SAME(asprof_jfr_event_key, int);
SAME(__typeof__(&((asprof_thread_local_data *)0)->sample_counter), volatile uint64_t *);
FUNCTION(asprof_init, void, void);
FUNCTION(asprof_error_str, const char *, const char *);
FUNCTION(asprof_execute, const char *, const char *, asprof_writer_t);
FUNCTION(asprof_get_thread_local_data, asprof_thread_local_data *, void);
FUNCTION(asprof_register_jfr_event, int, const char *);
FUNCTION(asprof_emit_jfr_event, const char *, int, const uint8_t *, size_t);

const size_t abi_probe[7] = {
    sizeof(asprof_thread_local_data),
    _Alignof(asprof_thread_local_data),
    offsetof(asprof_thread_local_data, sample_counter),
    sizeof(asprof_jfr_event_key),
    sizeof(asprof_error_t),
    sizeof(asprof_writer_t),
    ASPROF_MAX_JFR_EVENT_LENGTH,
};
