// A double of libcuda.so.1: each thread has a stack of contexts, and work needs the right one on top.
#include "device.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const size_t GRANULE = 2 << 20;
static const unsigned CONTEXT_SYNC_MEMOPS = 0x80;

typedef struct { int type, handle_types, location_type, gpu; } properties;
typedef struct { int location_type, gpu, flags; } access_description;
typedef struct { int source_order, location_hints[4]; unsigned flags; } copy_attributes;
typedef struct { int fd, gpu; bool shareable; } physical;

static bool started;
static context primaries[GPUS], created[8];
static __thread context *stack[8];
static __thread int depth;

#define STARTED LOCKED; if (!started) return NOT_INITIALIZED
#define CURRENT STARTED; context *c = depth ? stack[depth - 1] : NULL; if (!c || !c->id) return INVALID_CONTEXT

static void inject(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *tool = path ? dlopen(path, RTLD_NOW) : NULL;
    if (tool) ((int (*)(void))dlsym(tool, "InitializeInjection"))();
}

int cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, inject);
    LOCKED;
    return flags ? INVALID_VALUE : (started = true, OK);
}

int cuGetErrorName(int code, const char **name) { return *name = code_name(code), OK; }
int cuDriverGetVersion(int *version) { return *version = atoi(getenv("CUDA_DOUBLE_VERSION") ?: "13010"), OK; }
int cuDeviceGetCount(int *count) { STARTED; return *count = GPUS, OK; }
int cuDeviceGetName(char *name, int len, int gpu) { STARTED; return snprintf(name, len, "Test double"), OK; }
int cuDeviceGetPCIBusId(char *id, int len, int gpu) { STARTED; return snprintf(id, len, "0000:F%d:00.0", gpu), OK; }

int cuDevicePrimaryCtxRetain(context **c, int gpu) {
    STARTED;
    if ((unsigned)gpu >= GPUS) return INVALID_DEVICE;
    if (!(*c = &primaries[gpu])->id) context_open(*c, gpu);
    return OK;
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) {
    STARTED;
    return *flags = 0, *active = primaries[gpu].id != 0, OK;
}

// A new context takes the handle of a destroyed one.
int cuCtxCreate_v2(context **made, unsigned flags, int gpu) {
    STARTED;
    for (*made = created; (*made)->id;) ++*made;
    return context_open(stack[depth++] = *made, gpu), OK;
}

int cuCtxDestroy_v2(context *c) {
    STARTED;
    depth -= depth && stack[depth - 1] == c;
    return context_close(c), OK;
}

int cuCtxPushCurrent_v2(context *c) {
    STARTED;
    if (!c->id) device_fault("a destroyed context was used", (uintptr_t)c);
    return stack[depth++] = c, OK;
}

int cuCtxPopCurrent_v2(context **popped) { CURRENT; return *popped = c, depth--, OK; }
int cuCtxGetCurrent(context **c) { STARTED; return *c = depth ? stack[depth - 1] : NULL, OK; }
int cuCtxGetDevice(int *gpu) { CURRENT; return *gpu = c->gpu, OK; }
int cuCtxGetFlags(unsigned *flags) { CURRENT; return *flags = c->flags, OK; }
int cuCtxSetFlags(unsigned flags) { CURRENT; return c->flags = flags, OK; }
int cuCtxGetId(context *c, uint64_t *id) { STARTED; return (*id = c->id) ? OK : INVALID_CONTEXT; }

int cuMemAlloc_v2(uintptr_t *address, size_t len) { CURRENT; return allocate(PLAIN, c, address, len); }
int cuMemAllocManaged(uintptr_t *address, size_t len, unsigned flags) { CURRENT; return allocate(MANAGED, c, address, len); }
int cuMemAllocAsync(uintptr_t *address, size_t len, stream *s) { CURRENT; return allocate(POOLED, c, address, len); }
int cuMemHostAlloc(uintptr_t *address, size_t len, unsigned flags) { CURRENT; return allocate(PINNED, c, address, len); }
int cuMemFree_v2(uintptr_t address) { CURRENT; return capture_check() ?: block_free(address, 1u << PLAIN | 1u << MANAGED | 1u << POOLED); }
int cuMemFreeHost(uintptr_t address) { CURRENT; return capture_check() ?: block_free(address, 1u << PINNED); }

