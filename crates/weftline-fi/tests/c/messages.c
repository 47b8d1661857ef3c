// Messages between reliable unconnected endpoints.
#include "common.h"

#include <pthread.h>

#define CAPS (FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE | FI_MULTI_RECV)
#define ANY FI_ADDR_UNSPEC

TEST(lists_of_every_size_arrive_with_tag_and_data) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    const size_t sizes[] = {0, 1, 8, 41, 2049, 8193, 65536, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t len = sizes[i];
        char *out = pattern(len, i), *in = calloc(len + 1, 1);
        struct iovec gather[] = {{out, len / 3}, {out + len / 3, len - len / 3}}, scatter[] = {{in, len / 2}, {in + len / 2, len - len / 2 + 1}};
        struct fi_msg_tagged message = {.msg_iov = gather, .iov_count = 2, .addr = a.peer, .tag = 0xab00 + i, .context = out, .data = ~i};
        POST(fi_tsendmsg(a.ep, &message, FI_REMOTE_CQ_DATA));
        OK(fi_trecvv(b.ep, scatter, NULL, 2, b.peer, 0xab00, 0xff, in));
        struct fi_cq_tagged_entry entry = next_entry(&b, in);
        EQUAL(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
        CHECK(entry.len == len && entry.tag == 0xab00 + i && entry.data == ~i && has_pattern(in, len, i));
        EQUAL(next_entry(&a, out).flags, FI_TAGGED | FI_SEND);
        free(out), free(in);
    }
    close_side(&a), close_side(&b);
}

TEST(every_format_fills_only_its_own_bytes_and_the_queue_grows) {
    const struct { enum fi_cq_format format; size_t bytes; } formats[] = {
        {FI_CQ_FORMAT_CONTEXT, sizeof(struct fi_cq_entry)},
        {FI_CQ_FORMAT_MSG, sizeof(struct fi_cq_msg_entry)},
        {FI_CQ_FORMAT_DATA, sizeof(struct fi_cq_data_entry)},
        {FI_CQ_FORMAT_TAGGED, sizeof(struct fi_cq_tagged_entry)},
    };
    enum { MESSAGES = 300, BATCH = 7 };
    for (size_t f = 0; f < COUNT(formats); f++) {
        struct side a = {0}, b = {.format = formats[f].format};
        open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
        int in[MESSAGES];
        for (int i = 0; i < MESSAGES; i++) OK(fi_recv(b.ep, &in[i], sizeof i, NULL, ANY, &in[i]));
        for (int i = 0; i < MESSAGES; i++) POST(fi_injectdata(a.ep, &i, sizeof i, 1000 + i, a.peer));
        for (int next = 0; next < MESSAGES;) {
            char entries[(BATCH + 1) * sizeof(struct fi_cq_tagged_entry)];
            memset(entries, 0x5a, sizeof entries);
            long count = RETRY(fi_cq_read(b.cq, entries, BATCH));
            CHECK(count > 0 && count <= BATCH && entries[count * formats[f].bytes] == 0x5a);
            for (long i = 0; i < count; i++, next++) {
                struct fi_cq_tagged_entry expected = {&in[next], FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA, sizeof next, &in[next], 1000 + next, 0};
                OK(memcmp(entries + i * formats[f].bytes, &expected, formats[f].bytes));
                EQUAL(in[next], next);
            }
        }
        close_side(&a), close_side(&b);
    }
}

TEST(a_directed_receive_finds_a_sender_that_was_inserted_late) {
    struct side a = {0}, b = {0}, c = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    open_domain(&c, fi_dupinfo(a.info)), open_endpoint(&c);
    c.peer = introduce(&c, &b);
    POST(fi_tinject(a.ep, "a", 1, a.peer, 1));
    expect_silence(&a, &b);
    POST(fi_tinject(c.ep, "c", 1, c.peer, 1)), POST(fi_tinject(c.ep, "?", 1, c.peer, 2));

    char got;
    fi_addr_t source;
    struct fi_cq_tagged_entry entry;
    OK(fi_trecv(b.ep, &got, 1, NULL, ANY, 2, 0, &got));
    EQUAL(RETRY(fi_cq_readfrom(b.cq, &entry, 1, &source)), 1);
    EQUAL(source, FI_ADDR_NOTAVAIL);
    fi_addr_t senders[] = {introduce(&b, &c), b.peer};
    for (int i = 0; i < 2; i++) {
        OK(fi_trecv(b.ep, &got, 1, NULL, senders[i], 1, 0, &got));
        EQUAL(RETRY(fi_cq_readfrom(b.cq, &entry, 1, &source)), 1);
        CHECK(got == "ca"[i] && source == senders[i]);
    }
    close_side(&a), close_side(&b), close_side(&c);
}

