// Loads a library and calls one function of it on a second thread, and then ends at once.
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

static void *call(void *argument) {
    char **arguments = argument;
    ((void (*)(void))dlsym(dlopen(arguments[1], RTLD_NOW), arguments[2]))();
    return NULL;
}

int main(int count, char **arguments) {
    // Without position independence, this gives `exit` an address in the program.
    signal(SIGTERM, exit);
    pthread_t thread;
    pthread_create(&thread, NULL, call, arguments);
    pthread_join(thread, NULL);
    if (count > 3) exit(7);
    return 7;
}
