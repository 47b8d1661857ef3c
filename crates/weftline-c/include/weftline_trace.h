/**
 * @file
 * Weftline's tracing: callbacks, activity records and markers. Link with -lweftline.
 *
 * A tool hears of every endpoint of this library in the process, those that MPI has opened too.
 * Its code may run on many threads at once, and must not throw or jump out.
 */

#ifndef WEFTLINE_TRACE_H
#define WEFTLINE_TRACE_H

/* `cargo header` makes this file from crates/weftline-c/src/trace.rs. Edit that, not this. */

#include "weftline.h"

/** The set that has only this operation. */
#define WEFTLINE_TRACE_BIT(op) (UINT64_C(1) << (op))
/** The set `all`. */
#define WEFTLINE_TRACE_ALL UINT64_C(0xffffffffffffffff)
/** The set `api`. */
#define WEFTLINE_TRACE_API UINT64_C(0x00000000ffffffff)
/** The set `activity`. */
#define WEFTLINE_TRACE_ACTIVITY UINT64_C(0x00ffffff00000000)
/** The set `marker`. */
#define WEFTLINE_TRACE_MARKER UINT64_C(0xff00000000000000)

/** Opening an endpoint.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_OPEN 1
/** Closing one.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_CLOSE 2
/** Listening on a port.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_LISTEN 3
/** Waiting for a caller.
 * Values: endpoint, peer, error. */
#define WEFTLINE_TRACE_OP_ACCEPT 4
/** Calling a listener.
 * Values: endpoint, peer, error. */
#define WEFTLINE_TRACE_OP_CONNECT 5
/** Closing the channel to a peer.
 * Values: endpoint, peer, error. */
#define WEFTLINE_TRACE_OP_DISCONNECT 6
/** A blocking send.
 * Values: endpoint, peer, tag, bytes, error. */
#define WEFTLINE_TRACE_OP_SEND 7
/** A blocking receive.
 * Values: endpoint, peer, tag, mask, bytes, error. */
#define WEFTLINE_TRACE_OP_RECV 8
/** Looking for a message, or claiming one.
 * Values: endpoint, peer, tag, mask, bytes, error. */
#define WEFTLINE_TRACE_OP_PROBE 9
/** A blocking put.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_PUT 10
/** A blocking get.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_GET 11
/** A blocking atomic.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_ATOMIC 12
/** A blocking flush.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_FLUSH 13
/** Starting or posting a send.
 * Values: endpoint, peer, tag, bytes, error. */
#define WEFTLINE_TRACE_OP_START_SEND 14
/** Starting or posting a receive.
 * Values: endpoint, peer, tag, mask, bytes, error. */
#define WEFTLINE_TRACE_OP_START_RECV 15
/** Starting or posting a put.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_START_PUT 16
/** Starting or posting a get.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_START_GET 17
/** Starting or posting an atomic.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_START_ATOMIC 18
/** Starting or posting a flush.
 * Values: endpoint, peer, offset, bytes, error. */
#define WEFTLINE_TRACE_OP_START_FLUSH 19
/** Waiting for a completion or a notification.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_WAIT 20
/** Looking for one. Only a poll that finds something is recorded.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_POLL 21
/** Cancelling or abandoning an operation.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_CANCEL 22
/** Opening memory to peers.
 * Values: endpoint, bytes, error. */
#define WEFTLINE_TRACE_OP_REGISTER 23
/** Closing it.
 * Values: endpoint, error. */
#define WEFTLINE_TRACE_OP_REVOKE 24
/** Reading from a stream.
 * Values: endpoint, peer, bytes, error. */
#define WEFTLINE_TRACE_OP_READ 25
/** Writing to one.
 * Values: endpoint, peer, bytes, error. */
#define WEFTLINE_TRACE_OP_WRITE 26
/** A message, from its posting until a link has it or its header.
 * Values: endpoint, remote, peer, link, space, tag, bytes, number. */
#define WEFTLINE_TRACE_OP_SENT 32
/** A receive, from its posting, through the wait for a match, until its message is in place.
 * Values: endpoint, remote, peer, link, space, tag, bytes, number. */
#define WEFTLINE_TRACE_OP_RECEIVED 33
/** A message's wait for a matching receive.
 * Values: endpoint, peer, tag, bytes. */
#define WEFTLINE_TRACE_OP_UNEXPECTED 34
/** A send's wait for the receiver's last word.
 * Values: endpoint, peer, bytes, error. */
