/* GPU memory, on the CUDA double, or on the real driver in the GPU kit. */
#include <pthread.h>

#include "check.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuMemHostAlloc(void **, size_t, unsigned);
int cuMemcpyAsync(void *, const void *, size_t, void *), cuStreamSynchronize(void *);
int cuStreamCreateWithPriority(void **, unsigned, int), cuStreamWaitValue32_v2(void *, void *, unsigned, unsigned);

static const size_t LEN = 300001;

static void *upload(unsigned seed) {
    void *device, *host = pattern(LEN, seed);
    REQUIRE(!cuMemAlloc_v2(&device, LEN) && !cuMemcpyAsync(device, host, LEN, NULL) && !cuStreamSynchronize(NULL));
    free(host);
    return device;
}

static bool holds(void *device, unsigned seed) {
    unsigned char *expected = pattern(LEN, seed), *found = malloc(LEN);
    REQUIRE(!cuMemcpyAsync(found, device, LEN, NULL) && !cuStreamSynchronize(NULL));
    bool same = !memcmp(expected, found, LEN);
    free(expected);
    free(found);
    return same;
}

/* A stream that is held up until `**gate` is 1. */
static void *gated_stream(unsigned **gate) {
    void *stream, *flag;
    REQUIRE(!cuMemHostAlloc(&flag, 4, 3) && !cuStreamCreateWithPriority(&stream, 1, 0));
    __atomic_store_n(*gate = flag, 0, __ATOMIC_RELEASE);
    REQUIRE(!cuStreamWaitValue32_v2(stream, flag, 1, 0));
    return stream;
}

static void send_waits_for_the_producing_stream(pair *p) {
    unsigned *gate;
    void *from = upload(1), *to = upload(2), *product = upload(3), *stream = gated_stream(&gate);
    weftline_completion done;
    REQUIRE(!cuMemcpyAsync(from, product, LEN, stream));
    OK(weftline_send(p->a, p->to_b, 1, from, LEN,
                     OPTIONS(.flags = WEFTLINE_ASYNC | WEFTLINE_GPU_MEMORY | WEFTLINE_AFTER_STREAM,
                             .gpu_stream = stream)));
    OK(weftline_recv(p->b, p->to_a, 1, to, LEN, OPTIONS(.flags = WEFTLINE_ASYNC | WEFTLINE_ANY_MEMORY), NULL));
    REQUIRE(weftline_wait(p->b, 100, &done) == WEFTLINE_TIMED_OUT);
    __atomic_store_n(gate, 1, __ATOMIC_RELEASE);
    REQUIRE(completed(p->b).status == WEFTLINE_OK && completed(p->a).status == WEFTLINE_OK && holds(to, 3));
}

static void regions_puts_and_gets_take_gpu_memory(pair *p) {
    void *memory = upload(1), *from = upload(2), *back = upload(3);
    const weftline_options *on_gpu = OPTIONS(.flags = WEFTLINE_GPU_MEMORY);
    weftline_region *region;
    OK(weftline_register(p->b, memory, LEN, WEFTLINE_READ | WEFTLINE_WRITE, on_gpu, &region));
    weftline_remote remote = {p->to_b, weftline_region_key(region), 0};
    OK(weftline_put(p->a, remote, from, LEN, on_gpu));
    OK(weftline_get_list(p->a, remote, back, LEN, (weftline_piece[]){{9, 9, LEN - 9}, {0, 0, 9}}, 2, on_gpu));
    REQUIRE(holds(memory, 2) && holds(back, 2));
    weftline_region_free(region);
}

static void bodies_of_calls_take_gpu_memory(pair *p) {
    weftline_bytes from = {upload(1), LEN}, served = {upload(2), LEN}, back = {upload(3), LEN}, none = {NULL, 0};
    const weftline_options *on_gpu = OPTIONS(.flags = WEFTLINE_GPU_MEMORY), *any = OPTIONS(.flags = WEFTLINE_ANY_MEMORY);
    weftline_server *server;
    weftline_pending_call *call;
    weftline_request *request;
    weftline_reply *reply;
    weftline_transfer *sending;
    OK(weftline_serve(p->b, 1, &server));
    OK(weftline_call_start(p->a, (weftline_callee){p->to_b, 1, PATIENCE_MS}, none, from, on_gpu, &call));
    OK(weftline_server_recv(server, PATIENCE_MS, &request));
    OK(weftline_request_read(request, served, any, NULL));
    OK(weftline_request_reply(request, none, served, on_gpu, &sending));
    OK(weftline_call_wait(call, PATIENCE_MS, &reply));
    OK(weftline_reply_read(reply, back, any, NULL));
    OK(weftline_transfer_wait(sending, PATIENCE_MS));
    REQUIRE(holds(served.start, 1) && holds(back.start, 1));
    weftline_transfer_free(sending);
    weftline_reply_free(reply);
    weftline_call_free(call);
    weftline_server_free(server);
}

