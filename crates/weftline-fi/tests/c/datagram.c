// Unreliable datagrams. Loopback loses none of so few.
#include "common.h"

#include <netinet/in.h>
#include <unistd.h>

TEST(datagrams_keep_their_bounds_and_name_their_source) {
    struct side a = {.counted = FI_SEND}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_DGRAM, FI_MSG | FI_SOURCE));
    size_t most = a.info->ep_attr->max_msg_size;
    const size_t sizes[] = {0, 1, 1473, most};
    char *in = malloc(most);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t len = sizes[i];
        char *out = pattern(len, i);
        POST(fi_sendv(a.ep, (struct iovec[]){{out, len / 2}, {out + len / 2, len - len / 2}}, NULL, 2, a.peer, out));
        EQUAL(next_entry(&a, out).flags, FI_MSG | FI_SEND);
        OK(fi_recvv(b.ep, (struct iovec[]){{in, 7}, {in + 7, most - 7}}, NULL, 2, FI_ADDR_UNSPEC, in));
        struct fi_cq_tagged_entry entry;
        fi_addr_t source;
        EQUAL(RETRY(fi_cq_readfrom(b.cq, &entry, 1, &source)), 1);
        CHECK(entry.flags == (FI_MSG | FI_RECV) && entry.len == len && source == b.peer && has_pattern(in, len, i));
    }
    EQUAL(fi_cntr_read(a.counter), COUNT(sizes));
    EQUAL(fi_send(a.ep, pattern(most + 1, 0), most + 1, NULL, a.peer, NULL), -FI_EMSGSIZE);
    EQUAL(fi_tinject(a.ep, "x", 1, a.peer, 1), -FI_ENOSYS);
    EQUAL(fi_injectdata(a.ep, "x", 1, 1, a.peer), -FI_ENOSYS);

    OK(fi_recv(b.ep, in, 3, NULL, FI_ADDR_UNSPEC, in)), OK(fi_recv(b.ep, in, 3, NULL, FI_ADDR_UNSPEC, &b));
    POST(fi_inject(a.ep, "0123456789", 10, a.peer));
    struct fi_cq_err_entry error = next_error(&b, in, FI_ETRUNC);
    CHECK(error.len == 3 && error.olen == 7);
    OK(fi_cancel(&b.ep->fid, &b));
    next_error(&b, &b, FI_ECANCELED);
    close_side(&a), close_side(&b);
}

TEST(a_plain_socket_is_a_peer_and_wakes_no_one_until_a_receive_is_posted) {
    struct side a = {0};
    open_domain(&a, first_offer(hints_for(FI_EP_DGRAM, FI_MSG))), open_endpoint(&a);
    struct sockaddr_in name;
    OK(fi_getname(&a.ep->fid, &name, &(size_t){sizeof name}));
    int plain = socket(AF_INET, SOCK_DGRAM, 0), descriptor;
    OK(connect(plain, (struct sockaddr *)&name, sizeof name));
    OK(getsockname(plain, (struct sockaddr *)&name, &(socklen_t){sizeof name}));
    EQUAL(fi_av_insert(a.av, &name, 1, &a.peer, 0, NULL), 1);
    OK(fi_control(&a.cq->fid, FI_GETWAIT, &descriptor));
    char in[8];
    for (int i = 0; i < 2; i++) {
        EQUAL(send(plain, "ping", 5, 0), 5);
        OK(fi_trywait(a.fabric, &(struct fid *){&a.cq->fid}, 1));
        CHECK(!is_readable(descriptor, 5));
        OK(fi_recv(a.ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, in));
        CHECK(is_readable(descriptor, PATIENCE_MS) && next_entry(&a, in).len == 5 && !strcmp(in, "ping"));
    }
    POST(fi_inject(a.ep, "pong", 5, a.peer));
    CHECK(recv(plain, in, sizeof in, 0) == 5 && !strcmp(in, "pong"));
    close(plain), close_side(&a);
}
