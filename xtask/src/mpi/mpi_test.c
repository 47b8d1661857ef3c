// What an ordinary MPI program does, with every result checked. Runs with any even number of ranks.
// Usage: mpi_test [single|threads|endure]
//
// The first two modes take different paths through the provider: the first has no locks. The third
// repeats one round of traffic, while someone else breaks the links.
// Rank 0 ends by printing how many bytes the ranks sent in the plain point-to-point test, which
// the provider's counters must cover.
#include <mpi.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "rank %d: %s:%d: %s\n", rank, __func__, __LINE__, #condition);         \
            MPI_Abort(MPI_COMM_WORLD, 1);                                                          \
        }                                                                                          \
    } while (0)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define WORLD MPI_COMM_WORLD

// Open MPI 4.1's osc/rdma follows a null pointer when a rank's compare-and-swap targets that rank.
#if defined(OMPI_MAJOR_VERSION) && OMPI_MAJOR_VERSION < 5
enum { SWAPS_WITH_ITSELF = 0 };
#else
enum { SWAPS_WITH_ITSELF = 1 };
#endif

static int rank, ranks, left, right, partner;
static long bytes_sent;

static uint8_t byte_at(size_t i, int seed) { return (uint8_t)((i + seed * 7919u) * 2654435761u >> 24); }

