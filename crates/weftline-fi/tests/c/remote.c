// Remote reads, writes and atomics.
#include "common.h"

#define REMOTE (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct fid_mr *open_region(struct side *side, void *bytes, size_t len, uint64_t access, uint64_t key) {
    struct fid_mr *region;
    OK(fi_mr_reg(side->domain, bytes, len, access, 0, key, 0, &region, NULL));
    return region;
}

TEST(writes_and_reads_work_in_every_mode_of_registration) {
    const int modes[] = {0, FI_MR_VIRT_ADDR, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR | FI_MR_PROV_KEY,
                         FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED};
    for (size_t m = 0; m < COUNT(modes); m++) {
        struct side a = {.counted = FI_READ | FI_WRITE}, b = {0};
        struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA | FI_TAGGED);
        hints->domain_attr->mr_mode = modes[m];
        open_pair(&a, &b, hints);
        EQUAL(b.info->domain_attr->mr_mode, modes[m]);
        char *memory = calloc(LARGE + 8, 1), *out = pattern(LARGE, m), *in = calloc(LARGE, 1);
        struct fid_mr *region = open_region(&b, memory, LARGE + 8, REMOTE, 7);
        uint64_t key = fi_mr_key(region), base = modes[m] & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0;
        EQUAL(key == 7, !(modes[m] & FI_MR_PROV_KEY));

        POST(fi_writedata(a.ep, out, LARGE, NULL, 99, a.peer, base + 8, key, out));
        struct fi_cq_tagged_entry notice = next_entry(&b, NULL);
        EQUAL(notice.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        CHECK(notice.data == 99 && notice.len == LARGE && has_pattern(memory + 8, LARGE, m));
        EQUAL(next_entry(&a, out).flags, FI_RMA | FI_WRITE);
        POST(fi_readv(a.ep, (struct iovec[]){{in, 5}, {in + 5, LARGE - 5}}, NULL, 2, a.peer, base + 8, key, in));
        EQUAL(next_entry(&a, in).flags, FI_RMA | FI_READ);
        CHECK(has_pattern(in, LARGE, m));
        POST(fi_inject_write(a.ep, "8 bytes", 8, a.peer, base, key));
        OK(fi_cntr_wait(a.counter, 3, PATIENCE_MS));
        OK(strcmp(memory, "8 bytes"));
        expect_silence(&a, &b), expect_silence(&b, &a);
        EQUAL(fi_cntr_read(a.counter), 3);
        CLOSE(region), close_side(&a), close_side(&b);
        free(memory), free(out), free(in);
    }
}

TEST(a_target_counts_what_peers_do_to_it_and_to_each_region) {
    struct side a = {0}, b = {.counted = FI_REMOTE_READ};
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_RMA | FI_ATOMIC | FI_RMA_EVENT));
    char *memory = calloc(LARGE, 1), *out = pattern(LARGE, 1), other[8];
    struct fid_mr *region = open_region(&b, memory, LARGE, REMOTE, 1), *uncounted = open_region(&b, other, 8, REMOTE, 2);
    struct fid_cntr *changes;
    OK(fi_cntr_open(b.domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &changes, NULL));
    EQUAL(fi_mr_bind(region, &changes->fid, FI_REMOTE_READ), -FI_EBADFLAGS);
    OK(fi_mr_bind(region, &changes->fid, FI_REMOTE_WRITE));
    EQUAL(fi_mr_bind(region, &changes->fid, FI_REMOTE_WRITE), -FI_EINVAL);
    uint64_t one = 1, old;
    // More than once, since a peer could otherwise go round the processor once it has used a key.
    for (uint64_t round = 0; round < 3; round++) {
        POST(fi_write(a.ep, out, LARGE, NULL, a.peer, 0, 1, &a));
        next_entry(&a, &a);
        EQUAL(fi_cntr_read(changes), 4 * round + 1);
        CHECK(has_pattern(memory, LARGE, 1));
        POST(fi_writedata(a.ep, out, 8, NULL, 5, a.peer, 0, 1, &a));
        next_entry(&a, &a), next_entry(&b, NULL);
        POST(fi_atomic(a.ep, &one, 1, NULL, a.peer, 0, 1, FI_UINT64, FI_SUM, &a));
        next_entry(&a, &a);
        for (enum fi_op op = FI_SUM; op <= FI_ATOMIC_READ; op += FI_ATOMIC_READ - FI_SUM) {
            POST(fi_fetch_atomic(a.ep, &one, 1, NULL, &old, NULL, a.peer, 0, 1, FI_UINT64, op, &a));
            next_entry(&a, &a);
        }
        POST(fi_read(a.ep, &old, 8, NULL, a.peer, 0, 1, &a));
        next_entry(&a, &a);
        POST(fi_write(a.ep, out, 8, NULL, a.peer, 0, 2, &a));
        next_entry(&a, &a);
        POST(fi_write(a.ep, out, 8, NULL, a.peer, LARGE, 1, &a));
        next_error(&a, &a, FI_EACCES);
        EQUAL(fi_cntr_read(changes), 4 * round + 4);
        EQUAL(fi_cntr_read(b.counter), 3 * round + 3);
    }

    // A sleeper wakes, though the counter is bound to no endpoint.
    int descriptor;
    OK(fi_control(&changes->fid, FI_GETWAIT, &descriptor));
    while (fi_trywait(b.fabric, (struct fid *[]){&changes->fid}, 1) == -FI_EAGAIN) fi_cntr_read(changes);
    POST(fi_inject_write(a.ep, "8 bytes", 8, a.peer, 0, 1));
    CHECK(is_readable(descriptor, PATIENCE_MS));
    OK(fi_cntr_wait(changes, 13, PATIENCE_MS));
    OK(strcmp(memory, "8 bytes"));
    EQUAL(fi_close(&changes->fid), -FI_EBUSY);
    CLOSE(region), CLOSE(uncounted), CLOSE(changes), close_side(&a), close_side(&b);
    free(memory), free(out);
}

