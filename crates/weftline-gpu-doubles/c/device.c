#include "device.h"

#include <fcntl.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static const size_t ARENA_BYTES = (size_t)16 << 30;
static const uint64_t LATE_NS = 200 * 1000;

typedef struct job {
    struct job *next;
    work work;
    uint64_t due_ns, correlation;
} job;

struct stream {
    uint64_t context_id, number, queued, done;
    int gpu;
    bool joins_default;
    job *first, *last;
};

struct event {
    uint64_t context_id, place;
    stream *stream;
    struct board *board;
    int index;
};

// A process's shared events, as others see them.
enum { SHARED_EVENTS = 2048 };
typedef struct board {
    sem_t asked;
    bool is_pending[SHARED_EVENTS];
} board;

typedef struct { int pid, fd, index; } exported_event;

typedef struct {
    int pid, fd, gpu;
    uint64_t inode, len;
} exported;

pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
static uintptr_t arena;
static block *blocks;
static uint64_t ids;
static board *our_board;
static int board_fd, shared_count;
static event *shared_events[SHARED_EVENTS];

enum { MODE_GLOBAL = 0, MODE_RELAXED = 2 };
static stream *captured;
static bool capture_spoilt;
static __thread int capture_mode = MODE_GLOBAL;

void device_unlock(int *unused) { pthread_mutex_unlock(&device_lock); }

uint64_t newest_id(void) { return ids; }

void device_fault(const char *what, uintptr_t address) {
    fprintf(stderr, "GPU double: %s at %#lx\n", what, address);
    abort();
}

const char *code_name(int code) {
    switch (code) {
    case INVALID_VALUE: return "INVALID_VALUE";
    case OUT_OF_MEMORY: return "OUT_OF_MEMORY";
    case INVALID_CONTEXT: return "INVALID_CONTEXT";
    case INVALID_HANDLE: return "INVALID_HANDLE";
    default: return "ANOTHER_ERROR";
    }
}

