/* A NetworkDirect provider in software, written from the specification of version 2, for tests.
 *
 * It has two adapters, at 127.0.0.1 and 127.0.0.2, whose limits differ. Connections are TCP sockets, so they can join
 * two processes. Where the specification leaves a choice, it takes the one that is hardest on a client, and it ends the
 * process at the first rule that a client breaks. Objects are never freed, so that a late use is seen.
 */
#include <winsock2.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define ND_SUCCESS 0
#define ND_PENDING 0x103
#define ND_BUFFER_OVERFLOW ((HRESULT)0x80000005)
#define ND_ACCESS_VIOLATION ((HRESULT)0xc0000005)
#define ND_INVALID_PARAMETER ((HRESULT)0xc000000d)
#define ND_IO_TIMEOUT ((HRESULT)0xc00000b5)
#define ND_CANCELED ((HRESULT)0xc0000120)
#define ND_REMOTE_ERROR ((HRESULT)0xc000013d)
#define ND_INVALID_ADDRESS ((HRESULT)0xc0000141)
#define ND_CONNECTION_REFUSED ((HRESULT)0xc0000236)
#define ND_CONNECTION_ABORTED ((HRESULT)0xc0000241)
#define ND_DEVICE_REMOVED ((HRESULT)0xc00002b6)

enum { LOCAL_WRITE = 1, REMOTE_READ = 2, REMOTE_WRITE = 5, READ_SINK = 8 };
#define DO_NOT_SECURE 0x80000000u
enum { SILENT = 1, READ_FENCE = 2, SOLICIT = 4, INLINE = 0x20 };
enum { TYPE_RECEIVE, TYPE_SEND, TYPE_READ = 4, TYPE_WRITE };

typedef struct {
    ULONG version;
    UINT16 vendor, device;
    UINT64 id;
    SIZE_T registration_bytes, window_bytes;
    ULONG initiator_parts, receive_parts, read_parts, transfer_bytes, inline_bytes, inbound_reads, outbound_reads;
    ULONG receive_depth, initiator_depth, shared_depth, completion_depth, inline_threshold, large_threshold;
    ULONG caller_bytes, callee_bytes, flags;
} Limits;

typedef struct {
    char *start;
    ULONG len;
    UINT32 token;
} Part;

typedef struct {
    HRESULT status;
    ULONG len;
    void *pair_context, *context;
    int type;
} Result;

/* An adapter itself, which may be opened many times. */
typedef struct {
    Limits limits;
    bool is_removed, is_silent;
    /* What was opened before a removal stays removed. */
    int removals;
} Card;

typedef enum { PROVIDER, ADAPTER, REGION, COMPLETIONS, SHARED_QUEUE, PAIR, CONNECTOR, LISTENER, ANY } Kind;

typedef struct Object Object;
struct Object {
    void *const *table;
    Kind kind;
    int references;
    /* The adapter that it was made from, which is itself for an adapter. */
    Object *adapter;
    Card *card;
    int removals;
    HANDLE file;
    void (*destroy)(void *);
};

/* An overlapped request, until its result has been asked for. */
typedef struct Pending Pending;
struct Pending {
    Pending *next;
    OVERLAPPED *overlapped;
    Object *on;
    HRESULT status;
    /* Runs as a success is collected. */
    void (*finish)(void *object);
    /* Where it is remembered while it is pending. */
    Pending **slot;
};

/* A send, receive, read or write, and then its completion. */
typedef struct Work Work;
typedef struct Pair Pair;
struct Work {
    Work *next;
    Pair *pair;
    Result result;
    Part part;
    UINT64 address;
    UINT32 token;
    ULONG flags;
    bool is_sent, is_done;
    /* The count of its queue's entries, which falls by `entries` as the completion is taken. */
    ULONG *used, entries;
    char copy[];
};

typedef struct {
    Work *first, *last;
    ULONG depth, used;
} Queue;

typedef struct {
    Object object;
    Queue queue;
    Pending *notify;
    bool has_news;
} Completions;

typedef struct {
    Object object;
    Queue queue;
} SharedQueue;