int cuPointerGetAttributes(unsigned count, int *which, void **values, uintptr_t address) {
    STARTED;
    block none = {0}, *found = block_at(address), *b = found ? found : &none;
    block *range = b->kind == MAPPED ? reservation_at(address) : b;
    for (unsigned n = 0; n < count; n++) {
        unsigned *narrow = values[n];
        uint64_t *wide = values[n];
        switch (which[n]) {
        case 1: *wide = b->kind == MAPPED || b->kind == POOLED ? 0 : (uintptr_t)b->context; break;
        case 2: *narrow = !found ? 0 : b->kind == PINNED ? 1 : 2; break;
        case 7: *wide = b->id; break;
        case 8: *narrow = b->kind == MANAGED; break;
        case 9: *narrow = found ? b->gpu : -2; break;
        case 10: *narrow = found && b->kind == PLAIN; break;
        case 11: *wide = range->start; break;
        case 12: *wide = range->len; break;
        case 14: *wide = b->shareable; break;
        case 17: *wide = b->kind == POOLED; break;
        case 18: *wide = b->len; break;
        case 19: *wide = b->start; break;
        case 20: *wide = b->inode; break;
        default: return INVALID_VALUE;
        }
    }
    return OK;
}

int cuPointerSetAttribute(const unsigned *value, int which, uintptr_t address) {
    STARTED;
    block *b = block_at(address);
    if (!b || which != 6) return INVALID_VALUE;
    if (b->kind == MAPPED) return NOT_SUPPORTED;
    b->synchronous = *value;
    return OK;
}

int cuStreamCreateWithPriority(stream **made, unsigned flags, int priority) { CURRENT; return stream_new(c, made, flags); }
int cuStreamQuery(stream *s) { CURRENT; return stream_ask(c, s, false); }
int cuStreamSynchronize(stream *s) { CURRENT; return stream_ask(c, s, true); }
int cuStreamBeginCapture_v2(stream *s, int mode) { CURRENT; return capture_begin(c, s); }
int cuStreamEndCapture(stream *s, void **graph) { CURRENT; return capture_end(); }
int cuStreamIsCapturing(stream *s, int *status) { CURRENT; return capture_status(c, s, status); }
int cuThreadExchangeStreamCaptureMode(int *mode) { STARTED; return capture_exchange_mode(mode); }
int cuEventCreate(event **made, unsigned flags) {
    enum { DISABLE_TIMING = 2, INTERPROCESS = 4 };
    CURRENT;
    if (!(flags & INTERPROCESS)) return event_new(c, made);
    return flags & DISABLE_TIMING ? event_new(c, made) ?: event_share(*made) : INVALID_VALUE;
}

int cuIpcGetEventHandle(ipc_handle *handle, event *e) { CURRENT; return event_export(c, e, handle); }
int cuIpcOpenEventHandle(event **opened, ipc_handle handle) { CURRENT; return event_open(c, opened, handle); }
int cuEventDestroy_v2(event *e) { CURRENT; return event_close(c, e); }
int cuEventRecord(event *e, stream *s) { CURRENT; return event_record(c, e, s); }
int cuEventQuery(event *e) { CURRENT; return event_ask(c, e, false); }
int cuEventSynchronize(event *e) { CURRENT; return event_ask(c, e, true); }

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t len, stream *s) {
    CURRENT;
    return stream_queue(c, s, (work){COPY, to, from, len});
}

static uint64_t engine_bytes;

// Not the driver's: how much has been copied with the flag that picks a copy engine.
int cuDoubleEngineBytes(uint64_t *bytes) { LOCKED; return *bytes = engine_bytes, OK; }

int cuMemcpyBatchAsync_v2(const uintptr_t *to, const uintptr_t *from, const size_t *len, size_t count,
                          const copy_attributes *attributes, const size_t *first_copies, size_t attribute_count, stream *s) {
    CURRENT;
    if (!s || !count || attribute_count != 1 || first_copies[0]) return INVALID_VALUE;
    if (attributes->source_order != 1 || attributes->flags > 1) return INVALID_VALUE;
    for (size_t n = 0; n < count; n++) {
        int status = len[n] ? stream_queue(c, s, (work){COPY, to[n], from[n], len[n]}) : INVALID_VALUE;
        if (status) return status;
        engine_bytes += attributes->flags ? len[n] : 0;
    }
    return OK;
}

// Despite its name, it returns early unless the memory or the context says otherwise.
int cuMemcpyDtoD_v2(uintptr_t to, uintptr_t from, size_t len) {
    CURRENT;
    int status = stream_queue(c, NULL, (work){COPY, to, from, len});
    if (status) return status;
    return block_at(to)->synchronous || c->flags & CONTEXT_SYNC_MEMOPS ? stream_ask(c, NULL, true) : OK;
}

int cuMemsetD8Async(uintptr_t to, unsigned char value, size_t len, stream *s) {
    CURRENT;
    return stream_queue(c, s, (work){FILL, to, value, len});
}

int cuStreamWaitValue32_v2(stream *s, uintptr_t address, uint32_t value, unsigned flags) {
    CURRENT;
    return stream_queue(c, s, (work){WAIT_FOR_VALUE, address, value, 4});
}

