// A pretend machine with two GPUs, under both the CUDA and the HIP double.
//
// Device addresses lie in a range that the host cannot touch; the bytes live in memfds, mapped
// elsewhere. Queued work runs only once it is overdue *and* someone asks, so whoever does not ask
// sees old bytes. Calls return the real drivers' codes; a fault on the device ends the process.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { GPUS = 2 };
enum {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, CAPTURE_IMPLICIT = 906,
};

typedef struct stream stream;
typedef struct event event;

typedef struct {
    uint64_t id; // 0 once destroyed
    int gpu;
    unsigned flags;
    stream *default_stream;
} context;

typedef enum { PLAIN, IMPORTED, POOLED, MANAGED, PINNED, RESERVED, MAPPED } kind;

typedef struct block {
    struct block *next;
    kind kind;
    uintptr_t start;
    size_t len;
    uint64_t id, inode;
    context *context;
    int gpu, fd, opens;
    bool shareable, accessible;
    char *bytes;
    bool synchronous;
} block;

typedef struct { char bytes[64]; } ipc_handle;

typedef struct {
    enum { COPY, FILL, LIST, WAIT_FOR_VALUE, QUESTION } what;
    uintptr_t to, from;
    size_t len;
} work;

// What a tracer is told, under the lock: a call if it has a thread, and else the work that one caused.
typedef struct {
    int what, thread, gpu;
    bool to_gpu, from_gpu;
    uint64_t correlation, stream, begin_ns, end_ns, len;
} event_seen;

void observe(void (*tracer)(event_seen), int clock);
uint64_t clock_ns(int clock);

extern pthread_mutex_t device_lock;
void device_unlock(int *unused);
// Holds the lock until the end of the scope.
#define LOCKED __attribute__((cleanup(device_unlock))) int held_ = pthread_mutex_lock(&device_lock)

_Noreturn void device_fault(const char *what, uintptr_t address);
const char *code_name(int code);
uint64_t newest_id(void);

void context_open(context *c, int gpu);
void context_close(context *c);

// With `at` 0, takes the lowest free address, so that freed ones are reused. With `fd` -1, makes memory.
block *block_new(kind kind, context *c, uintptr_t at, size_t len, size_t alignment, int fd);
int block_free(uintptr_t start, unsigned kinds);
block *block_at(uintptr_t address);
block *reservation_at(uintptr_t address);
int allocate(kind kind, context *c, uintptr_t *address, size_t len);
int memory_new(size_t len);

int ipc_export(ipc_handle *handle, uintptr_t address);
int ipc_open(context *c, uintptr_t *address, ipc_handle handle, unsigned flags);
int ipc_close(context *c, uintptr_t address);

// Each of these refuses a stream or an event of a context other than `c`.
int stream_new(context *c, stream **made, unsigned flags);
int stream_queue(context *c, stream *s, work work);
int stream_ask(context *c, stream *s, bool wait);
int event_new(context *c, event **made);
int event_record(context *c, event *e, stream *s);
int event_ask(context *c, event *e, bool wait);

// Events between processes. A thread of the owner's asks on behalf of whoever has opened one.
int event_share(event *e);
int event_export(context *c, event *e, ipc_handle *handle);
int event_open(context *c, event **opened, ipc_handle handle);
int event_close(context *c, event *e);

// One graph at a time may be captured, in the global mode. Until it ends, a thread that has not relaxed
// its own mode spoils it by allocating, freeing, or asking about any stream or event.
int capture_begin(context *c, stream *s);
int capture_end(void);
int capture_status(context *c, stream *s, int *status);
int capture_exchange_mode(int *mode);
int capture_check(void);
