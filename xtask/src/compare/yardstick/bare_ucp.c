// A floor for programs on UCX's interface: the least that moves their bytes between up to four processes on one host.
//
// It has one worker for messages and one thread, checks nothing, cannot sleep or fail, and lets unmatched messages take any amount
// of memory. It has only what Open MPI's messages and puts, and the short tests of ucx_perftest, call. With YIELDS, an
// idle progress gives up its core.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { PEERS = 4, CELLS = 256, INLINE = 32, CHUNK = 32 << 10, LAP = 256 << 10, MOST_SPARES = 64, HANDLERS = 256 };

typedef struct {
    _Alignas(64) _Atomic uint32_t number;
    uint32_t len, offset, is_active;
    uint64_t tag, total;
    char bytes[INLINE];
} Cell;

typedef struct {
    Cell cells[CELLS];
    _Alignas(128) _Atomic uint64_t bytes_read;
    _Atomic uint32_t cells_read;
    _Alignas(4096) char area[LAP];
} Ring;

typedef struct {
    _Atomic int senders;
    Ring rings[PEERS];
} Inbox;

// Memory as its owner names it, for a worker's address or a key. The caller's own has no file.
typedef struct {
    int process, file;
    size_t len;
    char *start;
} Segment;

typedef struct {
    ucp_generic_dt_ops_t ops;
    void *context;
} Generic;

// An operation, or a message that waits for its receive.
typedef struct Request {
    struct Request *next;
    char *bytes;
    size_t len, done;
    uint64_t tag, mask;
    const Generic *generic;
    void *state, *callback, *user_data;
    int status, sender;
    bool is_freed, is_receive, is_active;
} Request;

typedef struct {
    Request *first, **last;
} Queue;

struct ucp_ep {
    Ring *ring;
    uint32_t cells, cells_read;
    uint64_t bytes, bytes_read;
    size_t offset;
    Queue sends;
};

static struct {
    uint32_t cells, cells_given;
    uint64_t bytes, bytes_given;
    Request *filling;
} readers[PEERS];

// Puts need no worker and no endpoint, so a second worker is only a name.
#define FOR_WINDOWS ((void *)&handlers)

static ucp_params_t context;
static Segment address;
static Inbox *inbox;
static struct ucp_ep endpoints[2 * PEERS];
static int endpoint_count, backlog, spare_count;
static Queue posted = {NULL, &posted.first}, waiting = {NULL, &waiting.first};
static Request *free_requests;
static ucp_dt_iov_t spares[MOST_SPARES];
static ucp_am_handler_param_t handlers[HANDLERS];
static struct { bool is_on; uint64_t tag, mask; } probe;

static Segment create_segment(size_t len) {
    Segment made = {getpid(), memfd_create("bare-ucp", 0), len, NULL};
    if (ftruncate(made.file, len)) abort();
    made.start = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, made.file, 0);
    return made;
}

static char *open_segment(const Segment *segment) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", segment->process, segment->file);
    return mmap(NULL, segment->len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, open(path, O_RDWR), 0);
}

static void push(Queue *queue, Request *request) {
    request->next = NULL, *queue->last = request, queue->last = &request->next;
}

static Request *take(Queue *queue, Request **place) {
    Request *request = *place;
    if (!(*place = request->next)) queue->last = place;
    return request;
}

static Request *new_request(const ucp_request_param_t *param) {
    uint32_t fields = param ? param->op_attr_mask : 0;
    Request *request = free_requests;
    if (fields & UCP_OP_ATTR_FIELD_REQUEST) {
        request = (Request *)param->request - 1;
    } else if (request) {
        free_requests = request->next;
    } else {
        request = malloc(sizeof *request + context.request_size);
        if (context.request_init) context.request_init(request + 1);
    }
    request->status = UCS_INPROGRESS, request->is_freed = false, request->done = 0, request->generic = NULL;
    request->callback = fields & UCP_OP_ATTR_FIELD_CALLBACK ? param->cb.send : NULL;
    request->user_data = fields & UCP_OP_ATTR_FIELD_USER_DATA ? param->user_data : NULL;
    return request;
}

static void recycle(Request *request) { request->next = free_requests, free_requests = request; }

static void finish(Request *request) {
    bool was_freed = request->is_freed;
    ucp_tag_recv_info_t info = {request->tag, request->len};
    if (request->generic) request->generic->ops.finish(request->state);
    request->status = UCS_OK;
    if (request->callback && request->is_receive)
        ((ucp_tag_recv_nbx_callback_t)request->callback)(request + 1, UCS_OK, &info, request->user_data);
    else if (request->callback) ((ucp_send_nbx_callback_t)request->callback)(request + 1, UCS_OK, request->user_data);
    if (was_freed) recycle(request);
}

