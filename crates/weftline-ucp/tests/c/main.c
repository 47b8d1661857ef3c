// The parts of UCP that no MPI calls, between two workers of one process. `cargo xtask mpi --only ucp` runs it.

#include <arpa/inet.h>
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

int main(void) {
    // In order, since they share one connection.
    void (*tests[])(void) = {a_listener_rejects_and_accepts,
                             a_stream_is_read_in_other_pieces_than_it_was_sent,
                             active_messages_are_held_fetched_or_dropped,
                             a_message_wakes_an_armed_worker,
                             allocated_memory_is_put_to_and_read_in_place,
                             a_close_delivers_what_was_sent_and_tells_the_peer};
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
