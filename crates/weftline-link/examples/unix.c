/* An example of a loadable link, over Unix stream sockets:
 *
 *     cc -shared -fPIC -O2 -I ../include unix.c -o libweftline-link-unix.so
 *
 * The end that was dialled listens at a name that the kernel picks, and the other end connects. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "weftline_plugin.h"

#define FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

/* Both ends are on one host, so byte order does not matter. */
struct offer {
    pid_t process;
    socklen_t name_len;
    struct sockaddr_un name;
};
_Static_assert(sizeof(struct offer) <= WEFTLINE_PLUGIN_OFFER_BYTES, "the offer is too long");

struct path {
    int socket;
    int dialed;
};

/* This link keeps nothing for an endpoint. It only finds out whether it can work. */
static int open_link(void **link, char *why, size_t why_bytes) {
    int trial = socket(AF_UNIX, SOCK_STREAM | FLAGS, 0);
    if (trial < 0) {
        int error = errno;
        snprintf(why, why_bytes, "cannot make a Unix socket");
        return -error;
    }
    close(trial);
    *link = NULL;
    return 0;
}

static void close_link(void *link) { (void)link; }

static void stop(void *state) {
    struct path *path = state;
    close(path->socket);
    free(path);
}

static int listen_anywhere(int socket, struct offer *offer) {
    struct sockaddr *name = (struct sockaddr *)&offer->name;
    return bind(socket, name, sizeof(sa_family_t)) || listen(socket, 8) || getsockname(socket, name, &offer->name_len);
}

static int start(void *link, int dialed, void **state, void *out) {
    struct offer offer = {getpid(), sizeof offer.name, {.sun_family = AF_UNIX}};
    struct path *path = malloc(sizeof *path);
    (void)link;
    if (!path) return -ENOMEM;
    *path = (struct path){socket(AF_UNIX, SOCK_STREAM | FLAGS, 0), dialed};
    if (path->socket < 0 || (!dialed && listen_anywhere(path->socket, &offer))) {
        int error = errno;
        stop(path);
        return -error;
    }
    memcpy(out, &offer, sizeof offer);
    *state = path;
    return 0;
}

/* Anyone on this host may call an abstract name, or hold one that a peer on another host offers. */
static int leads_to(int socket, pid_t process) {
    struct ucred peer;
    socklen_t len = sizeof peer;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &len) && peer.pid == process && peer.uid == geteuid();
}

static int join(void *state, const void *in) {
    struct path *path = state;
    struct offer offer;
    memcpy(&offer, in, sizeof offer);
    if (path->dialed) {
        if (offer.name_len > sizeof offer.name || offer.name.sun_path[0]) return -EPROTO;
        if (connect(path->socket, (struct sockaddr *)&offer.name, offer.name_len)) return -errno;
        return leads_to(path->socket, offer.process) ? path->socket : -EACCES;
    }
    int caller = accept4(path->socket, NULL, NULL, FLAGS);
    if (caller < 0) return -errno;
    if (!leads_to(caller, offer.process)) {
        close(caller);
        return -EAGAIN;
    }
    close(path->socket);
    return path->socket = caller;
}

static ssize_t moved(ssize_t result) { return result >= 0 ? result : errno == EAGAIN || errno == EINTR ? 0 : -errno; }

static ssize_t send_bytes(void *state, const void *bytes, size_t len) {
    return moved(send(((struct path *)state)->socket, bytes, len, MSG_NOSIGNAL));
}

static ssize_t receive_bytes(void *state, void *bytes, size_t len) {
    ssize_t result = recv(((struct path *)state)->socket, bytes, len, 0);
    return result == 0 ? -ECONNRESET : moved(result);
}

/* A socket's readiness needs no asking for. An adapter would have its interrupt switched on here. */
static int arm(void *state, int wants_room) {
    (void)state;
    return wants_room ? POLLIN | POLLOUT : POLLIN;
}

const struct weftline_plugin weftline_plugin = {
    .version = WEFTLINE_PLUGIN_VERSION,
    .size = sizeof(struct weftline_plugin),
    .description = "over Unix sockets, between one user's processes on this host",
    .latency_ns = 5000,
    .open = open_link,
    .close = close_link,
    .start = start,
    .join = join,
    .stop = stop,
    .send = send_bytes,
    .receive = receive_bytes,
    .arm = arm,
};
