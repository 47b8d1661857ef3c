// The parts of UCP that no MPI calls, between two workers of one process. `cargo xtask mpi --only ucp` runs it.
// Its argument is the `weftline` command.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(x) ((x) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #x), exit(1)))
#define OK(x) CHECK((x) == UCS_OK)
#define UNTIL(x) while (!(x)) ucp_worker_progress(left), ucp_worker_progress(right)

enum { BIG = 1 << 20 };
static ucp_context_h context;
static ucp_worker_h left, right;
static ucp_ep_h to_right, to_left;
static char sent[BIG], got[BIG];
static const ucp_request_param_t plain;

static ucs_status_t await(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

static void expect_bytes(size_t len) {
    CHECK(memcmp(sent, got, len) == 0);
    memset(got, 0, BIG);
}

static void note_error(void *seen, ucp_ep_h ep, ucs_status_t status) { *(ucs_status_t *)seen = status; }

static ucs_status_t left_error, right_error;

static ucp_ep_h open_ep(ucp_worker_h worker, ucp_ep_params_t params) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){note_error, worker == left ? &left_error : &right_error};
    ucp_ep_h ep;
    OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void note_caller(ucp_conn_request_h request, void *caller) { *(ucp_conn_request_h *)caller = request; }

static ucp_ep_h call(struct sockaddr_in *address) {
    return open_ep(left, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                           .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                           .sockaddr = {(struct sockaddr *)address, sizeof *address}});
}

static void a_listener_rejects_and_accepts(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_conn_request_h caller = NULL;
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler = {note_caller, &caller}};
    ucp_listener_h listener;
    OK(ucp_listener_create(right, &params, &listener));
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &attr));
    address.sin_port = ((struct sockaddr_in *)&attr.sockaddr)->sin_port;

    ucp_ep_h unwanted = call(&address);
    UNTIL(caller);
    OK(ucp_listener_reject(listener, caller));
    UNTIL(left_error);
    CHECK(left_error == UCS_ERR_REJECTED);
    await(ucp_ep_close_nb(unwanted, UCP_EP_CLOSE_MODE_FORCE));

    caller = NULL, left_error = UCS_OK;
    to_right = call(&address);
    UNTIL(caller);
    to_left = open_ep(right, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = caller});
    ucp_listener_destroy(listener);
}

static void a_stream_is_read_in_other_pieces_than_it_was_sent(void) {
    void *first = ucp_stream_send_nbx(to_right, sent, 10, &plain);
    void *rest = ucp_stream_send_nbx(to_right, sent + 10, BIG - 10, &plain);
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t len;
    OK(await(ucp_stream_recv_nbx(to_left, got, 3, &len, &all)));
    OK(await(ucp_stream_recv_nbx(to_left, got + 3, BIG - 3, &len, &all)));
    OK(await(first));
    OK(await(rest));
    expect_bytes(BIG);
}

static struct held {
    void *data;
    size_t len;
    uint64_t attributes;
} held;

static ucs_status_t hold(void *arg, const void *header, size_t header_len, void *data, size_t len,
                         const ucp_am_recv_param_t *param) {
    CHECK(header_len == 5 && memcmp(header, "head", 5) == 0 && param->reply_ep == to_left);
    held = (struct held){data, len, param->recv_attr};
    return UCS_INPROGRESS;
}

static void *send_active(size_t len) {
    ucp_request_param_t reply = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_REPLY};
    held.data = NULL;
    void *sending = ucp_am_send_nbx(to_right, 7, "head", 5, sent, len, &reply);
    UNTIL(held.data);
    CHECK(held.len == len);
    return sending;
}

static void active_messages_are_held_fetched_or_dropped(void) {
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                      .id = 7, .cb = hold, .flags = UCP_AM_FLAG_PERSISTENT_DATA};
    OK(ucp_worker_set_am_recv_handler(right, &handler));
    OK(await(send_active(100)));
    CHECK(held.attributes & UCP_AM_RECV_ATTR_FLAG_DATA && memcmp(held.data, sent, 100) == 0);
    ucp_am_data_release(right, held.data);

    void *sending = send_active(BIG);
    CHECK(held.attributes & UCP_AM_RECV_ATTR_FLAG_RNDV);
    OK(await(ucp_am_recv_data_nbx(right, held.data, got, BIG, &plain)));
    OK(await(sending));
    expect_bytes(BIG);

    sending = send_active(BIG);
    ucp_am_data_release(right, held.data);
    OK(await(sending));
}

enum { FLOOD = 600, NOTE_BYTES = 4000 };
static size_t handled;

static size_t length_of(size_t note) { return note % 3 ? NOTE_BYTES : note % 300; }

