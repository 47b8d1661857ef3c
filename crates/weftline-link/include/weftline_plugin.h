/** @file
 * The interface of a Weftline link in a shared library. docs/links.md says how to build and test one.
 *
 * A plug-in carries paths: reliable, ordered streams of bytes, each to one peer. Weftline finds the
 * peer, proves who it is, cuts messages into the stream, and replaces a path that fails.
 *
 * No call may block, raise a signal, or keep a pointer that it was given. A call that fails returns a
 * negative errno. Calls for one link and its paths never overlap, but may come from any thread; calls
 * for different links may overlap. None is made in a forked child for the parent's links. */
#ifndef WEFTLINE_PLUGIN_H
#define WEFTLINE_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/** Changes when a member changes its meaning. Members that are only added at the end change `size`. */
#define WEFTLINE_PLUGIN_VERSION 1
/** The size of what one end of a path tells the other. */
#define WEFTLINE_PLUGIN_OFFER_BYTES 256

/** A plug-in's calls. */
struct weftline_plugin {
    /** WEFTLINE_PLUGIN_VERSION. Every version starts with this and `size`. */
    uint32_t version;
    /** sizeof(struct weftline_plugin). */
    uint32_t size;
    /** A few words for `weftline info`. */
    const char *description;
    /** Small messages take the path with the least. verbs counts as 1500, and tcp as 10000 or more. */
    uint32_t latency_ns;

    /** Makes the state of one endpoint. On failure, it may write a sentence to `why`. */
    int (*open)(void **link, char *why, size_t why_bytes);
    /** Frees it, after all its paths have stopped. */
    void (*close)(void *link);

    /** Starts a path. `dialed` is 1 at one end and 0 at the other. What it writes to `offer`, which holds
     * WEFTLINE_PLUGIN_OFFER_BYTES zeros, goes to the other end over TCP, unencrypted. */
    int (*start)(void *link, int dialed, void **path, void *offer);
    /** Connects the path, given the other end's offer, which it must check. Returns a descriptor that can
     * be polled until `stop`, or -EAGAIN to be called again within about a millisecond. */
    int (*join)(void *path, const void *offer);
    /** Ends a path that `start` made, joined or not, and frees it. */
    void (*stop)(void *path);

    /** Returns how many bytes it took: 0 if it can take none now. A failure ends the path. */
    ssize_t (*send)(void *path, const void *bytes, size_t len);
    /** Returns how many bytes it wrote: 0 if none have come. A failure ends the path. */
    ssize_t (*receive)(void *path, void *bytes, size_t len);

    /** Weftline will try `send` and `receive` once more, and then sleep. From now on the descriptor must
     * become ready when bytes come or, if `wants_room`, when `send` can take some. Returns the events to
     * wait for: POLLIN, or POLLIN | POLLOUT. A `receive` that returns 0 must leave it unreadable. */
    int (*arm)(void *path, int wants_room);
};

/** The one symbol that a plug-in defines. No member may be null. */
__attribute__((visibility("default"))) extern const struct weftline_plugin weftline_plugin;

#ifdef __cplusplus
}
#endif

#endif