#define WEFTLINE_TRACE_OP_RENDEZVOUS 35
/** A put, get, atomic or flush, which its text names, until it has been done or answered.
 * Values: endpoint, remote, peer, link, bytes, error. */
#define WEFTLINE_TRACE_OP_ACCESS 36
/** Long data coming in, from its match to its last byte.
 * Values: endpoint, peer, bytes, error. */
#define WEFTLINE_TRACE_OP_TRANSFER 37
/** One piece of a transfer being copied or fetched.
 * Values: endpoint, peer, link, offset, bytes. */
#define WEFTLINE_TRACE_OP_COPY 38
/** Registering memory with a network card.
 * Values: bytes, error. */
#define WEFTLINE_TRACE_OP_PIN 39
/** Bytes being sent again.
 * Values: link, bytes. */
#define WEFTLINE_TRACE_OP_RETRANSMIT 40
/** From the loss of a peer's leading path until another leads.
 * Values: endpoint, peer, link. */
#define WEFTLINE_TRACE_OP_FAILOVER 41
/** News of a path, which its text gives.
 * Values: endpoint, peer, link. */
#define WEFTLINE_TRACE_OP_PATH 42
/** A sample of an endpoint's queue depths.
 * Values: endpoint, posted, unexpected, sending. */
#define WEFTLINE_TRACE_OP_QUEUES 43
/** Work that something else timed, such as a GPU's.
 * Values: bytes, track_len, thread, chain. */
#define WEFTLINE_TRACE_OP_SPAN 44
/** Ties a tool's own id to the call with the same correlation id.
 * Values: id. */
#define WEFTLINE_TRACE_OP_EXTERNAL 45
/** A copy to, from or between GPUs, until it is seen to end. Its text says how.
 * Values: bytes. */
#define WEFTLINE_TRACE_OP_DEVICE_COPY 46
/** A group's collective, which its text names, from its start to its end.
 * Values: endpoint, sequence, error. */
#define WEFTLINE_TRACE_OP_COLLECTIVE 47
/** A call to a server, from its start to its answer.
 * Values: endpoint, peer, port, error. */
#define WEFTLINE_TRACE_OP_RPC 48
/** A server's work on a request, from taking it to answering it.
 * Values: endpoint, peer, port. */
#define WEFTLINE_TRACE_OP_SERVE 49
/** A time in which the program made no call, and the progress thread stood in.
 * Values: endpoint. */
#define WEFTLINE_TRACE_OP_AWAY 50
/** What an endpoint waits for, twice a second and as it closes. Its text is JSON.
 * Values: endpoint. */
#define WEFTLINE_TRACE_OP_STATUS 51
/** A moment. */
#define WEFTLINE_TRACE_OP_MARK 56
/** The start of a nested range.
 * Values: stack. */
#define WEFTLINE_TRACE_OP_PUSH 57
/** The end of the innermost one.
 * Values: stack. */
#define WEFTLINE_TRACE_OP_POP 58
/** The start of a range that any thread may stop.
 * Values: id. */
#define WEFTLINE_TRACE_OP_START 59
/** Its end.
 * Values: id. */
#define WEFTLINE_TRACE_OP_STOP 60

/**
 * A callback's phase: before the call does anything. A marker has only this one.
 */
#define WEFTLINE_TRACE_ENTER 0

/**
 * A callback's phase: after the call has done everything.
 */
#define WEFTLINE_TRACE_EXIT 1

/**
 * A tool's registration.
 */
typedef struct weftline_trace_tool weftline_trace_tool;

/**
 * A set of operations: `WEFTLINE_TRACE_BIT(op)` for each, or whole domains, joined with `|`.
 */
typedef uint64_t weftline_trace_ops;

/**
 * One call, activity or marker. Later releases may add fields at its end.
 */
typedef struct weftline_trace_record {
    /**
     * The size of this struct in the library that made it.
     */
    size_t size;
    /**
     * What it is: a `WEFTLINE_TRACE_OP_` number.
     */
    uint32_t op;
    /**
     * The kernel's number for the thread that recorded it.
     */
    uint32_t thread;
    /**
     * When it began, in nanoseconds of `CLOCK_MONOTONIC`.
     */
    uint64_t begin_ns;
    /**
     * When it ended. For a moment, and on entry to a call, it is `begin_ns`.
     */
    uint64_t end_ns;
    /**
     * The same for a call and for the activity that it set off. It is 0 if no traced call did.
     */
    uint64_t correlation;
    /**
     * The operation's values, as `weftline_trace_arg_name` names them, and then zeros.
     */
    uint64_t values[8];
    /**
     * A name as the program gave it. It has no terminator, and need not be UTF-8.
     */
    const char *text;
    /**
     * Its length in bytes.
     */
    size_t text_len;
} weftline_trace_record;

