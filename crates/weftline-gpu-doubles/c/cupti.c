// A double of libcupti.so.13, which watches the CUDA double. Records are held until a flush, are as
// long as CUDA 13's, and are timed by CLOCK_REALTIME.
#include "device.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MEMCPY = 1, MEMSET = 2, DRIVER = 4, KERNEL = 10, NO_MORE = 12, NOT_STARTED = 15, MOST = 1 << 16 };

typedef void request(uint8_t **buffer, size_t *size, size_t *most_records);
typedef void complete(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled);

static request *lend;
static complete *take;
static uint64_t enabled;
static bool system_threads;
static event_seen held[MOST];
static size_t count, dropped;

static const char *const CALLS[] = {"cuMemcpyAsync", "cuMemsetD8Async", "cuLaunchKernel", "cuStreamWaitValue32_v2", "cuEventQuery"};

static uint32_t kind_of(event_seen e) { return e.thread ? DRIVER : e.what == COPY ? MEMCPY : e.what == FILL ? MEMSET : KERNEL; }
static size_t size_of(uint32_t kind) { return kind == DRIVER ? 40 : kind == KERNEL ? 216 : 88; }

static void hold(event_seen e) {
    if (!(enabled >> kind_of(e) & 1)) return;
    if (count < MOST) held[count++] = e;
    else dropped++;
}

int cuptiGetTimestamp(uint64_t *now) { return *now = clock_ns(CLOCK_REALTIME), OK; }
int cuptiSetThreadIdType(int type) { return system_threads = type == 1, OK; }
int cuptiActivityRegisterCallbacks(request *r, complete *c) { return lend = r, take = c, observe(hold, CLOCK_REALTIME), OK; }
int cuptiActivityEnable(unsigned kind) { return lend ? (enabled |= 1ull << kind, OK) : NOT_STARTED; }
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *n) { LOCKED; return *n = dropped, dropped = 0, OK; }

int cuptiGetCallbackName(unsigned domain, unsigned call, const char **name) {
    return domain == 1 && call <= QUESTION ? (*name = CALLS[call], OK) : INVALID_VALUE;
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t filled, uint8_t **record) {
    *record = *record ? *record + size_of(*(uint32_t *)*record) : buffer;
    return *record < buffer + filled ? OK : NO_MORE;
}

#define PUT(type, offset, value) (*(type *)(record + offset) = (value))

static size_t write_record(uint8_t *record, event_seen e) {
    uint32_t kind = kind_of(e);
    memset(record, 0xee, size_of(kind));
    PUT(uint32_t, 0, kind);
    if (kind == DRIVER) {
        PUT(uint32_t, 4, e.what), PUT(uint64_t, 8, e.begin_ns), PUT(uint64_t, 16, e.end_ns);
        PUT(uint32_t, 28, system_threads ? e.thread : 0xbad), PUT(uint32_t, 32, e.correlation);
    } else if (kind == KERNEL) {
        PUT(uint64_t, 16, e.begin_ns), PUT(uint64_t, 24, e.end_ns), PUT(uint32_t, 40, e.gpu), PUT(uint32_t, 48, e.stream);
        PUT(uint32_t, 92, e.correlation), PUT(const char *, 104, "_Z9copy_listPv");
    } else {
        PUT(uint8_t, 4, e.to_gpu ? e.from_gpu ? 8 : 1 : 2), PUT(uint64_t, 8, e.len);
        PUT(uint64_t, 16, e.begin_ns), PUT(uint64_t, 24, e.end_ns);
        PUT(uint32_t, 32, e.gpu), PUT(uint32_t, 40, e.stream), PUT(uint32_t, 44, e.correlation);
    }
    return size_of(kind);
}

int cuptiActivityFlushAll(unsigned flags) {
    if (!lend) return NOT_STARTED;
    size_t n;
    event_seen *events;
    {
        LOCKED;
        n = count, count = 0;
        events = memcpy(malloc(n * sizeof *held + 1), held, n * sizeof *held);
    }
    for (size_t next = 0; next < n;) {
        uint8_t *buffer;
        size_t size, most, filled = 0;
        lend(&buffer, &size, &most);
        if ((uintptr_t)buffer % 8) device_fault("an activity buffer is not aligned", (uintptr_t)buffer);
        while (next < n && filled + size_of(KERNEL) <= size) filled += write_record(buffer + filled, events[next++]);
        take(NULL, 0, buffer, size, filled);
    }
    return free(events), OK;
}
