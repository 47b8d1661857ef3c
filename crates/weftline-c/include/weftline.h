/**
 * @file
 * Weftline: messages, remote memory, streams, RPC and collectives between processes. Link with -lweftline.
 *
 * - A call that can fail returns a weftline_status. weftline_last_error() then gives the details.
 * - Many threads may use one handle at once, unless its type says otherwise. A handle must not be in use
 *   when it is closed or freed. Freeing a null handle does nothing.
 * - A handle that came from an endpoint may be freed before or after the endpoint is closed.
 * - A `timeout_ms` is as poll() takes it: 0 does not wait, and -1 waits for ever.
 * - Nothing touches a buffer once its operation has completed, failed or timed out.
 * - A forked child must open its own endpoint, and leave its parent's handles alone.
 */

#ifndef WEFTLINE_H
#define WEFTLINE_H

/* `cargo header` makes this file from crates/weftline-c/src. Edit those, not this. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** Options that ask for nothing: `weftline_options options = WEFTLINE_OPTIONS_INIT;` */
#define WEFTLINE_OPTIONS_INIT {sizeof(weftline_options), 0, 0, 0, 0, NULL}

/**
 * Room for an address as text, with its terminator.
 */
#define WEFTLINE_ADDRESS_TEXT_SIZE 128

/**
 * The most bytes in the header of a request or a reply.
 */
#define WEFTLINE_MAX_HEADER 4096

/**
 * As a colour in `weftline_group_split`: this rank joins no group.
 */
#define WEFTLINE_NO_COLOUR -1

/**
 * The longest value that a meeting keeps in a store.
 */
#define WEFTLINE_STORE_VALUE_BYTES 256

/**
 * Start the operation and return. Unless the call fails, `weftline_wait` later gives exactly one
 * completion with the options' `context`, and the memory is in use until then.
 */
#define WEFTLINE_ASYNC (1 << 0)

/**
 * A send carries the options' `data`. A put gives the peer a notification with it.
 */
#define WEFTLINE_WITH_DATA (1 << 1)

/**
 * Complete only once the peer's endpoint has the message, or the put is visible there.
 */
#define WEFTLINE_DELIVERED (1 << 2)

/**
 * Complete only once a receive has taken the message.
 */
#define WEFTLINE_MATCHED (1 << 3)

/**
 * The memory is on a GPU. With neither this nor `WEFTLINE_ANY_MEMORY`, it must be on the host.
 */
#define WEFTLINE_GPU_MEMORY (1 << 4)

/**
 * The memory may be on the host or on a GPU: ask the drivers that the program has loaded.
 */
#define WEFTLINE_ANY_MEMORY (1 << 5)

/**
 * Leave GPU memory alone until the work now queued on the options' `gpu_stream` has ended.
 */
#define WEFTLINE_AFTER_STREAM (1 << 6)

/**
 * Peers may get from the region.
 */
#define WEFTLINE_READ 1

/**
 * Peers may put into it.
 */
#define WEFTLINE_WRITE 2

/**
 * Peers may run atomics on it.
 */
#define WEFTLINE_ATOMIC 4

/**
 * A process's way to every peer.
 */
typedef struct weftline_endpoint weftline_endpoint;

/**
 * Keys to some regions that can be taken back while the regions stay open.
 */
typedef struct weftline_grant weftline_grant;

/**
 * Processes that know each other by rank. Every rank calls its collectives in the same order.
 */
typedef struct weftline_group weftline_group;

/**
 * A collective that is under way. One thread may use it at a time.
 */
typedef struct weftline_handle weftline_handle;

/**
 * A port on which peers that hold the key are let in.
 */
typedef struct weftline_listener weftline_listener;

/**
 * Which rank of which job this process is, and where it meets the others. One thread may use it at a time.
 */
typedef struct weftline_meeting weftline_meeting;

/**
 * A call in flight. One thread at a time may use it.
 */
typedef struct weftline_pending_call weftline_pending_call;

/**
 * Pieces of some of our regions, each with its place in one of a peer's.
 */
typedef struct weftline_plan weftline_plan;

/**
 * Memory that is open to peers.
 */
typedef struct weftline_region weftline_region;

/**
 * A call's answer. One thread at a time may use it.
 */
typedef struct weftline_reply weftline_reply;

/**
 * A call to be answered, at any time. One thread at a time may use it.
 */
typedef struct weftline_request weftline_request;

/**
 * Takes the calls to one port of an endpoint.
 */
typedef struct weftline_server weftline_server;

/**
 * One end of an ordered stream of bytes.
 */
typedef struct weftline_stream weftline_stream;

/**
 * Takes the streams that peers open to one port of an endpoint.
 */
typedef struct weftline_stream_listener weftline_stream_listener;

/**
 * Tensors that were received into new memory, which this owns.
 */
typedef struct weftline_tensors weftline_tensors;

/**
 * A body that is moving in the background. One thread at a time may use it.
 */
typedef struct weftline_transfer weftline_transfer;

/**
 * `WEFTLINE_OK`, or why a call failed. The numbers never change, and later releases may add more.
 */
typedef int weftline_status;

/**
 * All that a peer needs to reach an endpoint. It holds a secret: pass it on by private means.
 */
typedef struct weftline_address {
    /**
     * Copy them as they are.
     */
    uint8_t bytes[64];
} weftline_address;

/**
 * An endpoint's number for another endpoint. It means nothing to any other, and is never reused.
 */
typedef uint32_t weftline_peer;

/**
 * Where a call goes, and how long it may take.
 */
typedef struct weftline_callee {
    /**
     * Who serves it.
     */
    weftline_peer peer;
    /**
     * The port of that peer's server.
     */
    uint16_t port;
    /**
     * After this long the call is cancelled, and fails as `WEFTLINE_TIMED_OUT`. The server is told.
     */
    int timeout_ms;
} weftline_callee;

/**
 * Some bytes, laid out as `struct iovec`.
 */
typedef struct weftline_bytes {
    /**
     * The first. It may be null if there are none.
     */
    void *start;
    /**
     * How many there are.
     */
    size_t len;
} weftline_bytes;

/**
 * Options for one operation. Start from `WEFTLINE_OPTIONS_INIT`. A null pointer means no options.
 */
