// What libfabric's headers and the provider's tests expect of POSIX, and MinGW lacks.
#pragma once
#include <winsock2.h>
#include <ws2tcpip.h>
#include <errno.h>
#include <stdlib.h>

struct iovec {
    void *iov_base;
    size_t iov_len;
};

#define EKEYREJECTED EACCES
#define poll WSAPoll
#define alarm(seconds) (void)(seconds)
#define setenv(name, value, replaces) !SetEnvironmentVariableA(name, value)
#define unsetenv(name) !SetEnvironmentVariableA(name, NULL)