uint64_t clock_ns(int clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static uint64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

static void (*observer)(event_seen);
static int observer_clock;
static uint64_t calls, streams;

void observe(void (*tracer)(event_seen), int clock) { observer = tracer, observer_clock = clock; }

static void report(event_seen e) {
    if (observer) e.begin_ns = clock_ns(observer_clock), e.end_ns = e.begin_ns + 1, observer(e);
}

static uint64_t report_call(int what) {
    if (observer) report((event_seen){.what = what, .thread = gettid(), .correlation = ++calls});
    return calls;
}

void context_open(context *c, int gpu) {
    *c = (context){.id = ++ids, .gpu = gpu};
    stream_new(c, &c->default_stream, 0);
}

void context_close(context *c) {
    for (block *b = blocks, *next; b; b = next) {
        next = b->next;
        if (b->context == c && b->kind != MAPPED && b->kind != RESERVED) block_free(b->start, 1u << b->kind);
    }
    c->id = 0;
}

static uintptr_t lowest_free(size_t len, size_t alignment) {
    if (!arena) arena = (uintptr_t)mmap(0, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uintptr_t start = arena + 512; // Off a page's start, as real allocations often are.
    for (bool moved = true; moved;) {
        moved = false;
        start = (start + alignment - 1) / alignment * alignment;
        for (block *b = blocks; b && !moved; b = b->next)
            if ((moved = b->start < start + len && start < b->start + b->len)) start = b->start + b->len;
    }
    return len <= ARENA_BYTES && start + len <= arena + ARENA_BYTES ? start : 0;
}

int memory_new(size_t len) {
    int fd = memfd_create("gpu-double", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, len)) device_fault("no memfd", 0);
    return fd;
}

block *block_new(kind kind, context *c, uintptr_t at, size_t len, size_t alignment, int fd) {
    if (!at && !(at = lowest_free(len, alignment))) return NULL;
    block *b = malloc(sizeof *b);
    *b = (block){blocks, kind, at, len, ++ids, 0, c, c ? c->gpu : 0, fd, 1, false, kind != MAPPED, NULL};
    if (kind != RESERVED) {
        struct stat file;
        if (fd < 0) b->fd = memory_new(len);
        fstat(b->fd, &file);
        b->inode = file.st_ino;
        b->bytes = mmap(0, len, PROT_READ | PROT_WRITE, MAP_SHARED, b->fd, 0);
        if (kind == PINNED || kind == MANAGED) b->start = (uintptr_t)b->bytes;
    }
    return blocks = b;
}

int block_free(uintptr_t start, unsigned kinds) {
    for (block **link = &blocks, *b; (b = *link); link = &b->next) {
        if (b->start != start || !(kinds >> b->kind & 1)) continue;
        *link = b->next;
        if (b->bytes) munmap(b->bytes, b->len), close(b->fd);
        free(b);
        return OK;
    }
    return INVALID_VALUE;
}

static block *find(uintptr_t address, bool reserved) {
    block *b = blocks;
    while (b && !(address - b->start < b->len && (b->kind == RESERVED) == reserved)) b = b->next;
    return b;
}

block *block_at(uintptr_t address) { return find(address, false); }

block *reservation_at(uintptr_t address) { return find(address, true); }

int allocate(kind kind, context *c, uintptr_t *address, size_t len) {
    if (!len) return INVALID_VALUE;
    if (capture_check()) return CAPTURE_UNSUPPORTED;
    block *b = block_new(kind, c, 0, len, 512, -1);
    if (!b) return OUT_OF_MEMORY;
    if (len <= 1 << 20) memset(b->bytes, 0xdb, len); // New memory is not zero.
    *address = b->start;
    return OK;
}

int ipc_export(ipc_handle *handle, uintptr_t address) {
    block *b = block_at(address);
    if (!b || b->kind != PLAIN || b->start != address) return INVALID_VALUE;
    memcpy(handle, &(exported){getpid(), b->fd, b->gpu, b->inode, b->len}, sizeof(exported));
    return OK;
}

int ipc_open(context *c, uintptr_t *address, ipc_handle handle, unsigned flags) {
    exported theirs;
    memcpy(&theirs, &handle, sizeof theirs);
    if (flags != 1) return INVALID_VALUE;
    if (theirs.pid == getpid()) return INVALID_CONTEXT;
    for (block *b = blocks; b; b = b->next)
        if (b->kind == IMPORTED && b->inode == theirs.inode && b->context == c) return b->opens++, *address = b->start, OK;
    char path[64];
    struct stat file;
    sprintf(path, "/proc/%d/fd/%d", theirs.pid, theirs.fd);
    if (stat(path, &file) || file.st_ino != theirs.inode) return INVALID_HANDLE;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return INVALID_HANDLE;
    block *b = block_new(IMPORTED, c, 0, theirs.len, 512, fd);
    return b ? (*address = b->start, OK) : OUT_OF_MEMORY;
}

int ipc_close(context *c, uintptr_t address) {
    block *b = block_at(address);
    if (!b || b->kind != IMPORTED || b->context != c) device_fault("closing what this context did not open", address);
    return --b->opens ? OK : block_free(address, 1u << IMPORTED);
}

// The host's view of a range, or NULL if a copy may not use it. Only a kernel needs pinned memory.
static char *reach(uintptr_t address, size_t len, bool by_kernel) {
    block *b = block_at(address);
    if (b) return b->accessible && len <= b->start + b->len - address ? b->bytes + (address - b->start) : NULL;
    return by_kernel || address - arena < ARENA_BYTES ? NULL : (char *)address;
}

static char *must_reach(uintptr_t address, size_t len, bool by_kernel) {
    char *bytes = reach(address, len, by_kernel);
    if (!bytes) device_fault("queued work used freed, unmapped or pageable memory", address);
    return bytes;
}

static bool perform(work w) {
    switch (w.what) {
    case COPY: memmove(must_reach(w.to, w.len, false), must_reach(w.from, w.len, false), w.len); break;
    case FILL: memset(must_reach(w.to, w.len, true), (int)w.from, w.len); break;
    case WAIT_FOR_VALUE: return __atomic_load_n((uint32_t *)must_reach(w.to, 4, true), __ATOMIC_ACQUIRE) >= w.from;
    case LIST:
        // Blocks of threads run in no particular order.
        for (size_t n = w.len; n--;) {
            uint64_t *entry = (uint64_t *)must_reach(w.from + 32 * n, 32, true);
            memmove(must_reach(entry[0], entry[2], true), must_reach(entry[1], entry[2], true), entry[2]);
        }
    }
    return true;
}

static int run_until(stream *s, uint64_t place, bool wait) {
    while (s->done < place) {
        job *j = s->first;
        if ((wait || now_ns() >= j->due_ns) && perform(j->work)) {
            work w = j->work;
            bool to_gpu = w.to - arena < ARENA_BYTES, from_gpu = w.from - arena < ARENA_BYTES;
            if (w.what != WAIT_FOR_VALUE) report((event_seen){w.what, 0, s->gpu, to_gpu, from_gpu, j->correlation, s->number, .len = w.len});
            s->first = j->next, s->done++;
            free(j);
        } else if (wait) {
            pthread_mutex_unlock(&device_lock), usleep(100), pthread_mutex_lock(&device_lock);
        } else {
            return NOT_READY;
        }
    }
    return OK;
}

static stream *in_context(context *c, stream *s) { return !s ? c->default_stream : s->context_id == c->id ? s : NULL; }

int capture_begin(context *c, stream *s) {
    if (!s || captured || !in_context(c, s)) return CAPTURE_UNSUPPORTED;
    captured = s, capture_spoilt = false;
    return OK;
}

int capture_end(void) {
    captured = NULL;
    return capture_spoilt ? CAPTURE_INVALIDATED : OK;
}

int capture_status(context *c, stream *s, int *status) {
    if (!(s = in_context(c, s))) return INVALID_HANDLE;
    if (s == c->default_stream && captured && captured->joins_default) return CAPTURE_IMPLICIT;
    *status = s == captured;
    return OK;
}

int capture_exchange_mode(int *mode) {
    int before = capture_mode;
    if ((unsigned)*mode > MODE_RELAXED) return INVALID_VALUE;
    capture_mode = *mode, *mode = before;
    return OK;
}

static int spoil_capture(void) {
    capture_spoilt = true;
    return CAPTURE_UNSUPPORTED;
}

int capture_check(void) { return captured && capture_mode != MODE_RELAXED ? spoil_capture() : OK; }

int stream_new(context *c, stream **made, unsigned flags) {
    *(*made = malloc(sizeof **made)) = (stream){c->id, ++streams, .gpu = c->gpu, .joins_default = !flags};
    return OK;
}

int stream_queue(context *c, stream *s, work w) {
    if (!(s = in_context(c, s))) return INVALID_HANDLE;
    if (w.what == COPY && !(reach(w.to, w.len, false) && reach(w.from, w.len, false))) return INVALID_VALUE;
    job *j = malloc(sizeof *j);
    *j = (job){NULL, w, now_ns() + LATE_NS, report_call(w.what)};
    *(s->first ? &s->last->next : &s->first) = j;
    s->last = j, s->queued++;
    return OK;
}

int stream_ask(context *c, stream *s, bool wait) {
    int is_captured = 0, status = capture_status(c, s, &is_captured);
    if (status == CAPTURE_IMPLICIT || is_captured) return spoil_capture();
    if (status) return status;
    s = in_context(c, s);
    return capture_check() ?: run_until(s, s->queued, wait);
}

int event_new(context *c, event **made) {
    (*made = calloc(1, sizeof **made))->context_id = c->id;
    return OK;
}

int event_record(context *c, event *e, stream *s) {
    if (e->context_id != c->id || !(s = in_context(c, s))) return INVALID_HANDLE;
    e->stream = s, e->place = s->queued;
    if (e->board) __atomic_store_n(&e->board->is_pending[e->index], true, __ATOMIC_RELEASE);
    return OK;
}

int event_ask(context *c, event *e, bool wait) {
    if (e->context_id != c->id) return INVALID_HANDLE;
    if (capture_check()) return CAPTURE_UNSUPPORTED;
    if (!wait) report_call(QUESTION);
    while (e->board && e->board != our_board && __atomic_load_n(&e->board->is_pending[e->index], __ATOMIC_ACQUIRE)) {
        sem_post(&e->board->asked);
        if (!wait) return NOT_READY;
        usleep(100);
    }
    return e->stream ? run_until(e->stream, e->place, wait) : OK;
}

static void *answer_others(void *unused) {
    for (;;) {
        if (sem_wait(&our_board->asked)) continue;
        LOCKED;
        for (int n = 0; n < shared_count; n++) {
            event *e = shared_events[n];
            if (our_board->is_pending[n] && run_until(e->stream, e->place, false) == OK)
                __atomic_store_n(&our_board->is_pending[n], false, __ATOMIC_RELEASE);
        }
    }
    return unused;
}

static board *map_board(int fd) { return mmap(0, sizeof(board), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0); }

int event_share(event *e) {
    pthread_t thread;
    if (shared_count == SHARED_EVENTS) return OUT_OF_MEMORY;
    if (!our_board) {
        our_board = map_board(board_fd = memory_new(sizeof(board)));
        sem_init(&our_board->asked, 1, 0);
        pthread_create(&thread, NULL, answer_others, NULL);
    }
    e->board = our_board, e->index = shared_count;
    shared_events[shared_count++] = e;
    return OK;
}

int event_export(context *c, event *e, ipc_handle *handle) {
    if (e->context_id != c->id || !e->board || e->board != our_board) return INVALID_HANDLE;
    memcpy(handle, &(exported_event){getpid(), board_fd, e->index}, sizeof(exported_event));
    return OK;
}

int event_open(context *c, event **opened, ipc_handle handle) {
    exported_event theirs;
    char path[64];
    memcpy(&theirs, &handle, sizeof theirs);
    if (theirs.pid == getpid()) return INVALID_CONTEXT;
    sprintf(path, "/proc/%d/fd/%d", theirs.pid, theirs.fd);
    int fd = (unsigned)theirs.index < SHARED_EVENTS ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0) return INVALID_HANDLE;
    event_new(c, opened);
    (*opened)->board = map_board(fd), (*opened)->index = theirs.index;
    return close(fd), OK;
}

int event_close(context *c, event *e) {
    if (e->context_id != c->id) return INVALID_HANDLE;
    if (e->board && e->board == our_board) device_fault("destroying an event that others may have open", 0);
    if (e->board) munmap(e->board, sizeof(board));
    return free(e), OK;
}
