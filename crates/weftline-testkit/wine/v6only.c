// Windows answers a question about IPV6_V6ONLY on an IPv4 socket. Wine 8 passes on Linux's refusal.
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int getsockopt(int socket, int level, int name, void *value, socklen_t *len) {
    int status = syscall(SYS_getsockopt, socket, level, name, value, len);
    if (status == 0 || errno != EOPNOTSUPP || level != IPPROTO_IPV6 || name != IPV6_V6ONLY) return status;
    memset(value, 0, *len);
    return 0;
}
