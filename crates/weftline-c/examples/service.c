/* A server at a host:port that sums arrays, and a client that calls it and then sends it a stream. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <weftline.h>

enum { SUM = 1, LOG = 1, COUNT = 10000 };
static const char KEY[] = "an example's key";

static void check(weftline_status status) {
    if (status != WEFTLINE_OK) {
        fprintf(stderr, "%s: %s\n", weftline_strerror(status), weftline_last_error());
        exit(1);
    }
}

static void *client(void *at) {
    static double values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = i;

    weftline_endpoint *endpoint;
    weftline_callee callee = {.port = SUM, .timeout_ms = 60000};
    check(weftline_open(NULL, &endpoint));
    check(weftline_connect(endpoint, at, KEY, sizeof KEY, &callee.peer));

    double sum;
    weftline_reply *reply;
    check(weftline_call(endpoint, callee, (weftline_bytes){0}, (weftline_bytes){values, sizeof values}, NULL, &reply));
    check(weftline_reply_read(reply, (weftline_bytes){&sum, sizeof sum}, NULL, NULL));
    weftline_reply_free(reply);
    if (sum != COUNT * (COUNT - 1) / 2) exit(1);

    char line[64];
    weftline_stream *stream;
    size_t len = (size_t)snprintf(line, sizeof line, "the sum is %.0f\n", sum), done;
    check(weftline_stream_open(endpoint, callee.peer, LOG, &stream));
    for (size_t sent = 0; sent < len; sent += done) {
        check(weftline_stream_write(stream, line + sent, len - sent, -1, &done));
    }
    weftline_stream_free(stream);
    check(weftline_close(endpoint));
    return NULL;
}

static void serve_one_sum(weftline_server *server) {
    static double values[COUNT];
    weftline_request *request;
    check(weftline_server_recv(server, -1, &request));
    check(weftline_request_read(request, (weftline_bytes){values, sizeof values}, NULL, NULL));
    double sum = 0;
    for (size_t i = 0; i < weftline_request_body_len(request) / sizeof sum; i++) sum += values[i];
    check(weftline_request_reply(request, (weftline_bytes){0}, (weftline_bytes){&sum, sizeof sum}, NULL, NULL));
}

static void print_one_stream(weftline_stream_listener *listener) {
    char text[64];
    size_t len;
    weftline_stream *stream;
    check(weftline_stream_accept(listener, -1, &stream));
    do {
        check(weftline_stream_read(stream, text, sizeof text, -1, &len));
    } while (fwrite(text, 1, len, stdout) > 0);
    weftline_stream_free(stream);
}

int main(void) {
    weftline_endpoint *endpoint;
    weftline_listener *door;
    weftline_server *server;
    weftline_stream_listener *listener;
    check(weftline_open(NULL, &endpoint));
    check(weftline_serve(endpoint, SUM, &server));
    check(weftline_stream_listen(endpoint, LOG, &listener));
    check(weftline_listen(endpoint, "127.0.0.1:0", KEY, sizeof KEY, &door));

    char at[32];
    pthread_t thread;
    snprintf(at, sizeof at, "127.0.0.1:%u", weftline_listener_port(door));
    if (pthread_create(&thread, NULL, client, at) != 0) return 1;
    serve_one_sum(server);
    print_one_stream(listener);
    pthread_join(thread, NULL);

    weftline_listener_free(door);
    weftline_stream_listener_free(listener);
    weftline_server_free(server);
    check(weftline_close(endpoint));
}