typedef struct weftline_options {
    /**
     * `sizeof(weftline_options)`, so that later releases can add fields.
     */
    size_t size;
    /**
     * `WEFTLINE_ASYNC` and the flags after it, joined by `|`.
     */
    uint64_t flags;
    /**
     * Comes back in the completion. It has room for a pointer.
     */
    uint64_t context;
    /**
     * See `WEFTLINE_WITH_DATA`.
     */
    uint64_t data;
    /**
     * The bits of the tag that a receive does not compare. `UINT64_MAX` takes any tag.
     */
    uint64_t ignore;
    /**
     * A `cudaStream_t`, `CUstream` or `hipStream_t`. See `WEFTLINE_AFTER_STREAM`.
     */
    void *gpu_stream;
} weftline_options;

/**
 * Which collective.
 */
typedef uint32_t weftline_collective_kind;

/**
 * The type of a collective's elements.
 */
typedef uint32_t weftline_datatype;

/**
 * How the ranks' elements are combined. Integers wrap.
 */
typedef uint32_t weftline_reduction;

/**
 * One rank's part in a collective. Start from `{sizeof(weftline_collective)}`. What a kind or a rank does not have is
 * ignored.
 */
typedef struct weftline_collective {
    /**
     * `sizeof(weftline_collective)`, so that later releases can add fields.
     */
    size_t size;
    /**
     * `WEFTLINE_BARRIER`, or one of those after it.
     */
    weftline_collective_kind kind;
    /**
     * `WEFTLINE_UINT8`, or one of those after it.
     */
    weftline_datatype datatype;
    /**
     * `WEFTLINE_SUM`, or one of those after it.
     */
    weftline_reduction reduction;
    /**
     * A rank.
     */
    size_t root;
    /**
     * If it is null or the output itself, and its count is 0 or the output's, the collective is in place. Where the output
     * has a block for each rank, the other side is then this rank's own. Otherwise the two must not overlap.
     */
    const void *input;
    /**
     * Its elements, in all.
     */
    size_t input_count;
    /**
     * Where the result goes.
     */
    void *output;
    /**
     * Its elements, in all.
     */
    size_t output_count;
    /**
     * The elements of each rank's block of the input, which lie end to end. With null they are equal.
     */
    const size_t *input_counts;
    /**
     * The same for the output.
     */
    const size_t *output_counts;
} weftline_collective;

/**
 * What is known of a message.
 */
typedef struct weftline_envelope {
    /**
     * Its tag.
     */
    uint64_t tag;
    /**
     * Its immediate data, if `has_data`.
     */
    uint64_t data;
    /**
     * Its true length, even if it was truncated.
     */
    size_t len;
    /**
     * Its sender.
     */
    weftline_peer peer;
    /**
     * Whether the sender gave immediate data.
     */
    bool has_data;
} weftline_envelope;

/**
 * The end of an operation that had `WEFTLINE_ASYNC`.
 */
typedef struct weftline_completion {
    /**
     * As in its options.
     */
    uint64_t context;
    /**
     * How it ended. After a failure `weftline_last_error` says more.
     */
    weftline_status status;
    /**
     * A receive's message. For any other operation only `peer` is set.
     */
    struct weftline_envelope envelope;
} weftline_completion;

/**
 * What has been sent and received. Set `size` before passing it.
 */
typedef struct weftline_counters {
    /**
     * `sizeof(weftline_counters)`, so that later releases can add fields.
     */
    size_t size;
    /**
     * Messages sent.
     */
    uint64_t messages_sent;
    /**
     * Their bytes.
     */
    uint64_t bytes_sent;
    /**
     * Messages received.
     */
    uint64_t messages_received;
    /**
     * Their bytes.
     */
    uint64_t bytes_received;
    /**
     * How often a path took over from one that had stalled or died, whichever link it was on.
     */
    uint64_t failovers;
} weftline_counters;

/**
 * A key-value store that every rank reaches. Each function returns 0, or else an `errno`.
 */
typedef struct weftline_store {
    /**
     * Their first argument.
     */
    void *context;
    /**
     * Replaces a key's value.
     */
    int (*set)(void *context, const char *key, const void *value, size_t len);
    /**
     * Writes up to `WEFTLINE_STORE_VALUE_BYTES` of a key's value, and their number, which is 0 if it has none. It
     * must not wait for one.
     */
    int (*get)(void *context, const char *key, void *value, size_t *len);
} weftline_store;

/**
 * What a meeting may be told. Start from `{sizeof(weftline_meeting_options)}`.
 */
typedef struct weftline_meeting_options {
    /**
     * `sizeof(weftline_meeting_options)`, so that later releases can add fields.
     */
    size_t size;
    /**
     * This process's.
     */
    size_t rank;
    /**
     * How many there are. With 0, both numbers and the job's name come from the launcher.
     */
    size_t ranks;
    /**
     * A `host:port` on which rank 0 listens, or a folder that all share. With null, `WEFTLINE_RENDEZVOUS` says.
     */
    const char *at;
    /**
     * Unless it is null, they meet in this instead.
     */
    const struct weftline_store *store;
    /**
     * Only ranks that give the same name meet. It may be null.
     */
    const char *job;
    /**
     * Unless it is null, it replaces the user's key file.
     */
    const void *key;
    /**
     * Its length.
     */
    size_t key_len;
    /**
     * How long joining may take. With 0 it is five minutes, and with -1 for ever.
     */
    int timeout_ms;
} weftline_meeting_options;

/**
 * What happened to a path. Later releases may add more.
 */
typedef uint32_t weftline_change;

/**
 * News of one path to one peer. Its texts are terminated, and cut short if need be.
 */
typedef struct weftline_path_change {
    /**
     * Whom the path leads to.
     */
    weftline_peer peer;
    /**
     * What happened.
     */
    weftline_change change;
    /**
     * Its link, such as "tcp".
     */
    char link[32];
    /**
     * Its two ends, for people.
     */
    char route[160];
    /**
     * Why it stalled or died, for people. Otherwise empty.
     */
    char reason[256];
} weftline_path_change;

/**
 * One piece of a plan.
 */
typedef struct weftline_row {
    /**
     * Which of the plan's regions it is in.
     */
    uint32_t region;
    /**
     * Which of a transfer's keys it is under.
     */
    uint32_t key;
    /**
     * Where it is in our region.
     */
    size_t local;
    /**
     * Where it is in the peer's.
     */
    uint64_t remote;
    /**
     * Its length in bytes.
     */
    size_t len;
} weftline_row;

/**
 * Pairs of page numbers. Every piece is moved once for each pair: from `local[i]` pages further in our
 * region, and `remote[i]` pages further in the peer's.
 */
