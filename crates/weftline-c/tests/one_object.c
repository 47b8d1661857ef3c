/* A program that links the C API, and in which libfabric loads the provider, has one Weftline. */
#include <dlfcn.h>

#include "check.h"

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    void *provider = dlopen(argv[1], RTLD_NOW);
    REQUIRE(provider && dlsym(provider, "fi_prov_ini"));
    const char *(*version)(void);
    *(void **)&version = dlsym(provider, "weftline_version");
    REQUIRE(version && version() == weftline_version());
    puts("ok one_object");
}
