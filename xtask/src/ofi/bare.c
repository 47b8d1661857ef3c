/* The least that a program must do to move messages through a provider of libfabric's.
 *
 * bare PROVIDER CORE CORE prints the nanoseconds of half a round trip of 8 bytes, and the megabytes a second of a
 * stream of 1 MiB messages, between two processes on loopback. The last word of each trip and window is checked.
 *
 * Before libfabric 1.18, tcp moves a message of over 16 KiB by a read, and crashes if its connection ends meanwhile.
 * There a third figure is for the same stream in pieces of that size, which is the best that is safe. */
#define _GNU_SOURCE
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LONG = 1 << 20, PIECE = 16 << 10, WINDOW = 64, TRIPS = 20000, WINDOWS = 8 };
#define OK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), exit(1)) : (void)0)

static struct fid_ep *ep;
static struct fid_cq *cq;
static fi_addr_t peer;
static long pending;

static void poll_queue(void) {
    struct fi_cq_entry entries[WINDOW];
    ssize_t count = fi_cq_read(cq, entries, WINDOW);
    OK(count < 0 && count != -FI_EAGAIN);
    if (count > 0) pending -= count;
}

static void settle(void) {
    while (pending) poll_queue();
}

#define POST(call) \
    for (ssize_t status; (status = (call)); poll_queue()) OK(status != -FI_EAGAIN)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void give(long word) { POST(fi_inject(ep, &word, sizeof word, peer)); }

static void take(long expected) {
    long word;
    POST(fi_recv(ep, &word, sizeof word, NULL, FI_ADDR_UNSPEC, NULL));
    pending++, settle();
    OK(word != expected);
}

static double latency(int leads) {
    double start = now();
    for (long trip = 0; trip < TRIPS; trip++) leads ? (give(trip), take(trip)) : (take(trip), give(trip));
    return (now() - start) / TRIPS / 2;
}

/* As in `weftline bench` and the OSU benchmarks, the messages of one window share a buffer. */
static double bandwidth(int leads, char *buffer, long piece) {
    double start = now();
    for (long turn = 0; turn < WINDOWS; turn++) {
        if (leads) memcpy(buffer + LONG - 8, &turn, 8);
        for (long done = 0; done < WINDOW * LONG; done += piece, pending++) {
            char *start = buffer + done % LONG;
            while (pending >= 4 * WINDOW) poll_queue();
            POST(leads ? fi_send(ep, start, piece, NULL, peer, NULL) : fi_recv(ep, start, piece, NULL, FI_ADDR_UNSPEC, NULL));
        }
        settle();
        OK(memcmp(buffer + LONG - 8, &turn, 8));
        leads ? take(turn) : give(turn);
    }
    return 1e3 * WINDOWS * WINDOW * LONG / (now() - start);
}

int main(int count, char **words) {
    int pair[2];
    OK(count != 4 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
    int leads = fork() > 0;
    cpu_set_t core = {0};
    CPU_SET(atoi(words[3 - leads]), &core);
    OK(sched_setaffinity(0, sizeof core, &core));
    alarm(120);

    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    hints->caps = FI_MSG, hints->ep_attr->type = FI_EP_RDM, hints->fabric_attr->prov_name = words[1];
    hints->domain_attr->threading = FI_THREAD_DOMAIN, hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    OK(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL) || fi_endpoint(domain, info, &ep, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0) || fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV) || fi_enable(ep));
    char name[256], *buffer = memset(aligned_alloc(4096, LONG), 1, LONG);
    size_t len = sizeof name;
    OK(fi_getname(&ep->fid, name, &len) || write(pair[leads], name, len) < 0 || read(pair[leads], name, sizeof name) <= 0);
    OK(fi_av_insert(av, name, 1, &peer, 0, NULL) != 1);

    /* The first of each connects, and touches the pages. */
    latency(leads), bandwidth(leads, buffer, LONG);
    double nanoseconds = latency(leads), megabytes = bandwidth(leads, buffer, LONG);
    int reads_crash = fi_version() < FI_VERSION(1, 18) && !strncmp(words[1], "tcp", 3);
    double safely = reads_crash ? bandwidth(leads, buffer, PIECE) : 0;
    if (leads) printf(reads_crash ? "%.0f %.0f %.0f\n" : "%.0f %.0f\n", nanoseconds, megabytes, safely), OK(write(pair[leads], "", 1) < 0), wait(NULL);
    while (!leads && recv(pair[leads], name, 1, MSG_DONTWAIT) < 0) poll_queue();
    return 0;
}