// Makes a count of contiguous elements one of bytes.
static inline const Generic *generic_of(const ucp_request_param_t *param, size_t *count) {
    if (!(param->op_attr_mask & UCP_OP_ATTR_FIELD_DATATYPE)) return NULL;
    if ((param->datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC) return (void *)(param->datatype - UCP_DATATYPE_GENERIC);
    *count *= param->datatype >> UCP_DATATYPE_SHIFT;
    return NULL;
}

// Writes as much of a message as fits. Returns whether that was all.
static inline bool write_cells(ucp_ep_h to, Request *send) {
    do {
        size_t len = send->len - send->done < CHUNK ? send->len - send->done : CHUNK, lines = (len + 63) & ~63;
        if (to->cells - to->cells_read == CELLS && to->cells - (to->cells_read = to->ring->cells_read) == CELLS) return false;
        Cell *cell = &to->ring->cells[to->cells % CELLS];
        char *room = cell->bytes;
        if (len > INLINE) {
            uint64_t end = to->bytes + lines;
            if (end - to->bytes_read > LAP - CHUNK && end - (to->bytes_read = to->ring->bytes_read) > LAP - CHUNK) return false;
            if (to->offset + lines > LAP) to->offset = 0;
            room = to->ring->area + to->offset, to->offset += lines, to->bytes = end;
        }
        if (send->generic) send->generic->ops.pack(send->state, send->done, room, len);
        else memcpy(room, send->bytes + send->done, len);
        cell->len = len, cell->offset = room - to->ring->area, cell->is_active = send->is_active;
        cell->tag = send->tag, cell->total = send->len;
        atomic_store_explicit(&cell->number, ++to->cells, memory_order_release);
        send->done += len;
    } while (send->done < send->len);
    return true;
}

static inline ucs_status_ptr_t send_message(ucp_ep_h to, Request send, const ucp_request_param_t *param) {
    if ((send.generic = generic_of(param, &send.len))) {
        send.state = send.generic->ops.start_pack(send.generic->context, send.bytes, send.len);
        send.len = send.generic->ops.packed_size(send.state);
    }
    if (!to->sends.first && write_cells(to, &send)) {
        if (send.generic) send.generic->ops.finish(send.state);
        return NULL;
    }
    Request *kept = new_request(param);
    send.callback = kept->callback, send.user_data = kept->user_data, send.status = UCS_INPROGRESS;
    *kept = send, backlog++;
    push(&to->sends, kept);
    return kept + 1;
}

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h to, const void *bytes, size_t count, ucp_tag_t tag, const ucp_request_param_t *param) {
    return send_message(to, (Request){.bytes = (char *)bytes, .len = count, .tag = tag}, param);
}

ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h to, unsigned id, const void *header, size_t header_len, const void *bytes, size_t count, const ucp_request_param_t *param) {
    return send_message(to, (Request){.bytes = (char *)bytes, .len = count, .tag = id, .is_active = true}, param);
}

static inline void store(Request *into, const char *bytes, size_t len) {
    if (into->generic) into->generic->ops.unpack(into->state, into->done, bytes, len);
    else memcpy(into->bytes + into->done, bytes, len);
    into->done += len;
}

// The C library would give a long buffer back to the system each time.
static char *buffer_of(size_t len) {
    for (int i = 0; i < spare_count; i++) {
        char *spare = spares[i].buffer;
        if (spares[i].length == len) return spares[i] = spares[--spare_count], spare;
    }
    return malloc(len);
}

static inline Cell *next_cell(int sender) {
    Cell *cell = &inbox->rings[sender].cells[readers[sender].cells % CELLS];
    return atomic_load_explicit(&cell->number, memory_order_acquire) == readers[sender].cells + 1 ? cell : NULL;
}

static inline void pass_cell(int sender, const Cell *cell) {
    typeof(*readers) *reader = &readers[sender];
    if (cell->len > INLINE) reader->bytes += (cell->len + 63) & ~63;
    if (++reader->cells - reader->cells_given < CELLS / 4 && reader->bytes - reader->bytes_given < CHUNK / 2) return;
    atomic_store_explicit(&inbox->rings[sender].bytes_read, reader->bytes_given = reader->bytes, memory_order_release);
    atomic_store_explicit(&inbox->rings[sender].cells_read, reader->cells_given = reader->cells, memory_order_release);
}