TEST(a_forbidden_access_fails_and_changes_nothing) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_RMA));
    char memory[16] = "untouched", in[16];
    struct fid_mr *region = open_region(&b, memory, sizeof memory, FI_REMOTE_READ, 1), *twin;
    EQUAL(fi_mr_reg(b.domain, in, sizeof in, REMOTE, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
    EQUAL(fi_mr_reg(b.domain, NULL, UINTPTR_MAX, REMOTE, 0, 2, 0, &twin, NULL), -FI_EINVAL);
    POST(fi_write(a.ep, "x", 1, NULL, a.peer, 0, 1, in));
    next_error(&a, in, FI_EACCES);
    POST(fi_read(a.ep, in, 16, NULL, a.peer, 1, 1, in));
    next_error(&a, in, FI_EACCES);
    POST(fi_read(a.ep, in, 16, NULL, a.peer, 0, 1, in));
    next_entry(&a, in);
    OK(strcmp(in, "untouched"));
    CLOSE(region);
    POST(fi_read(a.ep, in, 16, NULL, a.peer, 0, 1, in));
    next_error(&a, in, FI_EKEYREJECTED);
    close_side(&a), close_side(&b);
}

// Fetches and applies `op` on three elements, and checks each against `expression` of `old` and `operand`.
#define CHECK_ATOMIC(type, datatype, op, expression)                                               \
    do {                                                                                           \
        type before[] = {6, 0, (type)-3}, operands[] = {3, 5, 2}, fetched[3], *target = (type *)memory; \
        memcpy(memory, before, sizeof before);                                                     \
        POST(fi_fetch_atomic(a.ep, operands, 3, NULL, fetched, NULL, a.peer, 0, 1, datatype, op, &a)); \
        EQUAL(next_entry(&a, &a).flags, FI_ATOMIC | FI_READ);                                      \
        for (int i = 0; i < 3; i++) {                                                              \
            type old = before[i], operand = operands[i];                                           \
            (void)operand;                                                                         \
            CHECK(fetched[i] == old && target[i] == (type)(expression));                           \
        }                                                                                          \
    } while (0)
#define CHECK_NUMBER(type, datatype)                                                               \
    CHECK_ATOMIC(type, datatype, FI_SUM, old + operand);                                           \
    CHECK_ATOMIC(type, datatype, FI_PROD, old * operand);                                          \
    CHECK_ATOMIC(type, datatype, FI_MIN, operand < old ? operand : old);                           \
    CHECK_ATOMIC(type, datatype, FI_MAX, operand > old ? operand : old);                           \
    CHECK_ATOMIC(type, datatype, FI_ATOMIC_WRITE, operand);                                        \
    CHECK_ATOMIC(type, datatype, FI_ATOMIC_READ, old)
#define CHECK_INTEGER(type, datatype)                                                              \
    CHECK_NUMBER(type, datatype);                                                                  \
    CHECK_ATOMIC(type, datatype, FI_LOR, old || operand);                                          \
    CHECK_ATOMIC(type, datatype, FI_LAND, old && operand);                                         \
    CHECK_ATOMIC(type, datatype, FI_LXOR, !old != !operand);                                       \
    CHECK_ATOMIC(type, datatype, FI_BOR, old | operand);                                           \
    CHECK_ATOMIC(type, datatype, FI_BAND, old & operand);                                          \
    CHECK_ATOMIC(type, datatype, FI_BXOR, old ^ operand)

TEST(atomics_compute_what_c_does) {
    struct side a = {0}, b = {0};
    open_pair(&a, &b, hints_for(FI_EP_RDM, FI_ATOMIC));
    int64_t *memory = calloc(3, sizeof *memory);
    struct fid_mr *region = open_region(&b, memory, 3 * sizeof *memory, REMOTE, 1);
    CHECK_INTEGER(int8_t, FI_INT8);
    CHECK_INTEGER(uint8_t, FI_UINT8);
    CHECK_INTEGER(int16_t, FI_INT16);
    CHECK_INTEGER(uint16_t, FI_UINT16);
    CHECK_INTEGER(int32_t, FI_INT32);
    CHECK_INTEGER(uint32_t, FI_UINT32);
    CHECK_INTEGER(int64_t, FI_INT64);
    CHECK_INTEGER(uint64_t, FI_UINT64);
    CHECK_NUMBER(float, FI_FLOAT);
    CHECK_NUMBER(double, FI_DOUBLE);

    // The compared value is below, equal to and above the target's 5.
    const struct { enum fi_op op; int64_t after[3]; } swaps[] = {
        {FI_CSWAP, {5, 9, 5}},    {FI_CSWAP_NE, {9, 5, 9}}, {FI_CSWAP_LE, {9, 9, 5}}, {FI_CSWAP_LT, {9, 5, 5}},
        {FI_CSWAP_GE, {5, 9, 9}}, {FI_CSWAP_GT, {5, 5, 9}}, {FI_MSWAP, {1, 1, 1}},
    };
    for (size_t i = 0; i < COUNT(swaps); i++) {
        int64_t operands[] = {9, 9, 9}, compared[] = {4, 5, 6}, fetched[3];
        memory[0] = memory[1] = memory[2] = 5;
        POST(fi_compare_atomic(a.ep, operands, 3, NULL, compared, NULL, fetched, NULL, a.peer, 0, 1, FI_INT64, swaps[i].op, &a));
        next_entry(&a, &a);
        CHECK(fetched[2] == 5 && !memcmp(memory, swaps[i].after, sizeof fetched));
    }
    size_t most;
    OK(fi_atomicvalid(a.ep, FI_DOUBLE, FI_SUM, &most));
    EQUAL(fi_atomic(a.ep, calloc(most + 1, 8), most + 1, NULL, a.peer, 0, 1, FI_DOUBLE, FI_SUM, NULL), -FI_EMSGSIZE);
    EQUAL(fi_atomicvalid(a.ep, FI_DOUBLE, FI_BOR, &most), -FI_EOPNOTSUPP);
    EQUAL(fi_atomicvalid(a.ep, FI_LONG_DOUBLE, FI_SUM, &most), -FI_EOPNOTSUPP);
    CLOSE(region), close_side(&a), close_side(&b);
}

TEST(a_send_never_passes_a_write_when_that_order_was_asked_for) {
    struct side a = {.bind_flags = FI_SELECTIVE_COMPLETION}, b = {0};
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA | FI_TAGGED);
    hints->tx_attr->msg_order = FI_ORDER_SAW;
    open_pair(&a, &b, hints);
    char *memory = calloc(LARGE, 1), *out = pattern(LARGE, 3);
    struct fid_mr *region = open_region(&b, memory, LARGE, REMOTE, 1);
    POST(fi_write(a.ep, out, LARGE, NULL, a.peer, 0, 1, NULL));
    expect_silence(&a, &b);
    CHECK(has_pattern(memory, LARGE, 3));
    CLOSE(region), close_side(&a), close_side(&b);
}
