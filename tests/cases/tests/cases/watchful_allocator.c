// Aborts a process that allocates or frees under the loader's lock. With an allocator that takes stacks, as heaptrack's
// does, that deadlocks, but only now and then.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void __libc_free(void *);

static __thread __attribute__((tls_model("initial-exec"))) int walks;

int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *data) {
    typeof(dl_iterate_phdr) *real = dlsym(RTLD_NEXT, "dl_iterate_phdr");
    walks++;
    int result = real(visit, data);
    walks--;
    return result;
}

static void check(void) {
    if (walks) abort();
}

void *malloc(size_t size) { return check(), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return check(), __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return check(), __libc_realloc(old, size); }
void free(void *old) { check(), __libc_free(old); }