typedef struct weftline_pages {
    /**
     * Ours.
     */
    const uint32_t *local;
    /**
     * The peer's.
     */
    const uint32_t *remote;
    /**
     * How many of each there are.
     */
    size_t count;
} weftline_pages;

/**
 * A put with `WEFTLINE_WITH_DATA` has become visible in one of our regions.
 */
typedef struct weftline_notification {
    /**
     * The value that came with it.
     */
    uint64_t data;
    /**
     * The region's key.
     */
    uint64_t key;
    /**
     * Where it, or its first piece, starts.
     */
    uint64_t offset;
    /**
     * Its length in bytes.
     */
    size_t len;
    /**
     * Who made it.
     */
    weftline_peer peer;
} weftline_notification;

/**
 * A place in a peer's region.
 */
typedef struct weftline_remote {
    /**
     * Whose region it is.
     */
    weftline_peer peer;
    /**
     * The region's key.
     */
    uint64_t key;
    /**
     * Bytes from the region's start.
     */
    uint64_t offset;
} weftline_remote;

/**
 * One piece of a list.
 */
typedef struct weftline_piece {
    /**
     * Where it is in the local buffer.
     */
    size_t local;
    /**
     * Where it is in the region, from the `weftline_remote`'s offset.
     */
    uint64_t remote;
    /**
     * Its length in bytes.
     */
    size_t len;
} weftline_piece;

/**
 * What an atomic does to each element. Integers wrap.
 */
typedef uint32_t weftline_atomic_op;

/**
 * A dense tensor.
 */
typedef struct weftline_tensor {
    /**
     * Its name. A lone tensor's is empty or null.
     */
    const char *name;
    /**
     * The type of its elements, as NumPy and PyTorch name it: `"bool"`, `"int64"`, `"bfloat16"`.
     */
    const char *dtype;
    /**
     * How many axes it has, up to 64.
     */
    size_t axes;
    /**
     * Its extent along each.
     */
    const uint64_t *shape;
    /**
     * Its axes as they lie in memory, from the outermost. Null is C order.
     */
    const uint8_t *order;
    /**
     * Its first byte.
     */
    void *start;
} weftline_tensor;

/**
 * Has a receive take a message from anyone.
 */
#define WEFTLINE_ANY_PEER 4294967295

/**
 * Ends once every rank has called it.
 */
#define WEFTLINE_BARRIER 0

/**
 * Every rank gets the root's input.
 */
#define WEFTLINE_BROADCAST 1

/**
 * The root gets every rank's input, combined.
 */
#define WEFTLINE_REDUCE 2

/**
 * Every rank gets that.
 */
#define WEFTLINE_ALL_REDUCE 3

/**
 * The root gets each rank's input, as a block of its output.
 */
#define WEFTLINE_GATHER 4

/**
 * Every rank gets those.
 */
#define WEFTLINE_ALL_GATHER 5

/**
 * Each rank gets its block of the root's input.
 */
#define WEFTLINE_SCATTER 6

/**
 * Each rank gets its block of every rank's input, combined.
 */
#define WEFTLINE_REDUCE_SCATTER 7

/**
 * Each rank gets its block of each rank's input, as a block of its output.
 */
#define WEFTLINE_ALL_TO_ALL 8

/**
 * `uint8_t`.
 */
#define WEFTLINE_UINT8 0

/**
 * `int8_t`.
 */
#define WEFTLINE_INT8 1

/**
 * `uint16_t`.
 */
#define WEFTLINE_UINT16 2

/**
 * `int16_t`.
 */
#define WEFTLINE_INT16 3

/**
 * `uint32_t`.
 */
#define WEFTLINE_UINT32 4

/**
 * `int32_t`.
 */
#define WEFTLINE_INT32 5

/**
 * `uint64_t`.
 */
#define WEFTLINE_UINT64 6

/**
 * `int64_t`.
 */
#define WEFTLINE_INT64 7

/**
 * IEEE half precision.
 */
#define WEFTLINE_FLOAT16 8

/**
 * The top half of a `float`.
 */
#define WEFTLINE_BFLOAT16 9

/**
 * `float`.
 */
#define WEFTLINE_FLOAT32 10

/**
 * `double`.
 */
#define WEFTLINE_FLOAT64 11

/**
 * Two of `float`.
 */
#define WEFTLINE_COMPLEX64 12

/**
 * Two of `double`.
 */
#define WEFTLINE_COMPLEX128 13

/**
 * One byte, which is true unless it is zero.
 */
#define WEFTLINE_BOOL 14

/**
 * For truths it is "or".
 */
#define WEFTLINE_SUM 0

/**
 * The sum over the number of ranks.
 */
#define WEFTLINE_AVERAGE 1

/**
 * For truths it is "and".
 */
#define WEFTLINE_PRODUCT 2

/**
 * It is a NaN if any is.
 */
#define WEFTLINE_MIN 3

/**
 * It is a NaN if any is.
 */
#define WEFTLINE_MAX 4

/**
 * For integers and truths.
 */
#define WEFTLINE_BIT_AND 5

/**
 * For integers and truths.
 */
#define WEFTLINE_BIT_OR 6

/**
 * For integers and truths.
 */
#define WEFTLINE_BIT_XOR 7

/**
 * It began to work.
 */
#define WEFTLINE_PATH_UP 1

/**
 * Short messages take it from now on.
 */
#define WEFTLINE_PATH_LEADS 2

/**
 * Nothing gets through, but it may recover.
 */
#define WEFTLINE_PATH_STALLED 3

/**
 * It recovered.
 */
#define WEFTLINE_PATH_HEALED 4

/**
 * It is dead. A new path is dialled in its place.
 */
#define WEFTLINE_PATH_DOWN 5

/**
 * Adds the operand.
 */
#define WEFTLINE_ADD 0

/**
 * Stores the operand.
 */
#define WEFTLINE_SWAP 1

/**
 * Stores the operand, if the element equals its `expected`.
 */
#define WEFTLINE_COMPARE_SWAP 2

/**
 * `&`, on integers.
 */
#define WEFTLINE_AND 5

/**
 * `|`, on integers.
 */
#define WEFTLINE_OR 6

/**
 * `^`, on integers.
 */
#define WEFTLINE_XOR 7

/**
 * `uint64_t`.
 */
#define WEFTLINE_U64 0

/**
 * `int64_t`.
 */
#define WEFTLINE_I64 1

/**
 * `uint32_t`.
 */