typedef struct Wire Wire;
struct Pair {
    Object object;
    void *context;
    Completions *received, *initiated;
    SharedQueue *shared;
    Queue receives, requests;
    ULONG inline_bytes, silent_entries, reads, read_limit, served_limit;
    enum { FRESH, CONNECTING, CONNECTED, FAILED } state;
    /* The side that accepted may send only once it has received. */
    bool must_listen;
    Wire *wire;
};

enum { CALL, ACCEPTED, REJECTED, READY, SEND, WRITE, READ, READ_DATA, REFUSED };

typedef struct Message Message;
struct Message {
    Message *next;
    struct {
        UINT32 kind, len;
        /* With `CALL` and `ACCEPTED`, the sender's inbound and outbound read limits. */
        UINT32 token, wanted;
        UINT64 address;
    } head;
    char bytes[];
};

/* One end of a connection. */
struct Wire {
    Wire *next, *next_caller;
    SOCKET socket;
    Card *card;
    Message *first, *last, *call;
    CONDITION_VARIABLE changed;
    bool is_closing, has_ended;
    int threads;
    struct Connector *connector;
    struct Listener *listener;
    Pair *pair;
};

/* objects.c */
extern CRITICAL_SECTION lock;
extern long long live_objects, direct_bytes;
_Noreturn void broken(const char *rule);
#define REQUIRE(condition, rule) ((condition) ? (void)0 : broken(rule))
int enter(void *object, Kind kind);
void leave(int *);
/* Holds the lock to the end of the function. */
#define ENTER(object, kind) __attribute__((cleanup(leave))) int entered = enter(object, kind)
/* The same, for a call that fails once the adapter has been removed. */
#define ENTER_PRESENT(object, kind) \
    ENTER(object, kind); \
    if (is_removed(object)) return ND_DEVICE_REMOVED
void *checked(void *object, Kind kind);
bool is_removed(void *object);
void *create(size_t size, Kind kind, void *const *table, Object *adapter, void (*destroy)(void *));
void check_creation(Object *adapter, const GUID *id, unsigned long first_digits, const HANDLE *file);
void *hold(void *object);
void unhold(void *object);
HRESULT begin(void *object, OVERLAPPED *, Pending **slot);
void end(Pending *, HRESULT);
HRESULT succeed(void *object, OVERLAPPED *, void (*finish)(void *));
void end_all_on(Card *, HRESULT);
void unused_method(void);
ULONG add_reference(Object *), release(Object *);
HRESULT cancel_requests(Object *), request_result(Object *, OVERLAPPED *, BOOL);
#define UNKNOWN_METHODS unused_method, add_reference, release
#define OVERLAPPED_METHODS UNKNOWN_METHODS, cancel_requests, request_result

/* adapters.c */
char *reach(Object *adapter, UINT32 token, bool is_remote, UINT64 address, ULONG len, ULONG rights);
Card *card_at(const struct sockaddr *, ULONG len);

/* queues.c */
HRESULT create_completions(Object *, const GUID *, HANDLE, ULONG, USHORT, KAFFINITY, void **);
HRESULT create_shared_queue(Object *, const GUID *, HANDLE, ULONG, ULONG, ULONG, USHORT, KAFFINITY, void **);
HRESULT create_pair(Object *, const GUID *, void *, void *, void *, ULONG, ULONG, ULONG, ULONG, ULONG, void **);
HRESULT create_pair_on_shared(Object *, const GUID *, void *, void *, void *, void *, ULONG, ULONG, ULONG, void **);
void fail_pair(Pair *, HRESULT);
Message *next_request(Pair *);
void take_traffic(Pair *, Message *);

/* connections.c */
HRESULT create_connector(Object *, const GUID *, HANDLE, void **);
HRESULT create_listener(Object *, const GUID *, HANDLE, void **);
/* Without a message, the peer has gone. */
void take_news(Wire *, Message *);

/* wires.c */
extern Wire *wires;
Wire *open_wire(SOCKET, Card *);
Message *new_message(UINT32 kind, const void *bytes, ULONG len);
Message *put_on(Wire *, Message *);
void close_wire(Wire *);
void start_thread(LPTHREAD_START_ROUTINE, void *);
