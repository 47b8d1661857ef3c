#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void messages_of_every_size_arrive_whole(pair *p) {
    size_t sizes[] = {0, 1, 40, 5000, 300001, 3 * MIB + 1};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        unsigned char *sent = pattern(sizes[i], 1), *got = pattern(sizes[i], 2);
        weftline_envelope envelope;
        OK(weftline_send(p->a, p->to_b, 7, sent, sizes[i],
                         OPTIONS(.flags = WEFTLINE_ASYNC | WEFTLINE_WITH_DATA, .context = i, .data = 99)));
        OK(weftline_recv(p->b, WEFTLINE_ANY_PEER, 7, got, sizes[i], NULL, &envelope));
        REQUIRE(envelope.peer == p->to_a && envelope.tag == 7 && envelope.len == sizes[i]);
        REQUIRE(envelope.has_data && envelope.data == 99 && !memcmp(sent, got, sizes[i]));
        weftline_completion done = completed(p->a);
        REQUIRE(done.status == WEFTLINE_OK && done.context == i && done.envelope.peer == p->to_b);
        free(sent);
        free(got);
    }
    char links[32];
    OK(weftline_peer_links(p->a, p->to_b, links, sizeof links));
    REQUIRE(strstr(links, getenv("WEFTLINE_LINKS")));
    static char metrics[32 << 10];
    OK(weftline_metrics(p->a, metrics, sizeof metrics));
    REQUIRE(strstr(metrics, "\nweftline_messages_total{host="));
}

static void parts_are_gathered_and_scattered(pair *p) {
    char left[4] = "", right[5] = "";
    weftline_envelope envelope;
    OK(weftline_sendv(p->a, p->to_b, 0x1f, (weftline_bytes[]){{"ab", 2}, {NULL, 0}, {"cdefg", 5}}, 3, NULL));
    OK(weftline_probe(p->b, p->to_a, 0x10, OPTIONS(.ignore = 0xf), PATIENCE_MS, &envelope));
    REQUIRE(envelope.len == 7 && envelope.tag == 0x1f && !envelope.has_data);
    FAILS(weftline_probe(p->b, p->to_a, 0x10, NULL, 0, &envelope), WEFTLINE_TIMED_OUT, "timed out");
    OK(weftline_recvv(p->b, p->to_a, 0x1f, (weftline_bytes[]){{left, 3}, {right, 4}}, 2, NULL, NULL));
    REQUIRE(!strcmp(left, "abc") && !strcmp(right, "defg"));
}

static void truncation_gives_the_true_length(pair *p) {
    char room[4] = "";
    weftline_envelope envelope;
    OK(weftline_send(p->a, p->to_b, 1, "too long", 8, NULL));
    FAILS(weftline_recv(p->b, p->to_a, 1, room, 3, NULL, &envelope), WEFTLINE_TRUNCATED, "8 bytes");
    REQUIRE(envelope.len == 8 && !strcmp(room, "too"));
}

static void timed_out_and_cancelled_receives_lose_nothing(pair *p) {
    char early[2] = "", late[2] = "";
    OK(weftline_set_timeout(p->b, 5));
    FAILS(weftline_recv(p->b, p->to_a, 1, early, 1, NULL, NULL), WEFTLINE_TIMED_OUT, "timed out");
    OK(weftline_set_timeout(p->b, PATIENCE_MS));
    OK(weftline_recv(p->b, p->to_a, 1, early, 1, OPTIONS(.flags = WEFTLINE_ASYNC, .context = 5), NULL));
    OK(weftline_cancel(p->b, 5));
    weftline_completion done = completed(p->b);
    REQUIRE(done.context == 5 && done.status == WEFTLINE_CANCELLED);
    OK(weftline_send(p->a, p->to_b, 1, "x", 1, NULL));
    OK(weftline_recv(p->b, p->to_a, 1, late, 1, NULL, NULL));
    REQUIRE(!early[0] && late[0] == 'x');
}