// A message with no receive stays in the ring, unless it `may_wait` outside.
static inline bool read_cell(int sender, Cell *cell, bool may_wait) {
    char *bytes = cell->len > INLINE ? inbox->rings[sender].area + cell->offset : cell->bytes;
    Request *into = readers[sender].filling;
    if (cell->is_active) {
        handlers[cell->tag].cb(handlers[cell->tag].arg, NULL, 0, bytes, cell->len, &(ucp_am_recv_param_t){0});
        return pass_cell(sender, cell), true;
    }
    if (!into) {
        Request **place = &posted.first;
        while (*place && ((*place)->tag ^ cell->tag) & (*place)->mask) place = &(*place)->next;
        if (*place) into = take(&posted, place);
        else if (!may_wait) return false;
        else into = new_request(NULL), into->is_receive = false, into->bytes = buffer_of(cell->total), push(&waiting, into);
        into->tag = cell->tag, into->len = cell->total, into->sender = sender;
    }
    store(into, bytes, cell->len);
    pass_cell(sender, cell);
    readers[sender].filling = into->done < into->len ? into : NULL;
    if (into->done == into->len && into->is_receive) finish(into);
    return true;
}

static inline unsigned read_cells(unsigned moved) {
    for (int sender = 0, senders = atomic_load_explicit(&inbox->senders, memory_order_relaxed); sender < senders; sender++) {
        for (Cell *cell; (cell = next_cell(sender)); moved++) {
            if (probe.is_on && !((cell->tag ^ probe.tag) & probe.mask)) return 1;
            if (!read_cell(sender, cell, !moved && (posted.first || backlog || probe.is_on))) break;
        }
    }
    return moved;
}

unsigned ucp_worker_progress(ucp_worker_h worker) {
    unsigned moved = 0;
    if (worker == FOR_WINDOWS) return 0;
    for (ucp_ep_h to = endpoints; backlog && to < endpoints + endpoint_count; to++) {
        while (to->sends.first) {
            size_t before = to->sends.first->done;
            bool is_whole = write_cells(to, to->sends.first);
            moved += is_whole || to->sends.first->done != before;
            if (!is_whole) break;
            backlog--, finish(take(&to->sends, &to->sends.first));
        }
    }
    moved = read_cells(moved);
    return YIELDS && !moved ? (sched_yield(), read_cells(0)) : moved;
}

ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *room, size_t count, ucp_tag_t tag, ucp_tag_t mask, const ucp_request_param_t *param) {
    Request *receive = new_request(param), **place = &waiting.first;
    receive->bytes = room, receive->tag = tag, receive->mask = mask, receive->is_receive = true;
    if ((receive->generic = generic_of(param, &count)))
        receive->state = receive->generic->ops.start_unpack(receive->generic->context, room, count);
    while (*place && ((*place)->tag ^ tag) & mask) place = &(*place)->next;
    if (!*place) return push(&posted, receive), receive + 1;
    Request *message = take(&waiting, place);
    receive->tag = message->tag, receive->len = message->len;
    store(receive, message->bytes, message->done);
    if (spare_count < MOST_SPARES) spares[spare_count++] = (ucp_dt_iov_t){message->bytes, message->len};
    else free(message->bytes);
    if (receive->done < receive->len) readers[message->sender].filling = receive;
    else finish(receive);
    return recycle(message), receive + 1;
}

ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t mask, int removes, ucp_tag_recv_info_t *info) {
    probe.is_on = false;
    for (Request *message = waiting.first; message; message = message->next)
        if (!((message->tag ^ tag) & mask)) return *info = (ucp_tag_recv_info_t){message->tag, message->len}, (void *)message;
    for (int sender = 0; sender < inbox->senders; sender++) {
        Cell *cell = readers[sender].filling ? NULL : next_cell(sender);
        if (cell && !((cell->tag ^ tag) & mask)) return *info = (ucp_tag_recv_info_t){cell->tag, cell->total}, (void *)cell;
    }
    probe.is_on = true, probe.tag = tag, probe.mask = mask;
    return NULL;
}

ucs_status_t ucp_request_check_status(void *handle) { return ((Request *)handle - 1)->status; }

ucs_status_t ucp_request_test(void *handle, ucp_tag_recv_info_t *info) {
    Request *request = (Request *)handle - 1;
    if (request->status == UCS_OK && info) *info = (ucp_tag_recv_info_t){request->tag, request->len};
    return request->status;
}

void ucp_request_free(void *handle) {
    Request *request = (Request *)handle - 1;
    if (request->status == UCS_INPROGRESS) request->is_freed = true;
    else recycle(request);
}

void ucp_request_release(void *handle) { ucp_request_free(handle); }

struct ucp_rkey {
    // From the owner's mapping to ours, or else whose memory the kernel is to write.
    ptrdiff_t distance;
    int process;
};

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h to, const void *bytes, size_t len, uint64_t at, ucp_rkey_h key, const ucp_request_param_t *param) {
    if (!key->process) memcpy((char *)at + key->distance, bytes, len);
    else if (process_vm_writev(key->process, &(struct iovec){(void *)bytes, len}, 1, &(struct iovec){(void *)at, len}, 1, 0) != len) abort();
    return NULL;
}