// One handler stays away for longer than the progress thread does, which then reads on.
static ucs_status_t linger(void *arg, const void *header, size_t header_len, void *data, size_t len,
                           const ucp_am_recv_param_t *param) {
    if (handled == 31) {
        for (size_t note = 32; note < FLOOD; note++) {
            void *sending = ucp_am_send_nbx(to_right, 8, NULL, 0, sent + note, length_of(note), &plain);
            if (UCS_PTR_IS_PTR(sending)) ucp_request_free(sending);
        }
        usleep(100000);
    }
    CHECK(len == length_of(handled) && memcmp(data, sent + handled, len) == 0);
    handled++;
    return UCS_OK;
}

static void a_handlers_data_stays_while_more_comes(void) {
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = 8, .cb = linger};
    OK(ucp_worker_set_am_recv_handler(right, &handler));
    for (size_t note = 0; note < 32; note++) {
        OK(await(ucp_am_send_nbx(to_right, 8, NULL, 0, sent + note, length_of(note), &plain)));
        UNTIL(handled > note);
    }
    UNTIL(handled == FLOOD);
}

// A generic datatype whose packed bytes are the buffer's, inverted.
struct packing {
    char *bytes;
    size_t len;
};
static int packings;

static void *start_unpack(void *context, void *bytes, size_t len) {
    struct packing *state = malloc(sizeof *state);
    return packings++, *state = (struct packing){bytes, len}, state;
}

static void *start_pack(void *context, const void *bytes, size_t len) { return start_unpack(context, (void *)bytes, len); }

static size_t packed_size(void *state) { return ((struct packing *)state)->len; }

static void invert(char *to, const char *from, size_t len) {
    for (size_t at = 0; at < len; at++) to[at] = ~from[at];
}

static size_t pack(void *state, size_t offset, void *room, size_t most) {
    size_t len = most < 5000 ? most : 5000;
    return invert(room, ((struct packing *)state)->bytes + offset, len), len;
}

static ucs_status_t unpack(void *state, size_t offset, const void *bytes, size_t len) {
    CHECK(offset + len <= packed_size(state));
    return invert(((struct packing *)state)->bytes + offset, bytes, len), UCS_OK;
}

static void finish(void *state) { packings--, free(state); }

static void plain_and_generic_messages_meet_at_any_length(void) {
    ucp_request_param_t ways[2] = {plain, {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE}};
    OK(ucp_dt_create_generic(&(ucp_generic_dt_ops_t){start_pack, start_unpack, packed_size, pack, unpack, finish}, NULL,
                             &ways[1].datatype));
    size_t lens[] = {1, 112, 113, 233, 8192, 20000, 32769, 200000, 262144, 262145, 786432, 786433, 3000, BIG - 8};
    for (size_t round = 0; round < 8 * sizeof lens / sizeof *lens; round++) {
        size_t len = lens[round / 8], packs = round & 1, unpacks = round >> 1 & 1, is_expected = round >> 2 & 1;
        void *receiving = is_expected ? ucp_tag_recv_nbx(right, got, len + 8, 3, -1, &ways[unpacks]) : NULL;
        void *sending = ucp_tag_send_nbx(to_right, sent, len, 3, &ways[packs]);
        ucp_tag_recv_info_t info;
        if (!is_expected) {
            UNTIL(ucp_tag_probe_nb(right, 3, -1, 0, &info));
            CHECK(info.length == len);
            receiving = ucp_tag_recv_nbx(right, got, len + 8, 3, -1, &ways[unpacks]);
        }
        OK(await(receiving));
        OK(await(sending));
        if (packs != unpacks) invert(got, got, len);
        CHECK(got[len] == 0 && packings == 0);
        expect_bytes(len);
    }
    void *receiving = ucp_tag_recv_nbx(right, got, 4000, 3, -1, &ways[1]);
    OK(await(ucp_tag_send_nbx(to_right, sent, 4001, 3, &ways[1])));
    CHECK(await(receiving) == UCS_ERR_MESSAGE_TRUNCATED && got[4000] == 0 && packings == 0);
    ucp_dt_destroy(ways[1].datatype);
    memset(got, 0, BIG);
}

static void a_long_message_lands_while_its_receiver_is_away(void) {
    for (int polls = 0; polls < 100000; polls++) ucp_worker_progress(right);
    void *receiving = ucp_tag_recv_nbx(right, got, BIG, 4, -1, &plain);
    void *sending = ucp_tag_send_nbx(to_right, sent, BIG, 4, &plain);
    while (ucp_request_check_status(sending) == UCS_INPROGRESS) ucp_worker_progress(left);
    OK(await(sending));
    OK(await(receiving));
    expect_bytes(BIG);
}

#define CUDA(name, ...) CHECK(((int (*)())dlsym(cuda, name))(__VA_ARGS__) == 0)