static void bad_arguments_are_named(pair *p) {
    weftline_endpoint *endpoint = p->a;
    weftline_address address = {{0}};
    weftline_peer peer;
    char text[WEFTLINE_ADDRESS_TEXT_SIZE];
    FAILS(weftline_open((const char *[]){"WEFTLINE_LINKS=tpc", NULL}, &endpoint), WEFTLINE_BAD_SETTING, "tcp");
    REQUIRE(!endpoint);
    FAILS(weftline_open((const char *[]){"WEFTLINE_LNKS=tcp", NULL}, &endpoint), WEFTLINE_INVALID, "LINKS?");
    FAILS(weftline_send(NULL, 0, 0, "", 0, NULL), WEFTLINE_INVALID, "`endpoint` is null");
    FAILS(weftline_send(p->a, p->to_b, 0, NULL, 1, NULL), WEFTLINE_INVALID, "`buffer` is null");
    FAILS(weftline_send(p->a, p->to_b, 0, "", (size_t)-1, NULL), WEFTLINE_INVALID, "length of -1");
    FAILS(weftline_send(p->a, 1234, 0, "", 0, NULL), WEFTLINE_INVALID, "peer 1234");
    FAILS(weftline_send(p->a, WEFTLINE_ANY_PEER, 0, "", 0, NULL), WEFTLINE_INVALID, "only a receive");
    FAILS(weftline_send(p->a, p->to_b, 0, "", 0, &(weftline_options){0}), WEFTLINE_INVALID, "OPTIONS_INIT");
    FAILS(weftline_send(p->a, p->to_b, 0, "", 0, OPTIONS(.flags = 1u << 30)), WEFTLINE_INVALID, "flags");
    FAILS(weftline_peer_at(p->a, &address, &peer), WEFTLINE_BAD_ADDRESS, "version");
    FAILS(weftline_address_parse("localhost:80", &address), WEFTLINE_BAD_ADDRESS, "connect");
    OK(weftline_peer_address(p->a, p->to_b, &address));
    FAILS(weftline_address_format(&address, text, 10), WEFTLINE_INVALID, "needs");
    OK(weftline_address_format(&address, text, sizeof text));
    OK(weftline_address_parse(text, &address));
    OK(weftline_peer_at(p->a, &address, &peer));
    REQUIRE(peer == p->to_b && !strcmp(weftline_strerror(WEFTLINE_TIMED_OUT), "timed out"));
    OK(weftline_close(NULL));
}

static void descriptor_wakes_an_event_loop(pair *p) {
    struct pollfd watched = {.events = POLLIN};
    OK(weftline_descriptor(p->b, &watched.fd));
    for (uint64_t round = 0; round < 20; round++) {
        uint64_t got = 0;
        weftline_completion done;
        OK(weftline_recv(p->b, p->to_a, 1, &got, 8, OPTIONS(.flags = WEFTLINE_ASYNC), NULL));
        while (!weftline_arm(p->b)) REQUIRE(weftline_wait(p->b, 0, &done) == WEFTLINE_TIMED_OUT);
        OK(weftline_send(p->a, p->to_b, 1, &round, 8, NULL));
        REQUIRE(poll(&watched, 1, PATIENCE_MS) == 1);
        while (weftline_wait(p->b, 0, &done) != WEFTLINE_OK) {
            if (weftline_arm(p->b)) REQUIRE(poll(&watched, 1, PATIENCE_MS) == 1);
        }
        REQUIRE(done.status == WEFTLINE_OK && done.envelope.len == 8 && got == round);
    }
}

enum { THREADS = 3, ROUNDS = 200 };
typedef struct {
    weftline_endpoint *endpoint;
    weftline_peer peer;
    uint64_t tag;
    bool starts;
} player;

static void *play(void *argument) {
    player *me = argument;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t ball = round * THREADS + me->tag, got;
        if (me->starts) OK(weftline_send(me->endpoint, me->peer, me->tag, &ball, 8, NULL));
        OK(weftline_recv(me->endpoint, me->peer, me->tag, &got, 8, NULL, NULL));
        REQUIRE(got == ball);
        if (!me->starts) OK(weftline_send(me->endpoint, me->peer, me->tag, &got, 8, NULL));
    }
    return NULL;
}

