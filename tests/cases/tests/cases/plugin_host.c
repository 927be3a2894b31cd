// Loads the library that its argument names, calls it, and closes it, as an interpreter does.
#include <dlfcn.h>

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) return 1;
    ((void (*)(void))dlsym(library, "serve"))();
    return dlclose(library);
}