#define WEFTLINE_U32 2

/**
 * `int32_t`.
 */
#define WEFTLINE_I32 3

/**
 * `double`.
 */
#define WEFTLINE_F64 4

/**
 * `float`.
 */
#define WEFTLINE_F32 5

/**
 * Success.
 */
#define WEFTLINE_OK 0

/**
 * An argument is wrong, or passes a limit.
 */
#define WEFTLINE_INVALID 1

/**
 * The time ran out. With a timeout of 0: nothing is ready.
 */
#define WEFTLINE_TIMED_OUT 2

/**
 * The operation was cancelled in time.
 */
#define WEFTLINE_CANCELLED 3

/**
 * The message was longer than the buffer, which holds its start.
 */
#define WEFTLINE_TRUNCATED 4

/**
 * The peer died, closed its endpoint, or cannot be reached. Other peers are unharmed.
 */
#define WEFTLINE_PEER_FAILED 5

/**
 * The peer would not, or could no longer, do its part.
 */
#define WEFTLINE_REFUSED 6

/**
 * The peer has no region with this key.
 */
#define WEFTLINE_BAD_KEY 7

/**
 * The range is outside the region.
 */
#define WEFTLINE_OUT_OF_BOUNDS 8

/**
 * The region's rights do not allow the access.
 */
#define WEFTLINE_FORBIDDEN 9

/**
 * No listener let us in.
 */
#define WEFTLINE_CANNOT_CONNECT 10

/**
 * The operating system refused something.
 */
#define WEFTLINE_SYSTEM 11

/**
 * GPU memory could not be used.
 */
#define WEFTLINE_DEVICE 12

/**
 * A setting is wrong.
 */
#define WEFTLINE_BAD_SETTING 13

/**
 * Some bytes or text are not an address.
 */
#define WEFTLINE_BAD_ADDRESS 14

/**
 * A bug in Weftline.
 */
#define WEFTLINE_INTERNAL 15

/**
 * The endpoint, the listener or the server has been closed.
 */
#define WEFTLINE_CLOSED 16

/**
 * The peer has no stream listener, or no server, at this port.
 */
#define WEFTLINE_NOT_LISTENING 17

/**
 * The peer's listener or server has as many streams or requests waiting as it may.
 */
#define WEFTLINE_OVERLOADED 18

/**
 * The server failed the call, or freed its request unanswered.
 */
#define WEFTLINE_CALL_FAILED 19

/**
 * The stream can carry no more in this direction.
 */
#define WEFTLINE_STREAM_CLOSED 20

/**
 * The wait's time ran out, and the call, the transfer or the collective is still going on.
 */
#define WEFTLINE_IN_PROGRESS 21

/**
 * Two ranks of a group made calls that do not fit together.
 */
#define WEFTLINE_MISMATCH 22

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Writes an address as text. `WEFTLINE_ADDRESS_TEXT_SIZE` bytes are enough.
 */
weftline_status weftline_address_format(const struct weftline_address *address, char *text, size_t size);

/**
 * Reads the text of an address. Space around it is ignored.
 */
weftline_status weftline_address_parse(const char *text, struct weftline_address *address);

/**
 * The endpoint's own address.
 */
weftline_status weftline_own_address(struct weftline_endpoint *endpoint, struct weftline_address *address);

/**
 * The peer at an address, which may be the endpoint's own. Nothing is sent until it is used.
 */
weftline_status weftline_peer_at(struct weftline_endpoint *endpoint,
                                 const struct weftline_address *address,
                                 weftline_peer *peer);

/**
 * A peer's address.
 */
weftline_status weftline_peer_address(struct weftline_endpoint *endpoint,
                                      weftline_peer peer,
                                      struct weftline_address *address);

/**
 * Writes the links that now reach a peer, with commas between them, as in "shm" or "verbs,tcp".
 * The text is empty until the peer has been used.
 */
weftline_status weftline_peer_links(struct weftline_endpoint *endpoint,
                                    weftline_peer peer,
                                    char *text,
                                    size_t size);

/**
 * Writes the endpoint's counters and the depths of its queues, in the text format that Prometheus
 * scrapes. 32 KiB is always enough.
 */
weftline_status weftline_metrics(struct weftline_endpoint *endpoint, char *text, size_t size);

/**
 * Closes the channel to one peer, once what is pending has been delivered. Operations on the peer
 * then fail, until either side asks for the other again.
 */
weftline_status weftline_disconnect(struct weftline_endpoint *endpoint, weftline_peer peer);

/**
 * Waits until a peer has gone, and names it. `orderly`, which may be null, tells whether either
 * side closed on purpose. `weftline_last_error` then gives the reason.
 */
weftline_status weftline_wait_departure(struct weftline_endpoint *endpoint,
                                        int timeout_ms,
                                        weftline_peer *peer,
                                        bool *orderly);

/**
 * Waits for a transfer to end, and returns how it did. After `WEFTLINE_IN_PROGRESS`, wait again.
 */
weftline_status weftline_transfer_wait(struct weftline_transfer *transfer, int timeout_ms);

/**
 * Frees a transfer, ending it if it is still going on. Nothing touches its memory afterwards.
 */
void weftline_transfer_free(struct weftline_transfer *transfer);

/**
 * Makes a call and waits for its reply. The options say only where the body is.
 *
 * The body is not copied, unless it and the header together fit `WEFTLINE_MAX_HEADER`. After
 * `WEFTLINE_NOT_LISTENING` and `WEFTLINE_OVERLOADED` the server has not seen the request; after
 * `WEFTLINE_TIMED_OUT` and `WEFTLINE_PEER_FAILED` it may have. It never sees one twice.
 */
weftline_status weftline_call(struct weftline_endpoint *endpoint,
                              struct weftline_callee to,
                              struct weftline_bytes header,
                              struct weftline_bytes body,
                              const struct weftline_options *options,
                              struct weftline_reply **reply);

/**
 * Makes a call that has no reply. It waits only while the server is far behind, and for it to take a
 * long body. If the port has no server, the call is dropped there.
 */
weftline_status weftline_call_one_way(struct weftline_endpoint *endpoint,
                                      struct weftline_callee to,
                                      struct weftline_bytes header,
                                      struct weftline_bytes body,
                                      const struct weftline_options *options);

/**
 * Starts a `weftline_call`. Any number may be in flight. The body is in use until the call has ended or
 * been freed.
 */