TEST(truncation_and_cancelling_are_error_entries_in_order) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    char whole[4], cut[4] = {0}, text[100];
    OK(fi_trecv(b.ep, cut, 3, NULL, ANY, 5, 0, cut)), OK(fi_trecv(b.ep, whole, 4, NULL, ANY, 5, 0, whole));
    POST(fi_tinjectdata(a.ep, "0123456789", 10, 77, a.peer, 5)), POST(fi_tinject(a.ep, "next", 4, a.peer, 5));
    struct fi_cq_err_entry error = next_error(&b, cut, FI_ETRUNC);
    CHECK(error.len == 3 && error.olen == 7 && error.tag == 5 && error.data == 77 && !strcmp(cut, "012"));
    EQUAL(error.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
    CHECK(strstr(fi_cq_strerror(b.cq, error.prov_errno, error.err_data, text, sizeof text), "longer"));
    EQUAL(next_entry(&b, whole).len, 4);

    OK(fi_trecv(b.ep, cut, 3, NULL, ANY, 6, 0, cut));
    OK(fi_cancel(&b.ep->fid, cut));
    next_error(&b, cut, FI_ECANCELED);
    OK(fi_cancel(&b.ep->fid, whole));
    expect_silence(&a, &b);
    close_side(&a), close_side(&b);
}

TEST(peek_claim_and_discard) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    struct fi_context context;
    char *out = pattern(LARGE, 1), *in = malloc(LARGE);
    struct fi_msg_tagged peek = {.addr = ANY, .tag = 9, .context = &context};
    OK(fi_trecvmsg(b.ep, &peek, FI_PEEK));
    next_error(&b, &context, FI_ENOMSG);
    POST(fi_tsenddata(a.ep, out, LARGE, NULL, 42, a.peer, 9, out));
    POST(fi_tinject(a.ep, "second", 6, a.peer, 9)), POST(fi_tinject(a.ep, "third", 5, a.peer, 9));
    expect_silence(&a, &b);

    for (int claim = 0; claim < 2; claim++) {
        OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | (claim ? FI_CLAIM : 0)));
        struct fi_cq_tagged_entry entry = next_entry(&b, &context);
        CHECK(entry.len == LARGE && entry.tag == 9 && entry.data == 42);
    }
    struct fi_context other;
    peek.context = &other;
    OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_DISCARD));
    EQUAL(next_entry(&b, &other).len, 6);
    OK(fi_trecvmsg(b.ep, &peek, FI_PEEK | FI_CLAIM));
    EQUAL(next_entry(&b, &other).len, 5);
    OK(fi_trecvmsg(b.ep, &peek, FI_CLAIM | FI_DISCARD));
    next_entry(&b, &other);
    OK(fi_trecvmsg(b.ep, &peek, FI_PEEK));
    next_error(&b, &other, FI_ENOMSG);

    struct fi_msg_tagged collect = {.msg_iov = &(struct iovec){in, LARGE}, .iov_count = 1, .context = &context};
    OK(fi_trecvmsg(b.ep, &collect, FI_CLAIM));
    CHECK(next_entry(&b, &context).len == LARGE && has_pattern(in, LARGE, 1));
    EQUAL(fi_trecvmsg(b.ep, &collect, FI_CLAIM), -FI_EINVAL);
    next_entry(&a, out);
    close_side(&a), close_side(&b);
}

TEST(a_multi_receive_buffer_comes_back_when_too_little_is_left) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    char buffers[2][1000];
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){300}, sizeof(size_t)));
    for (int i = 0; i < 2; i++) {
        struct fi_msg message = {.msg_iov = &(struct iovec){buffers[i], 1000}, .iov_count = 1, .addr = ANY, .context = buffers[i]};
        OK(fi_recvmsg(b.ep, &message, FI_MULTI_RECV));
    }
    for (int i = 0; i < 4; i++) POST(fi_inject(a.ep, pattern(256, i), 256, a.peer));
    for (int i = 0; i < 4; i++) {
        if (i == 3) EQUAL(next_entry(&b, buffers[0]).flags, FI_MULTI_RECV);
        struct fi_cq_tagged_entry entry = next_entry(&b, buffers[i / 3]);
        CHECK(entry.buf == buffers[i / 3] + i % 3 * 256 && entry.len == 256 && has_pattern(entry.buf, 256, i));
    }
    close_side(&a), close_side(&b);
}

