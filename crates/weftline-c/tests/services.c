/* Streams, calls counters and news of paths. */
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>

#include "check.h"

#define TEXT(text) ((weftline_bytes){(void *)(text), sizeof(text) - 1})
#define NOTHING ((weftline_bytes){NULL, 0})

static bool says(weftline_bytes bytes, const char *text) {
    return bytes.len == strlen(text) && !memcmp(bytes.start, text, bytes.len);
}

static void stream_keeps_order_pushes_back_and_closes_by_halves(pair *p) {
    weftline_stream_listener *listener;
    weftline_stream *near, *far;
    const size_t len = 16 * MIB;
    unsigned char *sent = pattern(len, 1), *got = pattern(len, 2);
    size_t written = 0, read = 0, done;
    FAILS(weftline_stream_open(p->a, p->to_b, 80, &near), WEFTLINE_NOT_LISTENING, "port 80");
    OK(weftline_stream_listen(p->b, 80, &listener));
    REQUIRE(weftline_stream_accept(listener, 0, &far) == WEFTLINE_TIMED_OUT && !far);
    OK(weftline_stream_open(p->a, p->to_b, 80, &near));
    OK(weftline_stream_accept(listener, PATIENCE_MS, &far));
    REQUIRE(weftline_stream_peer(far) == p->to_a);

    while (written < len && !weftline_stream_write(near, sent + written, len - written, 0, &done)) written += done;
    REQUIRE(written < len);
    while (read < len) {
        weftline_stream_write(near, sent + written, len - written, read == written ? PATIENCE_MS : 0, &done);
        written += done;
        OK(weftline_stream_read(far, got + read, len - read, PATIENCE_MS, &done));
        read += done;
    }
    REQUIRE(!memcmp(sent, got, len));
    OK(weftline_stream_flush(near, PATIENCE_MS));
    FAILS(weftline_stream_shutdown(near, -1), WEFTLINE_INVALID, "SHUT_WR");
    OK(weftline_stream_shutdown(near, SHUT_WR));
    REQUIRE(!weftline_stream_read(far, got, 1, PATIENCE_MS, &done) && done == 0);
    REQUIRE(weftline_stream_write(near, sent, 1, 0, &done) == WEFTLINE_STREAM_CLOSED);
    OK(weftline_stream_write(far, "bye", 3, PATIENCE_MS, &done));
    weftline_stream_free(far);
    REQUIRE(!weftline_stream_read(near, got, 9, PATIENCE_MS, &done) && done == 3);
    weftline_stream_free(near);
    weftline_stream_listener_free(listener);
    free(sent);
    free(got);
}

/* Sends each request's own header and body back. */
static void *echo(void *server) {
    weftline_request *request;
    weftline_status status;
    while (!(status = weftline_server_recv(server, -1, &request))) {
        weftline_bytes body = {malloc(MIB), weftline_request_body_len(request)};
        OK(weftline_request_read(request, body, NULL, NULL));
        OK(weftline_request_reply(request, weftline_request_header(request), body, NULL, NULL));
        free(body.start);
    }
    REQUIRE(status == WEFTLINE_CLOSED);
    return NULL;
}

static void threads_serve_calls_of_any_size(pair *p) {
    weftline_callee callee = {p->to_b, 1, PATIENCE_MS};
    weftline_server *server;
    weftline_reply *reply;
    pthread_t threads[3];
    FAILS(weftline_call(p->a, callee, NOTHING, NOTHING, NULL, &reply), WEFTLINE_NOT_LISTENING, "port 1");
    OK(weftline_serve(p->b, 1, &server));
    for (int i = 0; i < 3; i++) REQUIRE(!pthread_create(&threads[i], NULL, echo, server));
    for (size_t len = 1; len <= MIB; len *= 32) {
        weftline_bytes body = {pattern(len, 1), len}, room = {pattern(len, 2), len};
        OK(weftline_call(p->a, callee, TEXT("echo"), body, NULL, &reply));
        REQUIRE(says(weftline_reply_header(reply), "echo") && weftline_reply_body_len(reply) == len);
        FAILS(weftline_reply_read(reply, (weftline_bytes){room.start, len - 1}, NULL, NULL), WEFTLINE_INVALID, "longer");
        OK(weftline_reply_read(reply, room, NULL, NULL));
        REQUIRE(!memcmp(body.start, room.start, len));
        weftline_reply_free(reply);
        free(body.start);
        free(room.start);
    }
    OK(weftline_server_stop(server));
    for (int i = 0; i < 3; i++) REQUIRE(!pthread_join(threads[i], NULL));
    weftline_server_free(server);
}