static void threads_share_an_endpoint(pair *p) {
    pthread_t threads[2 * THREADS];
    player players[2 * THREADS];
    for (int i = 0; i < 2 * THREADS; i++) {
        players[i] = (player){i % 2 ? p->a : p->b, i % 2 ? p->to_b : p->to_a, i / 2, i % 2};
        REQUIRE(!pthread_create(&threads[i], NULL, play, &players[i]));
    }
    for (int i = 0; i < 2 * THREADS; i++) pthread_join(threads[i], NULL);
}

static void clients_with_the_key_are_let_in(pair *p) {
    weftline_listener *listener;
    weftline_peer server, client;
    char at[32];
    OK(weftline_listen(p->a, "127.0.0.1:0", "key", 3, &listener));
    snprintf(at, sizeof at, "127.0.0.1:%u", weftline_listener_port(listener));
    FAILS(weftline_connect(p->b, at, "bad", 3, &server), WEFTLINE_CANNOT_CONNECT, at);
    REQUIRE(weftline_accept(p->a, listener, 0, &client) == WEFTLINE_TIMED_OUT);
    OK(weftline_connect(p->b, at, "key", 3, &server));
    OK(weftline_accept(p->a, listener, PATIENCE_MS, &client));
    REQUIRE(server == p->to_a && client == p->to_b);
    weftline_listener_free(listener);
}

static void killed_peer_is_reported(pair *p) {
    weftline_address address;
    weftline_envelope envelope;
    weftline_peer gone;
    bool orderly = true;
    OK(weftline_own_address(p->a, &address));
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        weftline_endpoint *own = open_endpoint();
        OK(weftline_peer_at(own, &address, &gone));
        OK(weftline_send(own, gone, 1, "", 0, OPTIONS(.flags = WEFTLINE_MATCHED)));
        sleep(PATIENCE_MS / 1000);
        _exit(1);
    }
    OK(weftline_recv(p->a, WEFTLINE_ANY_PEER, 1, NULL, 0, NULL, &envelope));
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    FAILS(weftline_recv(p->a, envelope.peer, 1, NULL, 0, NULL, NULL), WEFTLINE_PEER_FAILED, "is gone");
    OK(weftline_wait_departure(p->a, PATIENCE_MS, &gone, &orderly));
    REQUIRE(gone == envelope.peer && !orderly);
}

static void forked_child_cannot_use_its_parents_endpoint(pair *p) {
    long got;
    /* Enough for the lock to be biased to this thread, which the child's seems to be. */
    for (long i = 0; i < 1000; i++) {
        OK(weftline_send(p->a, p->to_b, 1, &i, sizeof i, NULL));
        OK(weftline_recv(p->b, p->to_a, 1, &got, sizeof got, NULL, NULL));
    }
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        FAILS(weftline_send(p->a, p->to_b, 1, "child", 6, NULL), WEFTLINE_INVALID, "fork");
        FAILS(weftline_send(p->a, p->to_b, 1, "child", 6, OPTIONS(.flags = WEFTLINE_ASYNC)), WEFTLINE_INVALID, "fork");
        FAILS(weftline_recv(p->b, p->to_a, 1, &got, sizeof got, NULL, NULL), WEFTLINE_INVALID, "fork");
        _exit(0);
    }
    int status = -1;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    char text[8];
    FAILS(weftline_probe(p->b, p->to_a, 1, NULL, 20, &(weftline_envelope){0}), WEFTLINE_TIMED_OUT, "timed out");
    OK(weftline_send(p->a, p->to_b, 1, "parent", 7, NULL));
    OK(weftline_recv(p->b, p->to_a, 1, text, sizeof text, NULL, NULL));
    REQUIRE(!strcmp(text, "parent"));
}

int main(void) {
    RUN(messages_of_every_size_arrive_whole);
    RUN(parts_are_gathered_and_scattered);
    RUN(truncation_gives_the_true_length);
    RUN(timed_out_and_cancelled_receives_lose_nothing);
    RUN(bad_arguments_are_named);
    RUN(descriptor_wakes_an_event_loop);
    RUN(threads_share_an_endpoint);
    RUN(clients_with_the_key_are_let_in);
    RUN(killed_peer_is_reported);
    RUN(forked_child_cannot_use_its_parents_endpoint);
}