// With no driver it moves host memory the same way. No call is told where a buffer is.
static void gpu_buffers_are_sent_received_put_and_got(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), *own;
    char *buffers[2];
    CHECK(cuda || !getenv("EXPECT_CUDA"));
    if (cuda) {
        CUDA("cuInit", 0);
        CUDA("cuDevicePrimaryCtxRetain", &own, 0);
        CUDA("cuCtxPushCurrent_v2", own);
    }
    for (int at = 0; at < 2; at++) {
        if (cuda) CUDA("cuMemAlloc_v2", &buffers[at], (size_t)BIG);
        else buffers[at] = malloc(BIG);
    }
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = buffers[1], .length = BIG};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t len;
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &len));
    OK(ucp_ep_rkey_unpack(to_right, packed, &key));
    for (len = 16; len <= BIG; len *= 16) {
        char *hops[] = {sent, buffers[0], buffers[1], got};
        for (int hop = 0; hop < 3; hop++) {
            void *receiving = ucp_tag_recv_nbx(right, hops[hop + 1], len, 5, -1, &plain);
            OK(await(ucp_tag_send_nbx(to_right, hops[hop], len, 5, &plain)));
            OK(await(receiving));
        }
        expect_bytes(len);
        OK(await(ucp_put_nbx(to_right, buffers[0], len - 1, (uintptr_t)buffers[1] + 1, key, &plain)));
        OK(await(ucp_ep_flush_nbx(to_right, &plain)));
        OK(await(ucp_get_nbx(to_right, got, len - 1, (uintptr_t)buffers[1] + 1, key, &plain)));
        expect_bytes(len - 1);
    }
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    OK(ucp_mem_unmap(context, memory));
}

static void a_message_wakes_an_armed_worker(void) {
    struct pollfd event = {.events = POLLIN};
    OK(ucp_worker_get_efd(right, &event.fd));
    void *receiving = ucp_tag_recv_nbx(right, got, 8, 1, -1, &plain);
    UNTIL(ucp_worker_arm(right) == UCS_OK && poll(&event, 1, 0) == 0);
    void *sending = ucp_tag_send_nbx(to_right, sent, 8, 1, &plain);
    CHECK(poll(&event, 1, 20000) == 1);
    OK(await(sending));
    OK(await(receiving));
    expect_bytes(8);
}

static void allocated_memory_is_put_to_and_read_in_place(void) {
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = BIG, .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h memory;
    OK(ucp_mem_map(context, &params, &memory));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_query(memory, &attr));
    void *packed, *mapped;
    size_t len;
    ucp_rkey_h key;
    OK(ucp_rkey_pack(context, memory, &packed, &len));
    OK(ucp_ep_rkey_unpack(to_right, packed, &key));
    OK(await(ucp_put_nbx(to_right, sent, BIG, (uintptr_t)attr.address, key, &plain)));
    OK(await(ucp_ep_flush_nbx(to_right, &plain)));
    CHECK(memcmp(attr.address, sent, BIG) == 0);
    int is_near = strcmp(getenv("WEFTLINE_LINKS"), "shm") == 0;
    CHECK((ucp_rkey_ptr(key, (uintptr_t)attr.address + 5, &mapped) == UCS_OK) == is_near);
    CHECK(!is_near || memcmp(mapped, sent + 5, BIG - 5) == 0);
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    OK(ucp_mem_unmap(context, memory));
}

static void a_close_delivers_what_was_sent_and_tells_the_peer(void) {
    void *sending = ucp_tag_send_nbx(to_right, sent, BIG, 2, &plain);
    void *closing = ucp_ep_close_nbx(to_right, &plain);
    OK(await(ucp_tag_recv_nbx(right, got, BIG, 2, -1, &plain)));
    OK(await(sending));
    OK(await(closing));
    expect_bytes(BIG);
    UNTIL(right_error);
    CHECK(right_error == UCS_ERR_CONNECTION_RESET);
    await(ucp_ep_close_nb(to_left, UCP_EP_CLOSE_MODE_FORCE));
}

static ucp_ep_h open_ep_to(ucp_worker_h from, const ucp_address_t *address) {
    return open_ep(from, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address});
}

static ucp_address_t *address_of(ucp_worker_h worker) {
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(worker, &attr));
    return attr.address;
}

static ucp_worker_h third;

// While it sleeps, the progress thread closes the path in which its data lies.
static ucs_status_t outlive(void *arg, const void *header, size_t header_len, void *data, size_t len,
                            const ucp_am_recv_param_t *param) {
    if (++handled == 20) ucp_worker_destroy(third), usleep(200000);
    CHECK(len == NOTE_BYTES && memcmp(data, sent + handled, len) == 0);
    return UCS_OK;
}