/**
 * Hears of one end of a call, on the thread that makes it. It must not use that call's endpoint.
 * The record lasts until it returns.
 */
typedef void (*weftline_trace_callback)(int phase, const struct weftline_trace_record *record, void *user);

/**
 * Gets some records of one thread, in the order that they ended. They last until it returns.
 */
typedef void (*weftline_trace_consumer)(const struct weftline_trace_record *const *records,
                                        size_t count,
                                        void *user);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Has `callback` called as each of these calls begins and ends, and at each of these markers. What it
 * calls is not called back. Activities have no callbacks.
 */
weftline_status weftline_trace_subscribe(weftline_trace_ops ops,
                                         weftline_trace_callback callback,
                                         void *user,
                                         struct weftline_trace_tool **tool);

/**
 * Has `consumer` given the records of these operations, on the library's collecting thread or in
 * `weftline_trace_flush`. If it is too slow the buffers fill, and records are dropped and counted.
 */
weftline_status weftline_trace_collect(weftline_trace_ops ops,
                                       weftline_trace_consumer consumer,
                                       void *user,
                                       struct weftline_trace_tool **tool);

/**
 * Changes what a tool hears of, from now on.
 */
weftline_status weftline_trace_select(struct weftline_trace_tool *tool, weftline_trace_ops ops);

/**
 * Delivers what is outstanding, and ends a tool. Unless a tool's code calls this, it waits for that
 * tool's code to return on every thread.
 */
void weftline_trace_tool_free(struct weftline_trace_tool *tool);

/**
 * Changes what goes to the file that `WEFTLINE_TRACE` asked for: 0 pauses it.
 */
void weftline_trace_select_for_file(weftline_trace_ops ops);

/**
 * Reads a list such as "api,marker,-poll".
 */
weftline_status weftline_trace_parse_ops(const char *list, weftline_trace_ops *ops);

/**
 * Gives the file and the collecting tools every record made so far. In a tool's code it does nothing.
 */
void weftline_trace_flush(void);

/**
 * How many records this process has lost to a full buffer or a full disk.
 */
uint64_t weftline_trace_dropped(void);

/**
 * An operation's name, which is static; or null if there is no such operation.
 */
const char *weftline_trace_op_name(uint32_t op);

/**
 * The name of one of an operation's values, which is static; or null past the last.
 */
const char *weftline_trace_arg_name(uint32_t op, size_t index);

/**
 * Prints a record as `send(peer=1, tag=7, ...)`. As `snprintf` does, it writes at most `size` bytes
 * with the terminator, and returns the whole text's length.
 */
size_t weftline_trace_format(const struct weftline_trace_record *record, char *buffer, size_t size);

/**
 * Ties `id` to each call that this thread makes until the matching `weftline_trace_pop_id`: each gets
 * a `WEFTLINE_TRACE_OP_EXTERNAL` record with its correlation id.
 */
void weftline_trace_push_id(uint64_t id);

/**
 * Undoes the latest `weftline_trace_push_id`, and stores its id unless `id` is null. It returns
 * false if there is none.
 */
bool weftline_trace_pop_id(uint64_t *id);

/**
 * As `weftline_trace_pop_id`, but leaves the id there.
 */
bool weftline_trace_current_id(uint64_t *id);

/**
 * Marks this moment on this thread's track.
 */
void weftline_trace_mark(const char *name);

/**
 * Begins a range inside this thread's open ones, and returns how many of those there are.
 */
int weftline_trace_push_range(const char *name);

/**
 * Ends this thread's innermost range, and returns what its push did; or -1 if none is open.
 */
int weftline_trace_pop_range(void);

/**
 * Begins a range that need not nest, and returns its id, which is never 0.
 */
uint64_t weftline_trace_start_range(const char *name);

/**
 * Ends it, from any thread.
 */
void weftline_trace_stop_range(uint64_t id);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WEFTLINE_TRACE_H */