static void byte_stream_takes_gpu_memory(pair *p) {
    char *from = upload(1), *to = upload(2);
    unsigned *gate;
    weftline_stream_listener *listener;
    weftline_stream *near, *far;
    size_t done;
    OK(weftline_stream_listen(p->b, 80, &listener));
    OK(weftline_stream_open(p->a, p->to_b, 80, &near));
    OK(weftline_stream_accept(listener, PATIENCE_MS, &far));
    void *busy = gated_stream(&gate);
    REQUIRE(weftline_stream_write_gpu(near, from, LEN, busy, 0, &done) == WEFTLINE_TIMED_OUT && done == 0);
    REQUIRE(weftline_stream_read_gpu(far, to, LEN, busy, 5, &done) == WEFTLINE_TIMED_OUT && done == 0);
    __atomic_store_n(gate, 1, __ATOMIC_RELEASE);
    for (size_t at = 0; at < LEN; at += done) OK(weftline_stream_write_gpu(near, from + at, LEN - at, busy, PATIENCE_MS, &done));
    for (size_t at = 0; at < LEN; at += done) OK(weftline_stream_read_gpu(far, to + at, LEN - at, NULL, PATIENCE_MS, &done));
    REQUIRE(holds(to, 1));
    weftline_stream_free(near);
    weftline_stream_free(far);
    weftline_stream_listener_free(listener);
}

static void host_memory_is_detected_or_refused(pair *p) {
    char got[5];
    REQUIRE(weftline_send(p->a, p->to_b, 1, "host", 5, OPTIONS(.flags = WEFTLINE_GPU_MEMORY)) == WEFTLINE_DEVICE);
    OK(weftline_send(p->a, p->to_b, 1, "host", 5, OPTIONS(.flags = WEFTLINE_ANY_MEMORY)));
    OK(weftline_recv(p->b, p->to_a, 1, got, 5, OPTIONS(.flags = WEFTLINE_ANY_MEMORY), NULL));
    REQUIRE(!strcmp(got, "host"));
}

typedef struct {
    weftline_endpoint *endpoint;
    weftline_meeting *meeting;
    weftline_group *group;
} joiner;

static void *join(void *argument) {
    joiner *rank = argument;
    OK(weftline_meeting_join(rank->meeting, rank->endpoint, &rank->group));
    return NULL;
}

/* One thread drives both ranks. The second has its input on the host. */
static void collectives_take_gpu_memory(pair *p) {
    char folder[] = "/tmp/weftline-test-XXXXXX";
    joiner ranks[2] = {{.endpoint = p->a}, {.endpoint = p->b}};
    weftline_handle *handles[2];
    pthread_t thread;
    REQUIRE(mkdtemp(folder));
    for (size_t rank = 0; rank < 2; rank++) {
        weftline_meeting_options options = {sizeof options, rank, 2, folder, .key = "key", .key_len = 3};
        OK(weftline_meeting_new(&options, &ranks[rank].meeting));
    }
    REQUIRE(!pthread_create(&thread, NULL, join, &ranks[1]) && !join(&ranks[0]) && !pthread_join(thread, NULL));
    void *zeros = calloc(LEN, 1), *inputs[2] = {NULL, zeros}, *outputs[2] = {upload(1), upload(2)};
    for (size_t rank = 0; rank < 2; rank++) {
        weftline_collective sum = {sizeof sum, WEFTLINE_ALL_REDUCE, .input = inputs[rank], .input_count = rank * LEN,
                                   .output = outputs[rank], .output_count = LEN};
        OK(weftline_group_start(ranks[rank].group, &sum, OPTIONS(.flags = WEFTLINE_ANY_MEMORY), &handles[rank]));
    }
    for (size_t rank = 0; rank < 2; rank++) {
        OK(weftline_handle_wait(handles[rank], PATIENCE_MS));
        REQUIRE(holds(outputs[rank], 1));
        weftline_group_free(ranks[rank].group);
        weftline_meeting_free(ranks[rank].meeting);
    }
    free(zeros);
    REQUIRE(!remove(folder));
}

int main(void) {
    void *context;
    REQUIRE(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent_v2(context));
    RUN(send_waits_for_the_producing_stream);
    RUN(regions_puts_and_gets_take_gpu_memory);
    RUN(bodies_of_calls_take_gpu_memory);
    RUN(byte_stream_takes_gpu_memory);
    RUN(collectives_take_gpu_memory);
    RUN(host_memory_is_detected_or_refused);
}
