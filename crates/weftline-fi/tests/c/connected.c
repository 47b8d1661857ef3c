// Connected endpoints, passive endpoints and event queues.
#include "common.h"

struct event {
    struct fi_eq_cm_entry entry;
    char data[256];
};

struct server {
    struct side side;
    struct fid_pep *pep;
    char name[FI_NAME_MAX];
};

static void open_with_events(struct side *side, struct fi_info *info) {
    open_domain(side, info);
    OK(fi_eq_open(side->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &side->eq, NULL));
}

// With a `node` the names are socket addresses, and without one Weftline's own.
static void start(struct server *server, struct side *client, const char *node) {
    struct fi_info *hints = hints_for(FI_EP_MSG, FI_MSG | FI_RMA), *info;
    OK(fi_getinfo(API, node, NULL, node ? FI_SOURCE : 0, hints, &info));
    fi_freeinfo(hints);
    open_with_events(&server->side, info);
    OK(fi_passive_ep(server->side.fabric, info, &server->pep, NULL));
    OK(fi_pep_bind(server->pep, &server->side.eq->fid, 0)), OK(fi_listen(server->pep));
    OK(fi_getname(&server->pep->fid, server->name, &(size_t){sizeof server->name}));
    open_with_events(client, fi_dupinfo(info)), open_endpoint(client);
}

// Returns the length of the connection data.
static size_t next_event(struct side *side, uint32_t expected, struct event *event) {
    uint32_t kind;
    long len = RETRY(fi_eq_read(side->eq, &kind, event, sizeof *event, 0));
    CHECK(len >= (long)sizeof event->entry);
    EQUAL(kind, expected);
    return len - sizeof event->entry;
}

static struct fi_eq_err_entry next_refusal(struct side *side) {
    struct fi_eq_err_entry error = {0};
    EQUAL(RETRY(fi_eq_read(side->eq, &(uint32_t){0}, &(struct event){0}, sizeof(struct event), 0)), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(side->eq, &error, 0), sizeof error);
    EQUAL(error.err, FI_ECONNREFUSED);
    return error;
}

static void connect_exchange_and_shut_down(const char *node) {
    struct server server = {0};
    struct side client = {0}, *accepted = &server.side;
    struct event event;
    start(&server, &client, node);
    EQUAL(fi_inject(client.ep, "x", 1, 0), -FI_ENOTCONN);
    OK(fi_connect(client.ep, server.name, "knock", 5));
    CHECK(next_event(accepted, FI_CONNREQ, &event) == 5 && !memcmp(event.data, "knock", 5));
    fi_freeinfo(accepted->info);
    accepted->info = event.entry.info;
    open_endpoint(accepted);
    char *out = pattern(LARGE, 1), *in = malloc(LARGE), last[5];
    OK(fi_recv(accepted->ep, in, LARGE, NULL, 0, in));
    OK(fi_accept(accepted->ep, "come in", 7));
    next_event(accepted, FI_CONNECTED, &event);
    EQUAL(fi_eq_sread(client.eq, &(uint32_t){0}, &event, sizeof event, PATIENCE_MS, 0), sizeof event.entry + 7);
    CHECK(event.entry.fid == &client.ep->fid && !memcmp(event.data, "come in", 7));
    CLOSE(server.pep);

    POST(fi_send(client.ep, out, LARGE, NULL, 0, out));
    CHECK(next_entry(accepted, in).len == LARGE && has_pattern(in, LARGE, 1));
    next_entry(&client, out);
    struct fid_mr *region;
    OK(fi_mr_reg(client.domain, out, LARGE, FI_REMOTE_READ, 0, 3, 0, &region, NULL));
    POST(fi_read(accepted->ep, memset(in, 0, LARGE), LARGE, NULL, 0, 0, 3, in));
    next_entry(accepted, in);
    CHECK(has_pattern(in, LARGE, 1));
    CLOSE(region);

    OK(fi_recv(accepted->ep, last, 5, NULL, 0, last));
    POST(fi_inject(client.ep, "last", 5, 0));
    OK(fi_shutdown(client.ep, 0));
    next_event(accepted, FI_SHUTDOWN, &event);
    CHECK(next_entry(accepted, last).len == 5 && !strcmp(last, "last"));
    close_side(&client), close_side(accepted);
}

TEST(a_connection_by_native_name) { connect_exchange_and_shut_down(NULL); }

// A host and a port are reached by TCP, whichever link then carries the traffic.
TEST(a_connection_by_host_and_port) { connect_exchange_and_shut_down("127.0.0.1"); }

TEST(a_rejection_carries_its_data) {
    struct server server = {0};
    struct side client = {0};
    struct event event;
    start(&server, &client, NULL);
    OK(fi_connect(client.ep, server.name, NULL, 0));
    next_event(&server.side, FI_CONNREQ, &event);
    OK(fi_reject(server.pep, event.entry.info->handle, "full", 5));
    fi_freeinfo(event.entry.info);
    struct fi_eq_err_entry error = next_refusal(&client);
    CHECK(error.err_data_size == 5 && !strcmp(error.err_data, "full"));
    CLOSE(server.pep), close_side(&client), close_side(&server.side);
}

TEST(a_port_where_no_one_listens_refuses) {
    struct server server = {0};
    struct side client = {0};
    start(&server, &client, "127.0.0.1");
    CLOSE(server.pep);
    OK(fi_connect(client.ep, server.name, NULL, 0));
    next_refusal(&client);
    close_side(&client), close_side(&server.side);
}