static uint8_t *pattern(size_t len, int seed) {
    uint8_t *bytes = malloc(len + 1);
    for (size_t i = 0; i < len; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

static int has_pattern(const uint8_t *bytes, size_t len, int seed) {
    for (size_t i = 0; i < len; i++)
        if (bytes[i] != byte_at(i, seed)) return 0;
    return 1;
}

static int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static void every_size_goes_round_the_ring(void) {
    static const int sizes[] = {0, 1, 8, 33, 1000, 8191, 8192, 8193, 65536, 300001, (4 << 20) + 3};
    for (int i = 0; i < COUNT(sizes); i++) {
        int len = sizes[i];
        uint8_t *out = pattern(len, rank + i), *in = calloc(len + 1, 1);
        MPI_Status status;
        MPI_Sendrecv(out, len, MPI_BYTE, right, i, in, len + 1, MPI_BYTE, left, i, WORLD, &status);
        CHECK(count_of(&status, MPI_BYTE) == len && has_pattern(in, len, left + i) && in[len] == 0);
        bytes_sent += len;
        MPI_Sendrecv(out, len, MPI_BYTE, rank, i, in, len, MPI_BYTE, rank, i, WORLD, &status);
        CHECK(has_pattern(in, len, rank + i));
        free(out), free(in);
    }
}

static void unexpected_messages_keep_their_order(void) {
    enum { MESSAGES = 500, LARGE = 40000 };
    uint8_t *out[MESSAGES], *in = malloc(LARGE);
    MPI_Request requests[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        int len = i % 50 ? i : LARGE;
        MPI_Isend(out[i] = pattern(len, i), len, MPI_BYTE, right, i % 3, WORLD, &requests[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        MPI_Recv(in, LARGE, MPI_BYTE, left, i % 2 ? MPI_ANY_TAG : i % 3, WORLD, &status);
        int len = count_of(&status, MPI_BYTE);
        CHECK(status.MPI_TAG == i % 3 && len == (i % 50 ? i : LARGE) && has_pattern(in, len, i));
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++) free(out[i]);
    free(in);
}

static void wildcards_report_source_and_tag(void) {
    enum { EACH = 20 };
    if (rank != 0) {
        for (int i = 0; i < EACH; i++) MPI_Send(&(int){rank * 1000 + i}, 1, MPI_INT, 0, i, WORLD);
        return;
    }
    int *next = calloc(ranks, sizeof *next);
    for (int i = 0; i < EACH * (ranks - 1); i++) {
        int value;
        MPI_Status status;
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == next[status.MPI_SOURCE]++);
        CHECK(value == status.MPI_SOURCE * 1000 + status.MPI_TAG);
    }
    free(next);
}

// A receive that names its sender may end within its call, and in MPICH one from anyone must not.
static void messages_that_have_come_reach_named_and_wildcard_receives(void) {
    for (int i = 0; i < 40; i++) {
        int value = -1;
        MPI_Status status;
        MPI_Request request;
        MPI_Isend(&i, 1, MPI_INT, partner, 77, WORLD, &request);
        if (i & 2) MPI_Probe(partner, 77, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(&value, 1, MPI_INT, i & 1 ? MPI_ANY_SOURCE : partner, i & 4 ? MPI_ANY_TAG : 77, WORLD, &status);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(value == i && status.MPI_SOURCE == partner && status.MPI_TAG == 77);
        CHECK(count_of(&status, MPI_INT) == 1);
    }
}

static void a_synchronous_send_waits_for_its_receive(void) {
    int value = 0, done;
    MPI_Request request;
    MPI_Issend(&rank, 1, MPI_INT, partner, 1, WORLD, &request);
    MPI_Probe(partner, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(&value, 1, MPI_INT, partner, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(value == partner);
}

static void a_matched_probe_reserves_its_message(void) {
    for (int len = 10; len <= 1000000; len *= 100) {
        uint8_t *out = pattern(len, rank), *in = malloc(len);
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        int found;
        MPI_Isend(out, len, MPI_BYTE, right, len, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, len, WORLD, &message, &status);
        CHECK(status.MPI_SOURCE == left && count_of(&status, MPI_BYTE) == len);
        MPI_Iprobe(MPI_ANY_SOURCE, len, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        MPI_Mrecv(in, len, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, left));
        free(out), free(in);
    }
}

static void a_receive_can_be_cancelled(void) {
    int value, cancelled;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, left, 99, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

static void truncation_is_an_error_that_the_job_survives(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int len = 100; len <= 100000; len *= 1000) {
        uint8_t *out = pattern(len, rank), *in = calloc(len, 1);
        MPI_Request request;
        int class;
        MPI_Isend(out, len, MPI_BYTE, right, 4, WORLD, &request);
        MPI_Error_class(MPI_Recv(in, len / 2, MPI_BYTE, left, 4, WORLD, MPI_STATUS_IGNORE), &class);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(class == MPI_ERR_TRUNCATE);
        for (int i = len / 2; i < len; i++) CHECK(in[i] == 0);
        free(out), free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void derived_datatypes_land_in_place(void) {
    // A few long blocks travel as a list of pieces; many short ones are packed.
    static const struct { int blocks, len; } shapes[] = {{3, 5}, {3, 20000}, {5000, 3}};
    for (int s = 0; s < COUNT(shapes); s++) {
        int blocks = shapes[s].blocks, len = shapes[s].len;
        MPI_Datatype sparse, sparser;
        MPI_Type_vector(blocks, len, 2 * len, MPI_INT, &sparse);
        MPI_Type_vector(blocks, len, 3 * len, MPI_INT, &sparser);
        MPI_Type_commit(&sparse), MPI_Type_commit(&sparser);
        int *out = malloc(2 * blocks * len * sizeof *out), *in = calloc(3 * blocks * len, sizeof *in);
        for (int i = 0; i < 2 * blocks * len; i++) out[i] = i + rank + 1;
        MPI_Sendrecv(out, 1, sparse, right, 5, in, 1, sparser, left, 5, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < 3 * blocks * len; i++) {
            int block = i / (3 * len), within = i % (3 * len);
            CHECK(in[i] == (within < len ? block * 2 * len + within + left + 1 : 0));
        }
        MPI_Type_free(&sparse), MPI_Type_free(&sparser);
        free(out), free(in);
    }
}

static void collectives_agree(void) {
    for (int count = 1; count <= 40000; count *= 200) {
        long *out = malloc(ranks * count * sizeof *out), *in = malloc(ranks * count * sizeof *in);
        for (int i = 0; i < ranks * count; i++) out[i] = (long)i * ranks + rank;
        long rank_sum = (long)ranks * (ranks - 1) / 2;

        MPI_Allreduce(out, in, count, MPI_LONG, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK(in[i] == (long)i * ranks * ranks + rank_sum);
        MPI_Alltoall(out, count, MPI_LONG, in, count, MPI_LONG, WORLD);
        for (int i = 0; i < ranks * count; i++) CHECK(in[i] == (long)(rank * count + i % count) * ranks + i / count);
        MPI_Request request;
        MPI_Iallgather(out, count, MPI_LONG, in, count, MPI_LONG, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < ranks * count; i++) CHECK(in[i] == (long)(i % count) * ranks + i / count);
        MPI_Bcast(out, count, MPI_LONG, ranks - 1, WORLD);
        for (int i = 0; i < count; i++) CHECK(out[i] == (long)i * ranks + ranks - 1);
        free(out), free(in);
    }
    MPI_Comm half;
    int highest;
    MPI_Comm_split(WORLD, rank % 2, rank, &half);
    MPI_Allreduce(&rank, &highest, 1, MPI_INT, MPI_MAX, half);
    CHECK(highest == ranks - 2 + rank % 2);
    MPI_Comm_free(&half);
}

static void windows_take_puts_and_gets(void) {
    enum { LEN = 1 << 20 };
    uint8_t *memory = calloc(LEN, 1), *out = pattern(LEN, rank), *in = calloc(LEN, 1);
    MPI_Win window;
    MPI_Win_create(memory, LEN, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, 5, MPI_BYTE, right, 0, 5, MPI_BYTE, window);
    MPI_Put(out + 5, LEN - 5, MPI_BYTE, right, 5, LEN - 5, MPI_BYTE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    CHECK(has_pattern(memory, LEN, left));
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
    MPI_Get(in, 9, MPI_BYTE, right, 0, 9, MPI_BYTE, window);
    MPI_Get(in + 9, LEN - 9, MPI_BYTE, right, 9, LEN - 9, MPI_BYTE, window);
    MPI_Win_unlock(right, window);
    CHECK(has_pattern(in, LEN, rank));
    MPI_Win_free(&window);
    free(memory), free(out), free(in);
}

static void window_atomics_lose_no_update(void) {
    enum { TIMES = 25, REALS = 3000 };
    struct shared { int64_t tickets, owner, guarded; int32_t highest, bits; double reals[REALS]; };
    struct shared *memory = calloc(1, sizeof *memory);
#define AT(field) offsetof(struct shared, field)
    MPI_Win window;
    MPI_Win_create(memory, sizeof *memory, 1, MPI_INFO_NULL, WORLD, &window);

    int64_t one = 1, ticket, ticket_sum = 0, nobody = 0, me = rank + 1, owner = -1;
    int32_t bit = 1 << rank % 31;
    static double halves[REALS];
    for (int i = 0; i < REALS; i++) halves[i] = i + 0.5;
    MPI_Win_lock_all(0, window);
    for (int i = 0; i < TIMES; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, AT(tickets), MPI_SUM, window);
        MPI_Win_flush(0, window);
        ticket_sum += ticket;
    }
    if (rank != 0 || SWAPS_WITH_ITSELF) MPI_Compare_and_swap(&me, &nobody, &owner, MPI_INT64_T, 0, AT(owner), window);
    MPI_Accumulate(&rank, 1, MPI_INT32_T, 0, AT(highest), 1, MPI_INT32_T, MPI_MAX, window);
    MPI_Accumulate(&bit, 1, MPI_INT32_T, 0, AT(bits), 1, MPI_INT32_T, MPI_BOR, window);
    MPI_Accumulate(halves, REALS, MPI_DOUBLE, 0, AT(reals), REALS, MPI_DOUBLE, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    int64_t guarded;
    MPI_Get(&guarded, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, window);
    MPI_Win_flush(0, window);
    guarded++;
    MPI_Put(&guarded, 1, MPI_INT64_T, 0, AT(guarded), 1, MPI_INT64_T, window);
    MPI_Win_unlock(0, window);

    int64_t mine[] = {ticket_sum, owner == 0}, all[2], tickets = (int64_t)TIMES * ranks;
    MPI_Allreduce(mine, all, 2, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK(all[0] == tickets * (tickets - 1) / 2 && all[1] == 1);
    MPI_Win_free(&window);
    if (rank == 0) {
        CHECK(memory->tickets == tickets && memory->guarded == ranks && memory->highest == ranks - 1);
        CHECK(memory->bits == (ranks >= 31 ? INT32_MAX : (1 << ranks) - 1));
        for (int i = 0; i < REALS; i++) CHECK(memory->reals[i] == halves[i] * ranks);
    }
    free(memory);
}

static void *exchange_on_own_tag(void *argument) {
    int tag = (int)(intptr_t)argument;
    for (int i = 0; i < 20; i++) {
        int len = i % 5 ? 64 : 50000;
        uint8_t *out = pattern(len, rank + tag + i), *in = malloc(len);
        MPI_Sendrecv(out, len, MPI_BYTE, partner, tag, in, len, MPI_BYTE, partner, tag, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, len, partner + tag + i));
        free(out), free(in);
    }
    return NULL;
}

static void threads_share_the_endpoint(void) {
    pthread_t threads[3];
    for (int i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, exchange_on_own_tag, (void *)(intptr_t)(100 + i)));
    for (int i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

// Adds a byte to the file "rounds" for each round, until there is a file "stop".
static void nothing_is_lost_or_repeated(void) {
    static const int sizes[] = {8, 3000, 8, 70001};
    int64_t *tickets = calloc(1, sizeof *tickets), one = 1, ticket, round = 0;
    FILE *rounds = rank == 0 ? fopen("rounds", "w") : NULL;
    MPI_Win window;
    MPI_Win_create(tickets, sizeof *tickets, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (int stop = 0; !stop; round++) {
        for (int i = 0; i < COUNT(sizes); i++) {
            int len = sizes[i], seed = round * COUNT(sizes) + i;
            uint8_t *out = pattern(len, seed + rank), *in = malloc(len);
            MPI_Sendrecv(out, len, MPI_BYTE, right, 0, in, len, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(has_pattern(in, len, seed + left));
            bytes_sent += len;
            free(out), free(in);
        }
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, right, 0, MPI_SUM, window);
        MPI_Win_flush(right, window);
        CHECK(ticket == round);
        stop = rank == 0 && !access("stop", F_OK);
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, WORLD);
        if (rank == 0) CHECK(rounds && fputc('.', rounds) != EOF && !fflush(rounds));
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(*tickets == round);
    free(tickets);
}

#define RUN(test)                                                                                  \
    do {                                                                                           \
        test();                                                                                    \
        MPI_Barrier(WORLD);                                                                        \
        if (rank == 0) printf("ok %s\n", #test), fflush(stdout);                                   \
    } while (0)

// Rank 0 keeps a receive posted for its partner, which meanwhile finalizes. So it comes last.
static void a_receive_outlasts_a_rank_that_finalizes(void) {
    int value, flag;
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(&value, 1, MPI_INT, partner, 99, WORLD, &request);
    for (int i = 0; i < 50; i++) {
        MPI_Iprobe(partner, 98, WORLD, &flag, MPI_STATUS_IGNORE);
        MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
        usleep(10000);
    }
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
}

static void run_every_test(int threaded) {
    RUN(every_size_goes_round_the_ring);
    RUN(unexpected_messages_keep_their_order);
    RUN(wildcards_report_source_and_tag);
    RUN(messages_that_have_come_reach_named_and_wildcard_receives);
    RUN(a_synchronous_send_waits_for_its_receive);
    RUN(a_matched_probe_reserves_its_message);
    RUN(a_receive_can_be_cancelled);
    RUN(truncation_is_an_error_that_the_job_survives);
    RUN(derived_datatypes_land_in_place);
    RUN(collectives_agree);
    RUN(windows_take_puts_and_gets);
    RUN(window_atomics_lose_no_update);
    if (threaded) RUN(threads_share_the_endpoint);
    if (rank == 0) a_receive_outlasts_a_rank_that_finalizes();
}

int main(int argc, char **argv) {
    int threaded = argc > 1 && !strcmp(argv[1], "threads"), granted;
    MPI_Init_thread(&argc, &argv, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &granted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(ranks % 2 == 0 && (!threaded || granted == MPI_THREAD_MULTIPLE));
    left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks, partner = rank ^ 1;

    if (argc > 1 && !strcmp(argv[1], "endure")) RUN(nothing_is_lost_or_repeated);
    else run_every_test(threaded);
    if (rank == 0) printf("passed %ld\n", bytes_sent * ranks);
    MPI_Finalize();
    return 0;
}