weftline_status weftline_call_start(struct weftline_endpoint *endpoint,
                                    struct weftline_callee to,
                                    struct weftline_bytes header,
                                    struct weftline_bytes body,
                                    const struct weftline_options *options,
                                    struct weftline_pending_call **pending);

/**
 * Waits for a call to end, and returns how it did. After `WEFTLINE_IN_PROGRESS`, wait again.
 */
weftline_status weftline_call_wait(struct weftline_pending_call *pending,
                                   int timeout_ms,
                                   struct weftline_reply **reply);

/**
 * Frees a call, cancelling it if it is still going on. A server that has not yet taken the request never
 * sees it.
 */
void weftline_call_free(struct weftline_pending_call *pending);

/**
 * A reply's header, which lasts as long as the reply.
 */
struct weftline_bytes weftline_reply_header(const struct weftline_reply *reply);

/**
 * The length of a reply's body, in bytes.
 */
size_t weftline_reply_body_len(const struct weftline_reply *reply);

/**
 * Moves a reply's body to the start of `room`. A long one comes straight from the server's buffer, so it
 * can be read only once. If it does not fit, it still waits.
 *
 * With a null `transfer` this waits, for at most the call's `timeout_ms`. Otherwise it returns at once,
 * and `room` is in use until that transfer has ended or been freed.
 */
weftline_status weftline_reply_read(struct weftline_reply *reply,
                                    struct weftline_bytes room,
                                    const struct weftline_options *options,
                                    struct weftline_transfer **transfer);

/**
 * Frees a reply. A body that has not been read is discarded.
 */
void weftline_reply_free(struct weftline_reply *reply);

/**
 * Runs a collective to its end. Of the options, those for GPU memory count.
 *
 * Once one has failed, so do all that follow it, on every rank. The status is then `WEFTLINE_PEER_FAILED`,
 * `WEFTLINE_MISMATCH`, `WEFTLINE_TIMED_OUT` or `WEFTLINE_CANCELLED`, and `weftline_last_error` names the ranks.
 */
weftline_status weftline_group_run(struct weftline_group *group,
                                   const struct weftline_collective *collective,
                                   const struct weftline_options *options);

/**
 * Starts one, which goes on while the caller computes. Its memory is in use until `weftline_handle_wait` has ended it.
 */
weftline_status weftline_group_start(struct weftline_group *group,
                                     const struct weftline_collective *collective,
                                     const struct weftline_options *options,
                                     struct weftline_handle **handle);

/**
 * Waits for a collective. Unless the status is `WEFTLINE_IN_PROGRESS`, it has ended and the handle has been freed.
 */
weftline_status weftline_handle_wait(struct weftline_handle *handle,
                                     int timeout_ms);

/**
 * Waits until every rank has called it.
 */
weftline_status weftline_barrier(struct weftline_group *group);

/**
 * Replaces every rank's `len` bytes with the root's.
 */
weftline_status weftline_broadcast(struct weftline_group *group, void *bytes, size_t len, size_t root);

/**
 * Gives every rank the `count` elements of all ranks' inputs, combined. The input may be the output.
 */
weftline_status weftline_all_reduce(struct weftline_group *group,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    weftline_datatype datatype,
                                    weftline_reduction reduction);

/**
 * Waits for the next completion of an operation that had `WEFTLINE_ASYNC`. It returns
 * `WEFTLINE_OK` if there is one, whatever that one's own status is.
 */
weftline_status weftline_wait(struct weftline_endpoint *endpoint,
                              int timeout_ms,
                              struct weftline_completion *completion);

/**
 * Asks the operation with this context to end early. Its completion still comes: with
 * `WEFTLINE_CANCELLED`, or as usual if it was too far along. If there is none, nothing happens.
 */
weftline_status weftline_cancel(struct weftline_endpoint *endpoint, uint64_t context);

/**
 * Reads the counters for one peer, or for `WEFTLINE_ANY_PEER`; on one link, such as "shm", or with a
 * null `link` on all.
 */
weftline_status weftline_read_counters(struct weftline_endpoint *endpoint,
                                       weftline_peer peer,
                                       const char *link,
                                       struct weftline_counters *counters);

/**
 * Opens an endpoint, with the settings in the environment's `WEFTLINE_*` variables.
 *
 * `settings` is null, or a list that overrides those and ends with a null, as in
 * `{"WEFTLINE_LINKS=tcp", NULL}`.
 */
weftline_status weftline_open(const char *const *settings, struct weftline_endpoint **endpoint);

/**
 * Delivers what has been sent, within `WEFTLINE_CLOSE_TIMEOUT` if that is set, and frees the endpoint.
 * Receives are abandoned, regions and streams closed, and calls on its other handles get
 * `WEFTLINE_CLOSED`. A failure names a peer that may not have got
 * everything; the endpoint is freed even so.
 */
weftline_status weftline_close(struct weftline_endpoint *endpoint);

/**
 * Limits each later blocking call that has no `timeout_ms` of its own. The default, -1, waits for
 * as long as the peer lives.
 *
 * A call that times out is cancelled. A receive loses nothing by it. A send or a remote access that
 * the peer had begun may still take effect.
 */
weftline_status weftline_set_timeout(struct weftline_endpoint *endpoint, int timeout_ms);

/**
 * A descriptor for an event loop to poll for reading. It belongs to the endpoint: never read or close
 * it. Call `weftline_arm` before each sleep.
 */
weftline_status weftline_descriptor(struct weftline_endpoint *endpoint, int *descriptor);

/**
 * Has whatever happens next make the descriptor readable, until the next call on this endpoint.
 *
 * It returns false if something has happened already. Either then or after the sleep, try with a
 * timeout of 0 all that you are waiting for, and call it again.
 */
bool weftline_arm(struct weftline_endpoint *endpoint);

/**
 * Joins the job that `torchrun`, `mpirun` or `srun` started this process in, and waits for its other ranks. A process
 * that no launcher started is a group of one.
 */
weftline_status weftline_group_join(struct weftline_endpoint *endpoint,
                                    struct weftline_group **group);

/**
 * Describes a meeting. Nothing is sent yet.
 */
weftline_status weftline_meeting_new(const struct weftline_meeting_options *options,
                                     struct weftline_meeting **meeting);

/**
 * Waits until every rank has called it.
 */
weftline_status weftline_meeting_join(struct weftline_meeting *meeting,
                                      struct weftline_endpoint *endpoint,
                                      struct weftline_group **group);

/**
 * Joins a group that is running, in place of a rank that it has lost. It waits until that calls `weftline_group_admit`.
 */