TEST(selective_completion_reports_only_what_asks_and_counts_all) {
    struct side a = {.bind_flags = FI_SELECTIVE_COMPLETION, .counted = FI_SEND}, b = {.bind_flags = FI_SELECTIVE_COMPLETION, .counted = FI_RECV};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    char in[3];
    for (int i = 0; i < 3; i++) OK(fi_recv(b.ep, &in[i], 1, NULL, ANY, &in[i]));
    POST(fi_send(a.ep, "x", 1, NULL, a.peer, &b)), POST(fi_inject(a.ep, "y", 1, a.peer));
    struct fi_msg message = {.msg_iov = &(struct iovec){"z", 1}, .iov_count = 1, .addr = a.peer, .context = &a};
    POST(fi_sendmsg(a.ep, &message, FI_INJECT | FI_COMPLETION));
    next_entry(&a, &a);
    OK(fi_cntr_wait(a.counter, 3, PATIENCE_MS)), OK(fi_cntr_wait(b.counter, 3, PATIENCE_MS));
    EQUAL(fi_cntr_wait(b.counter, 4, 0), -FI_ETIMEDOUT);
    OK(memcmp(in, "xyz", 3));
    expect_silence(&a, &b), expect_silence(&b, &a);

    OK(fi_recv(b.ep, in, 1, NULL, ANY, in));
    POST(fi_inject(a.ep, "too long", 8, a.peer));
    next_error(&b, in, FI_ETRUNC);
    EQUAL(fi_cntr_readerr(b.counter), 1);
    close_side(&a), close_side(&b);
}

TEST(delivery_needs_no_receive_but_a_match_does) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    int matched, delivered;
    struct fi_msg_tagged message = {.msg_iov = &(struct iovec){"m", 1}, .iov_count = 1, .addr = a.peer, .tag = 1, .context = &matched};
    POST(fi_tsendmsg(a.ep, &message, FI_MATCH_COMPLETE));
    message.tag = 2, message.context = &delivered;
    POST(fi_tsendmsg(a.ep, &message, FI_DELIVERY_COMPLETE));
    next_entry(&a, &delivered);
    OK(fi_trecvmsg(b.ep, &(struct fi_msg_tagged){.addr = ANY, .tag = 2, .context = &b}, FI_PEEK));
    next_entry(&b, &b);
    expect_silence(&b, &a);
    OK(fi_trecv(b.ep, &(char){0}, 1, NULL, ANY, 1, 0, &b));
    next_entry(&a, &matched), next_entry(&b, &b);
    close_side(&a), close_side(&b);
}

TEST(closing_delivers_what_was_injected_before_any_connection) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, CAPS));
    char in[5], never;
    OK(fi_recv(a.ep, &never, 1, NULL, ANY, &never));
    OK(fi_inject(a.ep, "last", 5, a.peer));
    OK(fi_av_remove(a.av, &a.peer, 1, 0));
    close_side(&a);
    OK(fi_recv(b.ep, in, 5, NULL, ANY, in));
    next_entry(&b, in);
    OK(strcmp(in, "last"));
    close_side(&b);
}

enum { THREADS = 4, EACH = 200 };
static struct side shared;
static _Atomic int received[THREADS];

// Each thread takes whatever entries come, and waits until someone has taken its own.
static void *send_to_self(void *argument) {
    intptr_t thread = (intptr_t)argument;
    for (int i = 0; i < EACH; i++) {
        int in = -1;
        OK(fi_trecv(shared.ep, &in, sizeof in, NULL, shared.peer, thread, 0, &received[thread]));
        POST(fi_tinject(shared.ep, &i, sizeof i, shared.peer, thread));
        for (struct fi_cq_tagged_entry entry; received[thread] == i; sched_yield())
            if (fi_cq_read(shared.cq, &entry, 1) == 1) ++*(_Atomic int *)entry.op_context;
        EQUAL(in, i);
    }
    return NULL;
}

TEST(threads_share_a_thread_safe_endpoint) {
    open_domain(&shared, first_offer(hints_for(FI_EP_RDM, CAPS))), open_endpoint(&shared);
    shared.peer = introduce(&shared, &shared);
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, send_to_self, (void *)i));
    for (long i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    close_side(&shared);
}

// A program may go on to wait outside libfabric, as MPICH does while it starts.
TEST(with_no_thread_an_inject_that_has_been_accepted_needs_no_later_call) {
    struct side a = {0}, b = {0};
    OK(setenv("WEFTLINE_PROGRESS", "manual", 1));
    OK(setenv("WEFTLINE_CLOSE_TIMEOUT", "0", 1));  // Nothing drives one side while the other closes.
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_MSG));
    OK(unsetenv("WEFTLINE_PROGRESS"));
    OK(unsetenv("WEFTLINE_CLOSE_TIMEOUT"));
    char in[3];
    for (size_t i = 0; i < COUNT(in); i++) POST(fi_inject(a.ep, "x", 1, a.peer));
    for (size_t i = 0; i < COUNT(in); i++) {
        struct fi_cq_tagged_entry entry;
        OK(fi_recv(b.ep, &in[i], 1, NULL, FI_ADDR_UNSPEC, &in[i]));
        EQUAL(fi_cq_sread(b.cq, &entry, 1, NULL, PATIENCE_MS), 1);
        CHECK(entry.op_context == &in[i] && in[i] == 'x');
    }
    close_side(&a), close_side(&b);
}