ucs_status_t ucp_put_nbi(ucp_ep_h to, const void *bytes, size_t len, uint64_t at, ucp_rkey_h key) {
    return ucp_put_nbx(to, bytes, len, at, key, NULL), UCS_OK;
}

ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h to, const void *packed, ucp_rkey_h *key) {
    const Segment *segment = packed;
    *key = calloc(1, sizeof **key);
    if (segment->file < 0) (*key)->process = segment->process;
    else (*key)->distance = open_segment(segment) - segment->start;
    return UCS_OK;
}

ucs_status_t ucp_mem_map(ucp_context_h handle, const ucp_mem_map_params_t *params, ucp_mem_h *memory) {
    Segment *segment = malloc(sizeof *segment);
    bool allocates = params->field_mask & UCP_MEM_MAP_PARAM_FIELD_FLAGS && params->flags & UCP_MEM_MAP_ALLOCATE;
    *segment = allocates ? create_segment(params->length) : (Segment){getpid(), -1, params->length, params->address};
    return *memory = (void *)segment, UCS_OK;
}

ucs_status_t ucp_mem_query(const ucp_mem_h memory, ucp_mem_attr_t *attributes) {
    return attributes->address = ((Segment *)memory)->start, attributes->length = ((Segment *)memory)->len, UCS_OK;
}

ucs_status_t ucp_rkey_pack(ucp_context_h handle, ucp_mem_h memory, void **packed, size_t *len) {
    return *packed = memory, *len = sizeof(Segment), UCS_OK;
}

ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *handle) {
    *handle = (void *)&context;
    if (inbox) return UCS_OK;
    if (params->field_mask & UCP_PARAM_FIELD_REQUEST_SIZE) context.request_size = params->request_size;
    if (params->field_mask & UCP_PARAM_FIELD_REQUEST_INIT) context.request_init = params->request_init;
    return UCS_OK;
}

ucs_status_t ucp_context_query(ucp_context_h handle, ucp_context_attr_t *attributes) {
    return attributes->request_size = sizeof(Request), attributes->memory_types = 1 << UCS_MEMORY_TYPE_HOST, UCS_OK;
}

ucs_status_t ucp_worker_create(ucp_context_h handle, const ucp_worker_params_t *params, ucp_worker_h *worker) {
    if (inbox) return *worker = FOR_WINDOWS, UCS_OK;
    address = create_segment(sizeof(Inbox)), inbox = (Inbox *)address.start;
    return *worker = (void *)inbox, UCS_OK;
}

ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **own, size_t *len) {
    return *own = (void *)&address, *len = sizeof address, UCS_OK;
}

ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attributes) {
    attributes->thread_mode = UCS_THREAD_MODE_SINGLE;
    if (attributes->field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER) attributes->max_am_header = 0;
    return ucp_worker_get_address(worker, &attributes->address, &attributes->address_length);
}

ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *handler) {
    return handlers[handler->id % HANDLERS] = *handler, UCS_OK;
}

ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *made) {
    const Segment *peer = (const Segment *)params->address;
    if (worker == FOR_WINDOWS) return *made = FOR_WINDOWS, UCS_OK;
    ucp_ep_h to = *made = &endpoints[endpoint_count++];
    to->sends.last = &to->sends.first;
    // None of these programs sends to itself.
    if (peer->process == address.process) return UCS_OK;
    Inbox *theirs = (Inbox *)open_segment(peer);
    return to->ring = &theirs->rings[theirs->senders++], UCS_OK;
}

ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *own, ucp_datatype_t *datatype) {
    Generic *generic = malloc(sizeof *generic);
    return *generic = (Generic){*ops, own}, *datatype = (uintptr_t)generic + UCP_DATATYPE_GENERIC, UCS_OK;
}

// These have nothing to do, and must not reach the real UCX. Zero is both UCS_OK and "no request".
static long nothing(void) { return 0; }
#define NOTHING(name) long nothing_##name(void) __asm__(#name) __attribute__((alias("nothing")));
NOTHING(ucp_cleanup) NOTHING(ucp_worker_destroy) NOTHING(ucp_worker_release_address) NOTHING(ucp_dt_destroy)
NOTHING(ucp_disconnect_nb) NOTHING(ucp_ep_destroy) NOTHING(ucp_ep_close_nbx) NOTHING(ucp_ep_flush_nb) NOTHING(ucp_ep_flush_nbx)
NOTHING(ucp_worker_fence) NOTHING(ucp_worker_flush) NOTHING(ucp_worker_flush_nb) NOTHING(ucp_worker_flush_nbx)
NOTHING(ucp_mem_unmap) NOTHING(ucp_rkey_buffer_release) NOTHING(ucp_rkey_destroy)