weftline_status weftline_meeting_rejoin(struct weftline_meeting *meeting,
                                        struct weftline_endpoint *endpoint,
                                        struct weftline_group **group);

/**
 * Frees a meeting. Its groups stay.
 */
void weftline_meeting_free(struct weftline_meeting *meeting);

/**
 * This process's rank, from 0. It is 0 for a null group.
 */
size_t weftline_group_rank(const struct weftline_group *group);

/**
 * How many ranks it has. It is 0 for a null group.
 */
size_t weftline_group_size(const struct weftline_group *group);

/**
 * A rank as a peer of the group's endpoint.
 */
weftline_status weftline_group_peer(struct weftline_group *group, size_t rank, weftline_peer *peer);

/**
 * Limits each later collective, and those of the groups that are made from this one. The default, -1, waits for as
 * long as the other ranks live. A timeout fails the group, and names the ranks that did not arrive.
 */
weftline_status weftline_group_set_timeout(struct weftline_group *group,
                                           int timeout_ms);

/**
 * Makes a group for each colour, whose ranks are ordered by their keys. Every rank calls it. One with
 * `WEFTLINE_NO_COLOUR` gets null.
 */
weftline_status weftline_group_split(struct weftline_group *group,
                                     int64_t colour,
                                     int64_t key,
                                     struct weftline_group **part);

/**
 * Ends a group, and makes one of the ranks that live and call this too. The old one must still be freed.
 */
weftline_status weftline_group_shrink(struct weftline_group *group, struct weftline_group **smaller);

/**
 * Makes a group with the ranks that wait in `weftline_meeting_rejoin` too, or gives null if none does. Every rank calls
 * it, with the meeting that it joined by.
 */
weftline_status weftline_group_admit(struct weftline_group *group,
                                     struct weftline_meeting *meeting,
                                     struct weftline_group **larger);

/**
 * Fails the collectives that are under way, and all later ones, on every rank.
 */
weftline_status weftline_group_abort(struct weftline_group *group);

/**
 * Leaves a group. The other ranks need not do so at the same time.
 */
void weftline_group_free(struct weftline_group *group);

/**
 * Listens at "host:port" for peers that hold a key. A null `key` means the one in
 * `WEFTLINE_KEY_FILE`, by default a private file of the user's that is made on first use.
 */
weftline_status weftline_listen(struct weftline_endpoint *endpoint,
                                const char *at,
                                const void *key,
                                size_t key_len,
                                struct weftline_listener **listener);

/**
 * The port that it listens on, which the system chose if it was given 0.
 */
uint16_t weftline_listener_port(const struct weftline_listener *listener);

/**
 * Stops listening. Peers that came in stay.
 */
void weftline_listener_free(struct weftline_listener *listener);

/**
 * Waits for the next peer to come in through a listener. Its messages can be received either way.
 */
weftline_status weftline_accept(struct weftline_endpoint *endpoint,
                                struct weftline_listener *listener,
                                int timeout_ms,
                                weftline_peer *peer);

/**
 * Connects to whoever listens at "host:port" with the same key. The channel then takes the best
 * link that the two have, so on one host shared memory. If the endpoint has a timeout, this waits
 * that long for a server that is not up yet.
 */
weftline_status weftline_connect(struct weftline_endpoint *endpoint,
                                 const char *to,
                                 const void *key,
                                 size_t key_len,
                                 weftline_peer *peer);

/**
 * Sends a message, connecting first if need be. It completes once the buffer is free, which for a
 * long message is once it has been received. One peer's messages arrive in the order sent.
 */
weftline_status weftline_send(struct weftline_endpoint *endpoint,
                              weftline_peer to,
                              uint64_t tag,
                              const void *buffer,
                              size_t len,
                              const struct weftline_options *options);

/**
 * Sends the parts, end to end, as one message. The list itself need last only for the call.
 */
weftline_status weftline_sendv(struct weftline_endpoint *endpoint,
                               weftline_peer to,
                               uint64_t tag,
                               const struct weftline_bytes *parts,
                               size_t count,
                               const struct weftline_options *options);

/**
 * Receives the oldest message with this tag from a peer, or from `WEFTLINE_ANY_PEER`.
 *
 * `envelope` may be null. It is also filled after `WEFTLINE_TRUNCATED`. With `WEFTLINE_ASYNC` it is
 * not used, and the completion has it.
 */
weftline_status weftline_recv(struct weftline_endpoint *endpoint,
                              weftline_peer from,
                              uint64_t tag,
                              void *buffer,
                              size_t len,
                              const struct weftline_options *options,
                              struct weftline_envelope *envelope);

/**
 * As `weftline_recv`, filling each part before the next.
 */
weftline_status weftline_recvv(struct weftline_endpoint *endpoint,
                               weftline_peer from,
                               uint64_t tag,
                               const struct weftline_bytes *parts,
                               size_t count,
                               const struct weftline_options *options,
                               struct weftline_envelope *envelope);

/**
 * Waits for a message that `weftline_recv` would take, and leaves it. Of the options it reads `ignore`.
 */
weftline_status weftline_probe(struct weftline_endpoint *endpoint,
                               weftline_peer from,
                               uint64_t tag,
                               const struct weftline_options *options,
                               int timeout_ms,
                               struct weftline_envelope *envelope);

/**
 * Waits for the oldest news of any peer's paths that has not been taken. The latest 4,096 are kept.
 */
weftline_status weftline_wait_path_change(struct weftline_endpoint *endpoint,
                                          int timeout_ms,
                                          struct weftline_path_change *change);

/**
 * Makes a plan of up to 4,194,304 rows in some of the endpoint's regions. With null `rows`, it has one
 * whole page of each region, under a key for each. `page_bytes` is 0 if it takes no page numbers.
 */
weftline_status weftline_plan_new(struct weftline_endpoint *endpoint,
                                  struct weftline_region *const *regions,
                                  size_t region_count,
                                  const struct weftline_row *rows,
                                  size_t row_count,
                                  size_t page_bytes,
                                  struct weftline_plan **plan);

/**
 * Writes a plan's pieces to the regions that a peer has under `keys`, and completes once all are
 * visible. `pages` may be null. The lists need last only for the call. With `WEFTLINE_WITH_DATA` the
 * peer gets one notification. One that fails or is cancelled may have been written in part.
 */