static void one_thread_has_calls_and_bodies_in_flight(pair *p) {
    weftline_bytes body = {pattern(MIB, 1), MIB}, room = {pattern(MIB, 2), MIB};
    weftline_server *server;
    weftline_pending_call *calls[4];
    weftline_request *requests[4];
    weftline_transfer *sending, *reading;
    weftline_reply *reply;
    OK(weftline_serve(p->b, 1, &server));
    for (int i = 0; i < 4; i++) {
        OK(weftline_call_start(p->a, (weftline_callee){p->to_b, 1, i ? -1 : 1000000}, NOTHING, NOTHING, NULL, &calls[i]));
        OK(weftline_server_recv(server, PATIENCE_MS, &requests[i]));
    }
    REQUIRE(weftline_request_time_left(requests[0]) > 900000 && weftline_request_time_left(requests[1]) == -1);
    REQUIRE(weftline_request_peer(requests[0]) == p->to_a && !weftline_request_is_cancelled(requests[3]));
    REQUIRE(weftline_call_wait(calls[0], 0, &reply) == WEFTLINE_IN_PROGRESS && !reply);

    weftline_call_free(calls[3]);
    weftline_request_free(requests[2]);
    FAILS(weftline_call_wait(calls[2], PATIENCE_MS, &reply), WEFTLINE_CALL_FAILED, "without an answer");
    OK(weftline_request_fail(requests[1], "no such model"));
    FAILS(weftline_call_wait(calls[1], PATIENCE_MS, &reply), WEFTLINE_CALL_FAILED, "no such model");
    OK(weftline_request_reply(requests[0], NOTHING, body, NULL, &sending));
    OK(weftline_call_wait(calls[0], PATIENCE_MS, &reply));
    REQUIRE(weftline_transfer_wait(sending, 0) == WEFTLINE_IN_PROGRESS);
    OK(weftline_reply_read(reply, room, NULL, &reading));
    OK(weftline_transfer_wait(reading, PATIENCE_MS));
    OK(weftline_transfer_wait(sending, PATIENCE_MS));
    REQUIRE(!memcmp(body.start, room.start, MIB));
    weftline_transfer_free(reading);
    weftline_transfer_free(sending);
    weftline_reply_free(reply);
    for (int i = 0; i < 3; i++) weftline_call_free(calls[i]);

    /* It follows the cancellation, so that has arrived too. */
    OK(weftline_call_one_way(p->a, (weftline_callee){p->to_b, 1, -1}, TEXT("log"), NOTHING, NULL));
    OK(weftline_server_recv(server, PATIENCE_MS, &requests[0]));
    REQUIRE(weftline_request_is_one_way(requests[0]) && weftline_request_is_cancelled(requests[3]));
    weftline_request_free(requests[0]);
    weftline_request_free(requests[3]);
    REQUIRE(weftline_call(p->a, (weftline_callee){p->to_b, 1, 10}, NOTHING, body, NULL, &reply) == WEFTLINE_TIMED_OUT);
    weftline_server_free(server);
    free(body.start);
    free(room.start);
}

static void request_wakes_an_event_loop(pair *p) {
    struct pollfd watched = {.events = POLLIN};
    weftline_server *server;
    weftline_request *request = NULL;
    OK(weftline_serve(p->b, 1, &server));
    OK(weftline_descriptor(p->b, &watched.fd));
    while (!weftline_arm(p->b)) continue;
    OK(weftline_call_one_way(p->a, (weftline_callee){p->to_b, 1, -1}, TEXT("wake"), NOTHING, NULL));
    do {
        REQUIRE(poll(&watched, 1, PATIENCE_MS) == 1);
        while (weftline_server_recv(server, 0, &request) && !weftline_arm(p->b)) continue;
    } while (!request);
    REQUIRE(says(weftline_request_header(request), "wake"));
    weftline_request_free(request);
    weftline_server_free(server);
}

static void handles_outlive_their_endpoint(pair *p) {
    weftline_server *server;
    weftline_request *request;
    OK(weftline_serve(p->b, 1, &server));
    OK(weftline_close(p->b));
    p->b = NULL;
    REQUIRE(weftline_server_recv(server, -1, &request) == WEFTLINE_CLOSED);
    weftline_server_free(server);
}

static void traffic_is_counted_and_paths_are_reported(pair *p) {
    weftline_counters counters = {.size = 1};
    char got[5];
    FAILS(weftline_read_counters(p->a, p->to_b, NULL, &counters), WEFTLINE_INVALID, "size of 1");
    counters.size = sizeof counters;
    OK(weftline_send(p->a, p->to_b, 1, "1234", 5, NULL));
    OK(weftline_recv(p->b, p->to_a, 1, got, 5, NULL, NULL));
    OK(weftline_read_counters(p->b, WEFTLINE_ANY_PEER, getenv("WEFTLINE_LINKS"), &counters));
    REQUIRE(counters.messages_received == 1 && counters.bytes_received == 5 && counters.bytes_sent == 0);
    REQUIRE(!weftline_read_counters(p->a, p->to_b, NULL, &counters) && counters.bytes_sent == 5);
    REQUIRE(!weftline_read_counters(p->a, p->to_b, "udp", &counters) && counters.bytes_sent == 0);

    weftline_path_change news;
    OK(weftline_wait_path_change(p->a, PATIENCE_MS, &news));
    REQUIRE(news.peer == p->to_b && news.change == WEFTLINE_PATH_UP && !strcmp(news.link, getenv("WEFTLINE_LINKS")));
}

int main(void) {
    RUN(stream_keeps_order_pushes_back_and_closes_by_halves);
    RUN(threads_serve_calls_of_any_size);
    RUN(one_thread_has_calls_and_bodies_in_flight);
    RUN(request_wakes_an_event_loop);
    RUN(handles_outlive_their_endpoint);
    RUN(traffic_is_counted_and_paths_are_reported);
}
