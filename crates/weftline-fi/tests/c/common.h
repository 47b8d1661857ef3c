// The provider as a libfabric program sees it. `cargo xtask mpi --only provider` builds and runs these.
#pragma once
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define API FI_VERSION(1, 17)
#define COUNT(array) (sizeof(array) / sizeof *(array))
enum { PATIENCE_MS = 60000, LARGE = 700001 };

#define EQUAL(actual, expected) check_equal((long long)(actual), (long long)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(...) check_equal(__VA_ARGS__, 0, #__VA_ARGS__, __FILE__, __LINE__)
#define CLOSE(object) OK(fi_close(&(object)->fid))
// Repeats a call for as long as it is refused with -FI_EAGAIN, making progress in between.
#define RETRY(...)                                                                                 \
    ({                                                                                             \
        long outcome;                                                                              \
        while ((outcome = (__VA_ARGS__)) == -FI_EAGAIN) progress();                                \
        outcome;                                                                                   \
    })
#define POST(...) check_equal(RETRY(__VA_ARGS__), 0, #__VA_ARGS__, __FILE__, __LINE__)

// The tests of a group run when it is named on the command line.
#define GROUP_TEST(group, name)                                                                    \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_test(group, #name, name); }    \
    static void name(void)
#define TEST(name) GROUP_TEST("host", name)

void add_test(const char *group, const char *name, void (*run)(void));
void check_equal(long long actual, long long expected, const char *text, const char *file, int line);

// An endpoint with a fabric and a domain of its own. Set the first fields to change how it is opened.
struct side {
    enum fi_cq_format format;
    uint64_t bind_flags, counted;
    struct fid_wait *wait_set;

    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *counter;
    struct fid_eq *eq;
    struct fid_ep *ep;
    fi_addr_t peer;
};

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps);
// Frees the hints.
struct fi_info *first_offer(struct fi_info *hints);
void open_domain(struct side *side, struct fi_info *info);
void open_endpoint(struct side *side);
fi_addr_t introduce(struct side *to, struct side *other);
// Two sides that know each other. Frees the hints.
void open_pair(struct side *a, struct side *b, struct fi_info *hints);
void close_side(struct side *side);
// Drives every open side.
void progress(void);

struct fi_cq_tagged_entry next_entry(struct side *side, void *context);
struct fi_cq_err_entry next_error(struct side *side, void *context, int error);
// Returns once all that `from` has sent has reached `to`, whose queue must then be empty.
void expect_silence(struct side *from, struct side *to);
bool is_readable(int descriptor, int timeout_ms);

char *pattern(size_t len, int seed);
bool has_pattern(const void *bytes, size_t len, int seed);