weftline_status weftline_plan_put(struct weftline_endpoint *endpoint,
                                  const struct weftline_plan *plan,
                                  weftline_peer to,
                                  const uint64_t *keys,
                                  size_t key_count,
                                  const struct weftline_pages *pages,
                                  const struct weftline_options *options);

/**
 * Fills a plan's pieces from a peer's regions. Ours must be memory that can be written.
 */
weftline_status weftline_plan_get(struct weftline_endpoint *endpoint,
                                  const struct weftline_plan *plan,
                                  weftline_peer from,
                                  const uint64_t *keys,
                                  size_t key_count,
                                  const struct weftline_pages *pages,
                                  const struct weftline_options *options);

/**
 * Frees a plan. Its transfers go on; freeing one of their regions cancels them.
 */
void weftline_plan_free(struct weftline_plan *plan);

/**
 * Opens the program's own memory to peers, who may touch it at any time until `weftline_region_free`.
 * `rights` joins `WEFTLINE_READ`, `WEFTLINE_WRITE` and `WEFTLINE_ATOMIC`. The options say only where
 * the memory is.
 */
weftline_status weftline_register(struct weftline_endpoint *endpoint,
                                  void *start,
                                  size_t len,
                                  uint32_t rights,
                                  const struct weftline_options *options,
                                  struct weftline_region **region);

/**
 * Allocates page-aligned zeros and opens them to peers. Peers on this host that may read them map
 * them, so that their accesses are plain loads, stores and atomic instructions.
 */
weftline_status weftline_allocate(struct weftline_endpoint *endpoint,
                                  size_t len,
                                  uint32_t rights,
                                  struct weftline_region **region);

/**
 * What a peer needs to use a region. It is random: keep it as a password.
 */
uint64_t weftline_region_key(const struct weftline_region *region);

/**
 * A region's first byte.
 */
void *weftline_region_start(const struct weftline_region *region);

/**
 * Closes a region to peers. Accesses under way fail, and nothing touches it afterwards. Memory from
 * `weftline_allocate` is freed.
 */
void weftline_region_free(struct weftline_region *region);

/**
 * Makes new keys to `count` regions, with some of their rights, for one request. `keys` gets one for each.
 */
weftline_status weftline_grant_new(struct weftline_endpoint *endpoint,
                                   struct weftline_region *const *regions,
                                   size_t count,
                                   uint32_t rights,
                                   uint64_t *keys,
                                   struct weftline_grant **grant);

/**
 * Revokes a grant. Once this returns, no byte is written through its keys on any link, and its
 * notifications that have not been taken are gone.
 */
void weftline_grant_free(struct weftline_grant *grant);

/**
 * Waits for the next notification, in any of the endpoint's regions.
 */
weftline_status weftline_wait_notification(struct weftline_endpoint *endpoint,
                                           int timeout_ms,
                                           struct weftline_notification *notification);

/**
 * Waits for one from `source`, which may be `WEFTLINE_ANY_PEER`, and with the value at `data`, unless
 * that is null. Others stay, in their order. It fails once `source` has gone.
 */
weftline_status weftline_wait_notification_from(struct weftline_endpoint *endpoint,
                                                weftline_peer source,
                                                const uint64_t *data,
                                                int timeout_ms,
                                                struct weftline_notification *notification);

/**
 * Writes to a peer's region, and returns once the bytes are visible there. With `WEFTLINE_ASYNC`,
 * and no `WEFTLINE_DELIVERED`, it completes once the buffer is free: see `weftline_flush`.
 */
weftline_status weftline_put(struct weftline_endpoint *endpoint,
                             struct weftline_remote to,
                             const void *buffer,
                             size_t len,
                             const struct weftline_options *options);

/**
 * Fills a buffer from a peer's region.
 */
weftline_status weftline_get(struct weftline_endpoint *endpoint,
                             struct weftline_remote from,
                             void *buffer,
                             size_t len,
                             const struct weftline_options *options);

/**
 * Writes up to 4,194,304 pieces of a buffer as one put, with at most one notification. If any piece
 * is out of bounds, none is written. The list itself need last only for the call.
 */
weftline_status weftline_put_list(struct weftline_endpoint *endpoint,
                                  struct weftline_remote to,
                                  const void *buffer,
                                  size_t len,
                                  const struct weftline_piece *pieces,
                                  size_t count,
                                  const struct weftline_options *options);

/**
 * Fills pieces of a buffer as one get.
 */
weftline_status weftline_get_list(struct weftline_endpoint *endpoint,
                                  struct weftline_remote from,
                                  void *buffer,
                                  size_t len,
                                  const struct weftline_piece *pieces,
                                  size_t count,
                                  const struct weftline_options *options);

/**
 * Completes once every access to a peer that has been started is visible there. It reports a put
 * that failed after its own completion.
 */
weftline_status weftline_flush(struct weftline_endpoint *endpoint,
                               weftline_peer peer,
                               const struct weftline_options *options);

/**
 * Changes `count` elements of a peer's region, each atomically.
 *
 * `operands` has one value for each, and so has `expected` for `WEFTLINE_COMPARE_SWAP`. Both are
 * on the host, and are copied. `old`, which may be null, gets what the elements were.
 */
weftline_status weftline_atomic(struct weftline_endpoint *endpoint,
                                struct weftline_remote at,
                                weftline_atomic_op op,
                                weftline_datatype datatype,
                                size_t count,
                                const void *operands,
                                const void *expected,
                                void *old,
                                const struct weftline_options *options);

/**
 * Starts taking calls at a port. Ports are the endpoint's own, apart from TCP's and from those of streams.
 * Its requests wait for bodies to move for as long as `weftline_set_timeout` now allows.
 */
weftline_status weftline_serve(struct weftline_endpoint *endpoint,
                               uint16_t port,
                               struct weftline_server **server);

/**
 * Waits for the next request. Any number of threads may wait, and each request goes to one.
 */
weftline_status weftline_server_recv(struct weftline_server *server,
                                     int timeout_ms,
                                     struct weftline_request **request);

/**
 * Stops taking calls, while other threads may be using the server: they get `WEFTLINE_CLOSED`. Requests
 * that have been taken can still be answered.
 */
weftline_status weftline_server_stop(struct weftline_server *server);

/**
 * Stops a server and frees it.
 */
void weftline_server_free(struct weftline_server *server);

/**
 * Who called.
 */
weftline_peer weftline_request_peer(const struct weftline_request *request);

/**
 * A request's header, which lasts as long as the request.
 */
struct weftline_bytes weftline_request_header(const struct weftline_request *request);