static void a_handlers_data_outlives_its_sender(void) {
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = 9, .cb = outlive};
    OK(ucp_worker_set_am_recv_handler(right, &handler));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &third));
    ucp_address_t *address = address_of(right);
    ucp_ep_h ep = open_ep_to(third, address);
    ucp_worker_release_address(right, address);
    handled = 0;
    for (size_t note = 1; note <= 20; note++) {
        void *sending = ucp_am_send_nbx(ep, 9, NULL, 0, sent + note, NOTE_BYTES, &plain);
        if (UCS_PTR_IS_PTR(sending)) ucp_request_free(sending);
        UNTIL(handled == note || (ucp_worker_progress(third), 0));
    }
}

static void a_worker_that_had_gone_is_unreachable(void) {
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &third));
    ucp_address_t *address = address_of(third);
    ucp_worker_destroy(third);
    left_error = UCS_OK;
    ucp_ep_h ep = open_ep_to(left, address);
    ucp_worker_release_address(left, address);
    UNTIL(left_error);
    CHECK(left_error == UCS_ERR_UNREACHABLE);
    await(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE));
}

static void top_shows_a_receive_that_waits(void) {
    void *receiving = ucp_tag_recv_nbx(right, got, 8, 98765, -1, &plain);
    char command[100];
    snprintf(command, sizeof command, "\"$COMMAND\" top --pending %d | grep 'receive.*98765' >&2", getpid());
    CHECK(system(command) == 0);
    ucp_request_cancel(right, receiving);
    CHECK(await(receiving) == UCS_ERR_CANCELED);
}

static void note_receipt(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *ended) {
    OK(status);
    *(int *)ended = 1;
}

// Returns whether a receive as MPICH makes it, of a message that has come, ends before its call does.
static int ends_in_its_call(ucp_ep_h ep, ucp_tag_t mask) {
    void *sending = ucp_tag_send_nbx(ep, sent, 8, 5, &plain);
    ucp_tag_recv_info_t info;
    UNTIL((ucp_worker_progress(third), ucp_tag_probe_nb(third, 5, -1, 0, &info)));
    int ended = 0;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv = note_receipt, .user_data = &ended};
    void *receiving = ucp_tag_recv_nbx(third, got, 8, 5, mask, &param);
    int has_ended = ended;
    UNTIL((ucp_worker_progress(third), ended));
    OK(await(sending));
    OK(await(receiving));
    expect_bytes(8);
    return has_ended;
}

static void under_mpich_only_a_receive_that_names_its_sender_ends_in_its_call(void) {
    const ucp_tag_t sender = 0xffffull << 32;
    CHECK(dlopen("libmpich.so.12", RTLD_LAZY));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &third));
    ucp_address_t *address = address_of(third);
    ucp_ep_h ep = open_ep_to(left, address);
    ucp_worker_release_address(third, address);
    CHECK(ends_in_its_call(ep, -1) && !ends_in_its_call(ep, ~sender));
    ucp_worker_destroy(third);
}

// As for UCXX, this program is not linked to libucs.
static void the_libraries_that_libucp_brings_are_there(void) { CHECK(dlsym(RTLD_DEFAULT, "ucs_status_string")); }

int main(int argc, char **argv) {
    CHECK(argc == 2 && setenv("COMMAND", argv[1], 1) == 0);
    // In order, since they share one connection.
    void (*tests[])(void) = {a_listener_rejects_and_accepts,
                             a_stream_is_read_in_other_pieces_than_it_was_sent,
                             active_messages_are_held_fetched_or_dropped,
                             a_handlers_data_stays_while_more_comes,
                             plain_and_generic_messages_meet_at_any_length,
                             a_long_message_lands_while_its_receiver_is_away,
                             gpu_buffers_are_sent_received_put_and_got,
                             a_message_wakes_an_armed_worker,
                             allocated_memory_is_put_to_and_read_in_place,
                             a_close_delivers_what_was_sent_and_tells_the_peer,
                             a_handlers_data_outlives_its_sender,
                             a_worker_that_had_gone_is_unreachable,
                             top_shows_a_receive_that_waits,
                             the_libraries_that_libucp_brings_are_there,
                             under_mpich_only_a_receive_that_names_its_sender_ends_in_its_call};
    size_t count = sizeof tests / sizeof *tests;
    for (size_t at = 0; at < BIG; at++) sent[at] = at % 251 + 1;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                                       UCP_FEATURE_WAKEUP};
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &left));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &right));
    for (size_t at = 0; at < count; at++) {
        fprintf(stderr, "test %zu\n", at);
        alarm(30);
        tests[at]();
    }
    ucp_worker_destroy(left);
    ucp_worker_destroy(right);
    ucp_cleanup(context);
    printf("passed %zu\n", count);
}
