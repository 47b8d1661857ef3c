// Blocking reads, descriptors, wait sets and poll sets.
#include "common.h"

#include <pthread.h>
#include <unistd.h>

// The pause only makes it likely that the reader is asleep. The tests pass either way.
static void *send_soon(void *side) {
    usleep(20000);
    OK(fi_inject(((struct side *)side)->ep, "x", 1, ((struct side *)side)->peer));
    return NULL;
}

static void *signal_soon(void *cq) {
    usleep(20000);
    OK(fi_cq_signal(cq));
    return NULL;
}

static const enum fi_ep_type UNCONNECTED[] = {FI_EP_RDM, FI_EP_DGRAM};

TEST(a_blocking_read_ends_by_message_signal_or_timeout) {
    for (size_t t = 0; t < COUNT(UNCONNECTED); t++) {
        struct side a = {0}, b = {0};
        open_pair(&a, &b, hints_for(UNCONNECTED[t], FI_MSG));
        struct fi_cq_tagged_entry entry;
        pthread_t thread;
        char in;
        OK(fi_recv(b.ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
        EQUAL(fi_cq_sread(b.cq, &entry, 1, NULL, 5), -FI_EAGAIN);
        OK(pthread_create(&thread, NULL, signal_soon, b.cq));
        EQUAL(fi_cq_sread(b.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
        OK(pthread_join(thread, NULL));
        OK(pthread_create(&thread, NULL, send_soon, &a));
        EQUAL(fi_cq_sread(b.cq, &entry, 1, NULL, -1), 1);
        CHECK(entry.op_context == &in && in == 'x');
        OK(pthread_join(thread, NULL));
        close_side(&a), close_side(&b);
    }
}

TEST(an_event_loop_misses_no_message) {
    for (size_t t = 0; t < COUNT(UNCONNECTED); t++) {
        struct side a = {0}, b = {0};
        open_pair(&a, &b, hints_for(UNCONNECTED[t], FI_MSG));
        int descriptor;
        OK(fi_control(&b.cq->fid, FI_GETWAIT, &descriptor));
        for (int i = 0; i < 50; i++) {
            int in = -1;
            struct fi_cq_tagged_entry entry;
            OK(fi_recv(b.ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, &in));
            POST(fi_trywait(b.fabric, &(struct fid *){&b.cq->fid}, 1));
            OK(fi_inject(a.ep, &i, sizeof i, a.peer));
            CHECK(is_readable(descriptor, PATIENCE_MS));
            while (fi_cq_read(b.cq, &entry, 1) == -FI_EAGAIN)
                if (fi_trywait(b.fabric, &(struct fid *){&b.cq->fid}, 1) == 0) CHECK(is_readable(descriptor, PATIENCE_MS));
            EQUAL(in, i);
        }
        close_side(&a), close_side(&b);
    }
}

TEST(a_wait_set_wakes_for_its_members) {
    struct side a = {0}, b = {.counted = FI_RECV};
    struct fi_info *info = first_offer(hints_for(FI_EP_RDM, FI_MSG));
    OK(fi_fabric(info->fabric_attr, &b.fabric, NULL));
    OK(fi_wait_open(b.fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &b.wait_set));
    fi_freeinfo(info);
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_MSG));
    char in = 0;
    OK(fi_recv(b.ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
    while (fi_wait(b.wait_set, 5) != -FI_ETIMEDOUT) {}
    pthread_t thread;
    OK(pthread_create(&thread, NULL, send_soon, &a));
    while (!in) OK(fi_wait(b.wait_set, PATIENCE_MS));
    next_entry(&b, &in);
    OK(pthread_join(thread, NULL));
    EQUAL(fi_close(&b.wait_set->fid), -FI_EBUSY);
    close_side(&a), close_side(&b);
}

TEST(a_poll_set_names_the_members_that_have_news) {
    struct side a = {0}, b = {.counted = FI_RECV};
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_MSG));
    struct fid_poll *set;
    OK(fi_poll_open(b.domain, &(struct fi_poll_attr){0}, &set));
    OK(fi_poll_add(set, &b.cq->fid, 0)), OK(fi_poll_add(set, &b.counter->fid, 0));
    EQUAL(fi_poll_add(set, &a.cq->fid, 0), -FI_EDOMAIN);
    void *contexts[2];
    char in;
    OK(fi_recv(b.ep, &in, 1, NULL, FI_ADDR_UNSPEC, &in));
    OK(fi_cntr_add(b.counter, 10));
    EQUAL(fi_poll(set, contexts, 2), 0);
    OK(fi_inject(a.ep, "x", 1, a.peer));
    OK(fi_cntr_wait(b.counter, 11, PATIENCE_MS));
    EQUAL(fi_poll(set, contexts, 2), 2);
    CHECK(contexts[0] == &b.cq && contexts[1] == &b.counter);
    EQUAL(fi_poll(set, contexts, 2), 1);
    next_entry(&b, &in);
    EQUAL(fi_poll(set, contexts, 2), 0);
    OK(fi_poll_del(set, &b.cq->fid, 0)), OK(fi_poll_del(set, &b.counter->fid, 0));
    CLOSE(set), close_side(&a), close_side(&b);
}