/**
 * The length of a request's body, in bytes.
 */
size_t weftline_request_body_len(const struct weftline_request *request);

/**
 * Whether the caller wants no reply.
 */
bool weftline_request_is_one_way(const struct weftline_request *request);

/**
 * Whether the caller has given up or gone.
 */
bool weftline_request_is_cancelled(const struct weftline_request *request);

/**
 * The milliseconds until the caller gives up, or -1 if it has no limit of under an hour.
 */
int weftline_request_time_left(const struct weftline_request *request);

/**
 * As `weftline_reply_read`, for a request's body. It fails as `WEFTLINE_CANCELLED` if the caller has
 * given up.
 */
weftline_status weftline_request_read(struct weftline_request *request,
                                      struct weftline_bytes room,
                                      const struct weftline_options *options,
                                      struct weftline_transfer **transfer);

/**
 * Answers a request and frees it, even on failure. The options say only where the body is.
 *
 * A long body is not copied, and is in use until the caller has read or discarded it. With a null
 * `transfer` this waits for that. Otherwise it returns at once, and that transfer ends then.
 */
weftline_status weftline_request_reply(struct weftline_request *request,
                                       struct weftline_bytes header,
                                       struct weftline_bytes body,
                                       const struct weftline_options *options,
                                       struct weftline_transfer **transfer);

/**
 * Fails a call and frees its request. The caller gets `WEFTLINE_CALL_FAILED`, with `reason` in its
 * `weftline_last_error`.
 */
weftline_status weftline_request_fail(struct weftline_request *request, const char *reason);

/**
 * Frees a request that has not been answered. Unless it is one-way, that fails the call.
 */
void weftline_request_free(struct weftline_request *request);

/**
 * A few words for a status. The text is static.
 */
const char *weftline_strerror(weftline_status status);

/**
 * What this thread's latest failure was, in full: which peer, which value, what was tried.
 * The text lasts until the thread's next failure. It is never null.
 */
const char *weftline_last_error(void);

/**
 * The library's version, such as "0.1.0".
 */
const char *weftline_version(void);

/**
 * Listens for streams at a port. Ports are the endpoint's own, apart from TCP's and from those of calls.
 */
weftline_status weftline_stream_listen(struct weftline_endpoint *endpoint,
                                       uint16_t port,
                                       struct weftline_stream_listener **listener);

/**
 * Waits for the next stream.
 */
weftline_status weftline_stream_accept(struct weftline_stream_listener *listener,
                                       int timeout_ms,
                                       struct weftline_stream **stream);

/**
 * Stops listening. Streams that were accepted stay.
 */
void weftline_stream_listener_free(struct weftline_stream_listener *listener);

/**
 * Opens a stream to the listener at a port of a peer. Any number share one channel.
 */
weftline_status weftline_stream_open(struct weftline_endpoint *endpoint,
                                     weftline_peer to,
                                     uint16_t port,
                                     struct weftline_stream **stream);

/**
 * Who is at the other end.
 */
weftline_peer weftline_stream_peer(const struct weftline_stream *stream);

/**
 * Reads from 1 to `len` bytes, and stores how many in `done`. At the stream's end that is 0.
 */
weftline_status weftline_stream_read(struct weftline_stream *stream,
                                     void *buffer,
                                     size_t len,
                                     int timeout_ms,
                                     size_t *done);

/**
 * Writes from 1 to `len` bytes, and stores how many in `done`. It waits while the reader is behind.
 */
weftline_status weftline_stream_write(struct weftline_stream *stream,
                                      const void *buffer,
                                      size_t len,
                                      int timeout_ms,
                                      size_t *done);

/**
 * As `weftline_stream_read`, into GPU memory. It first waits for the work queued on `gpu_stream`, which is
 * null for the default stream. That wait counts against the timeout.
 */
weftline_status weftline_stream_read_gpu(struct weftline_stream *stream,
                                         void *buffer,
                                         size_t len,
                                         void *gpu_stream,
                                         int timeout_ms,
                                         size_t *done);

/**
 * As `weftline_stream_write`, from GPU memory. It waits for `gpu_stream` as `weftline_stream_read_gpu` does.
 */
weftline_status weftline_stream_write_gpu(struct weftline_stream *stream,
                                          const void *buffer,
                                          size_t len,
                                          void *gpu_stream,
                                          int timeout_ms,
                                          size_t *done);

/**
 * Waits until what was written would arrive even if this process called `exit`. It is sent without this.
 */
weftline_status weftline_stream_flush(struct weftline_stream *stream, int timeout_ms);

/**
 * Ends one direction or both, as shutdown() does: `how` is `SHUT_RD`, `SHUT_WR` or `SHUT_RDWR`.
 */
weftline_status weftline_stream_shutdown(struct weftline_stream *stream, int how);

/**
 * Closes a stream. What was written is still delivered.
 */
void weftline_stream_free(struct weftline_stream *stream);

/**
 * Sends `count` tensors as one message, which only a receive of tensors takes. It blocks.
 */
weftline_status weftline_send_tensors(struct weftline_endpoint *endpoint,
                                      weftline_peer to,
                                      uint64_t tag,
                                      const struct weftline_tensor *tensors,
                                      size_t count,
                                      const struct weftline_options *options);

/**
 * Receives just these tensors, in this order. Any others are `WEFTLINE_INVALID`, with an error that says
 * how they differ, and still wait. `envelope` may be null.
 */
weftline_status weftline_recv_tensors_into(struct weftline_endpoint *endpoint,
                                           weftline_peer source,
                                           uint64_t tag,
                                           const struct weftline_tensor *tensors,
                                           size_t count,
                                           const struct weftline_options *options,
                                           struct weftline_envelope *envelope);

/**
 * Receives tensors of up to `max_len` bytes in all, into new memory on the host.
 */
weftline_status weftline_recv_tensors(struct weftline_endpoint *endpoint,
                                      weftline_peer source,
                                      uint64_t tag,
                                      size_t max_len,
                                      const struct weftline_options *options,
                                      struct weftline_envelope *envelope,
                                      struct weftline_tensors **tensors);

/**
 * The tensors, which last until `weftline_tensors_free`. `count` gets how many there are.
 */
const struct weftline_tensor *weftline_tensors_list(const struct weftline_tensors *tensors, size_t *count);

/**
 * Frees tensors and their memory.
 */
void weftline_tensors_free(struct weftline_tensors *tensors);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WEFTLINE_H */