// The only kernel is `copy_list`. A module, and its function, is the id of its context.
int cuModuleLoadData(uint64_t *module, const char *image) {
    CURRENT;
    return strstr(image, ".entry copy_list") ? (*module = c->id, OK) : INVALID_VALUE;
}

int cuModuleGetFunction(uint64_t *function, uint64_t module, const char *name) {
    return strcmp(name, "copy_list") ? NOT_FOUND : (*function = module, OK);
}

int cuLaunchKernel(uint64_t function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, stream *s, uintptr_t **parameters, void **extra) {
    CURRENT;
    if (function != c->id) return INVALID_HANDLE;
    if (!blocks || threads < 4 || threads > 1024) return INVALID_VALUE;
    return stream_queue(c, s, (work){LIST, 0, *parameters[0], blocks});
}

int cuIpcGetMemHandle(ipc_handle *handle, uintptr_t address) { CURRENT; return ipc_export(handle, address); }
int cuIpcOpenMemHandle_v2(uintptr_t *address, ipc_handle handle, unsigned flags) { CURRENT; return ipc_open(c, address, handle, flags); }
int cuIpcCloseMemHandle(uintptr_t address) { CURRENT; return ipc_close(c, address); }

static int duplicate(int fd) { return fcntl(fd, F_DUPFD_CLOEXEC, 0); }

static int physical_new(physical **made, int fd, int gpu, bool shareable) {
    *(*made = malloc(sizeof **made)) = (physical){fd, gpu, shareable};
    return OK;
}

int cuMemCreate(physical **made, size_t len, const properties *wanted, uint64_t flags) {
    STARTED;
    return len % GRANULE ? INVALID_VALUE : physical_new(made, memory_new(len), wanted->gpu, wanted->handle_types & 1);
}

int cuMemRetainAllocationHandle(physical **made, uintptr_t address) {
    STARTED;
    block *b = block_at(address);
    return b && b->kind == MAPPED ? physical_new(made, duplicate(b->fd), b->gpu, b->shareable) : INVALID_VALUE;
}

int cuMemRelease(physical *memory) { return close(memory->fd), free(memory), OK; }

int cuMemExportToShareableHandle(int *fd, physical *memory, int type, uint64_t flags) {
    return type == 1 && memory->shareable && !flags ? (*fd = duplicate(memory->fd), OK) : INVALID_VALUE;
}

int cuMemImportFromShareableHandle(physical **made, intptr_t fd, int type) {
    STARTED;
    return type == 1 && fcntl(fd, F_GET_SEALS) >= 0 ? physical_new(made, duplicate(fd), 0, false) : INVALID_VALUE;
}

int cuMemAddressReserve(uintptr_t *address, size_t len, size_t alignment, uintptr_t hint, uint64_t flags) {
    STARTED;
    block *b = len && len % GRANULE == 0 ? block_new(RESERVED, NULL, 0, len, GRANULE, -1) : NULL;
    return b ? (*address = b->start, OK) : INVALID_VALUE;
}

int cuMemAddressFree(uintptr_t address, size_t len) { STARTED; return block_at(address) ? INVALID_VALUE : block_free(address, 1u << RESERVED); }
int cuMemUnmap(uintptr_t address, size_t len) { STARTED; return block_free(address, 1u << MAPPED); }

int cuMemMap(uintptr_t address, size_t len, size_t offset, physical *memory, uint64_t flags) {
    STARTED;
    struct stat file;
    fstat(memory->fd, &file);
    block *range = reservation_at(address);
    if (!range || range != reservation_at(address + len - 1) || block_at(address)) return INVALID_VALUE;
    if (address % GRANULE || offset || len != (size_t)file.st_size) return INVALID_VALUE;
    block *b = block_new(MAPPED, NULL, address, len, 0, duplicate(memory->fd));
    return b->gpu = memory->gpu, b->shareable = memory->shareable, OK;
}

int cuMemSetAccess(uintptr_t address, size_t len, const access_description *access, size_t count) {
    STARTED;
    block *b = block_at(address);
    if (!b || b->start != address || b->len != len || access->location_type != 1) return INVALID_VALUE;
    return b->accessible = access->flags != 0, OK;
}

int cuMemGetHandleForAddressRange(int *fd, uintptr_t address, size_t len, int type, uint64_t flags) {
    CURRENT;
    block *b = block_at(address + len / 2);
    if (type != 1 || (address | len) % getpagesize() || !b) return INVALID_VALUE;
    return b->kind == PLAIN || b->kind == MAPPED ? (*fd = duplicate(b->fd), OK) : NOT_SUPPORTED;
}
