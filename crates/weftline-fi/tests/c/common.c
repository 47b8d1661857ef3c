// Usage: provider_test LIBFABRIC_MAJOR GROUP [WORD]
#include "common.h"

#include <poll.h>
#include <sched.h>
#include <unistd.h>

static struct { const char *group, *name; void (*run)(void); } tests[128];
static size_t test_count;
static struct side *open_sides[8];

void add_test(const char *group, const char *name, void (*run)(void)) {
    CHECK(test_count < COUNT(tests));
    tests[test_count].group = group, tests[test_count].name = name, tests[test_count++].run = run;
}

void check_equal(long long actual, long long expected, const char *text, const char *file, int line) {
    if (actual == expected) return;
    printf("%s:%d: %s is %lld, not %lld\n", file, line, text, actual, expected);
    _exit(1);
}

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps) {
    struct fi_info *hints = fi_allocinfo();
    hints->ep_attr->type = type, hints->caps = caps;
    hints->fabric_attr->prov_name = strdup("weftline");
    return hints;
}

struct fi_info *first_offer(struct fi_info *hints) {
    struct fi_info *info;
    OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
    fi_freeinfo(hints);
    return info;
}

void open_domain(struct side *side, struct fi_info *info) {
    side->info = info;
    if (!side->fabric) OK(fi_fabric(info->fabric_attr, &side->fabric, NULL));
    OK(fi_domain(side->fabric, info, &side->domain, NULL));
    enum fi_wait_obj wait = side->wait_set ? FI_WAIT_SET : FI_WAIT_FD;
    struct fi_cq_attr queue = {.size = 2, .format = side->format ?: FI_CQ_FORMAT_TAGGED, .wait_obj = wait, .wait_set = side->wait_set};
    OK(fi_cq_open(side->domain, &queue, &side->cq, &side->cq));
    OK(fi_cntr_open(side->domain, &(struct fi_cntr_attr){.wait_obj = wait, .wait_set = side->wait_set}, &side->counter, &side->counter));
    OK(fi_av_open(side->domain, &(struct fi_av_attr){.type = info->domain_attr->av_type}, &side->av, NULL));
    size_t slot = 0;
    while (open_sides[slot]) CHECK(++slot < COUNT(open_sides));
    open_sides[slot] = side;
}

void open_endpoint(struct side *side) {
    OK(fi_endpoint(side->domain, side->info, &side->ep, side));
    OK(fi_ep_bind(side->ep, side->eq ? &side->eq->fid : &side->av->fid, 0));
    OK(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV | side->bind_flags));
    if (side->counted) OK(fi_ep_bind(side->ep, &side->counter->fid, side->counted));
    OK(fi_enable(side->ep));
}

fi_addr_t introduce(struct side *to, struct side *other) {
    char name[FI_NAME_MAX];
    size_t len = sizeof name;
    fi_addr_t address;
    OK(fi_getname(&other->ep->fid, name, &len));
    EQUAL(fi_av_insert(to->av, name, 1, &address, 0, NULL), 1);
    return address;
}

void open_pair(struct side *a, struct side *b, struct fi_info *hints) {
    struct fi_info *info = first_offer(hints);
    open_domain(a, fi_dupinfo(info)), open_domain(b, info);
    open_endpoint(a), open_endpoint(b);
    a->peer = introduce(a, b), b->peer = introduce(b, a);
}

void close_side(struct side *side) {
    for (size_t slot = 0; slot < COUNT(open_sides); slot++)
        if (open_sides[slot] == side) open_sides[slot] = NULL;
    if (side->ep) CLOSE(side->ep);
    if (side->eq) CLOSE(side->eq);
    CLOSE(side->av), CLOSE(side->counter), CLOSE(side->cq), CLOSE(side->domain);
    if (side->wait_set) CLOSE(side->wait_set);
    CLOSE(side->fabric);
    fi_freeinfo(side->info);
}

void progress(void) {
    for (size_t slot = 0; slot < COUNT(open_sides); slot++)
        if (open_sides[slot]) fi_cq_read(open_sides[slot]->cq, NULL, 0);
    sched_yield();
}

struct fi_cq_tagged_entry next_entry(struct side *side, void *context) {
    struct fi_cq_tagged_entry entry = {0};
    EQUAL(RETRY(fi_cq_read(side->cq, &entry, 1)), 1);
    EQUAL(entry.op_context, context);
    return entry;
}

struct fi_cq_err_entry next_error(struct side *side, void *context, int error) {
    struct fi_cq_err_entry entry = {0};
    EQUAL(RETRY(fi_cq_read(side->cq, &entry, 1)), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(side->cq, &entry, 0), 1);
    EQUAL(entry.op_context, context);
    EQUAL(entry.err, error);
    return entry;
}

void expect_silence(struct side *from, struct side *to) {
    int marker;
    struct fi_msg_tagged message = {.addr = FI_ADDR_UNSPEC, .tag = 0x511e9ce, .context = &marker};
    OK(fi_trecvmsg(to->ep, &message, FI_COMPLETION));
    POST(fi_tinject(from->ep, NULL, 0, from->peer, message.tag));
    next_entry(to, &marker);
    EQUAL(fi_cq_read(to->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
}

bool is_readable(int descriptor, int timeout_ms) {
    return poll(&(struct pollfd){.fd = descriptor, .events = POLLIN}, 1, timeout_ms) == 1;
}

static char byte_at(size_t i, int seed) { return (char)((i + seed * 7919u) * 2654435761u >> 24); }

char *pattern(size_t len, int seed) {
    char *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

bool has_pattern(const void *bytes, size_t len, int seed) {
    for (size_t i = 0; i < len; i++)
        if (((const char *)bytes)[i] != byte_at(i, seed)) return false;
    return true;
}

int main(int argc, char **argv) {
    setbuf(stdout, NULL);
    CHECK(argc >= 3);
    EQUAL(FI_MAJOR(fi_version()), atoi(argv[1]));
    int passed = 0;
    for (size_t i = 0; i < test_count; i++) {
        if (strcmp(tests[i].group, argv[2]) || (argc > 3 && !strstr(tests[i].name, argv[3]))) continue;
        printf("%s\n", tests[i].name);
        alarm(2 * PATIENCE_MS / 1000);
        tests[i].run();
        passed++;
    }
    CHECK(passed > 0);
    printf("passed %d\n", passed);
}
