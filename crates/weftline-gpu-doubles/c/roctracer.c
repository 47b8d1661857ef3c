// A double of libroctracer64.so.4, which watches the HIP double. Records are held until a flush, and are
// timed by CLOCK_BOOTTIME. As in ROCm, HIP rests on HSA: a copy is also an HSA call and an HSA copy.
#include "device.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { HSA_API, HSA_OPS, HIP_OPS, HIP_API };
enum { DISPATCH, TRANSFER, FAILED = -1, MOST = 1 << 16 };

typedef struct {
    uint32_t domain, kind, op;
    uint64_t correlation, begin_ns, end_ns;
    uint32_t process_or_device, thread;
    uint64_t queue, bytes_or_name;
} record;

typedef struct {
    uint32_t mode;
    size_t buffer_size;
    void *allocate, *allocate_argument;
    void (*take)(const record *begin, const record *end, void *argument);
    void *argument;
} properties;

static properties pool;
static bool loaded;
static unsigned enabled;
static record held[MOST];
static size_t count;

static const char *const CALLS[] = {"hipMemcpyAsync", "hipMemsetD8Async", "hipLaunchKernel", "hipStreamWaitValue32", "hipEventQuery"};

static void keep(record r) {
    if (enabled >> r.domain & 1 && count < MOST) held[count++] = r;
}

static void hold(event_seen e) {
    record r = {HIP_API, 0, e.what, e.correlation, e.begin_ns, e.end_ns, getpid(), e.thread};
    if (!e.thread) {
        r.domain = HIP_OPS, r.process_or_device = e.gpu, r.queue = e.stream;
        r.op = e.what == COPY ? TRANSFER : DISPATCH;
        r.bytes_or_name = e.what == COPY ? e.len : (uintptr_t) "_Z4fillPhm";
    }
    keep(r);
    if (e.what == COPY) r.domain = e.thread ? HSA_API : HSA_OPS, r.bytes_or_name = 0, keep(r);
}

bool OnLoad(void) { return loaded = true; }

int roctracer_open_pool_expl(const properties *wanted, void **made) {
    if (!loaded) device_fault("the tracer was used before HSA had loaded it", 0);
    return pool = *wanted, *made = &pool, observe(hold, CLOCK_BOOTTIME), OK;
}

int roctracer_enable_domain_activity_expl(unsigned domain, void *p) { return p == &pool ? (enabled |= 1u << domain, OK) : FAILED; }
int roctracer_next_record(const record *r, const record **next) { return *next = r + 1, OK; }

const char *roctracer_op_string(uint32_t domain, uint32_t op, uint32_t kind) {
    return domain == HIP_API ? CALLS[op] : domain == HSA_API ? "hsa_amd_memory_async_copy" : "Copy";
}

int roctracer_flush_activity_expl(void *p) {
    size_t n;
    record *records;
    {
        LOCKED;
        n = count, count = 0;
        records = memcpy(malloc(n * sizeof *held + 1), held, n * sizeof *held);
    }
    if (n) pool.take(records, records + n, pool.argument);
    return free(records), OK;
}
