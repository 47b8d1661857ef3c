// One yardstick for every MPI and transport, with the same method as `weftline bench`.
//
// Usage: mpi_bench SOCKET CORE CORE
// Every rank connects to the Unix socket, and answers each line "TEST SIZE SECONDS" with a line that
// holds the figure. Between lines it sleeps, so many jobs can take turns on two cores.
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64, BATCHES = 16, LARGEST = 64 << 20, PATTERN_PERIOD = 65521, PATIENCE_S = 60 };
enum { DATA_TAG = 1, ACK_TAG };

typedef void Step(int size, long times);

static int rank, ranks;
static char *out, *in;
static uint64_t turn;

static void require(int ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "mpi_bench: rank %d: %s\n", rank, what);
    MPI_Abort(MPI_COMM_WORLD, 2);
}

// Both ranks number each turn at the message's end, so a stale or skipped delivery shows.
static void stamp(int size) {
    turn++;
    if (size >= 8) memcpy(out + size - 8, &turn, 8);
    else out[size - 1] = (char)turn;
}

static void check_stamp(int size) {
    require(size >= 8 ? !memcmp(in + size - 8, &turn, 8) : in[size - 1] == (char)turn, "stale data");
}

static void send_data(int size) { MPI_Send(out, size, MPI_BYTE, !rank, DATA_TAG, MPI_COMM_WORLD); }

static void receive_data(int size) { MPI_Recv(in, size, MPI_BYTE, !rank, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

static void acknowledge(void) {
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_BYTE, 0, ACK_TAG, MPI_COMM_WORLD);
}

static void ping_pong(int size, long times) {
    for (long i = 0; i < times; i++) {
        stamp(size);
        if (rank == 0) send_data(size);
        receive_data(size);
        check_stamp(size);
        if (rank == 1) send_data(size);
    }
}

static int window_for(int size) { return size > (1 << 20) ? 4 : WINDOW; }

// As in the OSU benchmarks, the messages of one window share a buffer.
static void stream(int size, long times) {
    MPI_Request requests[WINDOW];
    MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;  // hides a false warning of GCC's
    int window = window_for(size);
    for (long i = 0; i < times; i++) {
        stamp(size);
        for (int w = 0; w < window; w++) {
            if (rank == 0) MPI_Isend(out, size, MPI_BYTE, 1, DATA_TAG, MPI_COMM_WORLD, &requests[w]);
            else MPI_Irecv(in, size, MPI_BYTE, 0, DATA_TAG, MPI_COMM_WORLD, &requests[w]);
        }
        MPI_Waitall(window, requests, no_statuses);
        if (rank == 1) check_stamp(size);
        acknowledge();
    }
}

// The sender writes every byte before each send, and the receiver reads every byte.
static void rewrite(int size, long times) {
    for (long i = 0; i < times; i++) {
        for (int w = 0; w < window_for(size); w++) {
            char fill = (char)++turn;
            if (rank == 0) {
                memset(out, fill, size);
                send_data(size);
            } else {
                receive_data(size);
                require(in[0] == fill && !memcmp(in, in + 1, size - 1), "wrong data");
            }
        }
        acknowledge();
    }
}

static void allreduce(int size, long times) {
    (void)size;
    for (long i = 0; i < times; i++) {
        long one = 1, sum = 0;
        MPI_Allreduce(&one, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        require(sum == ranks, "wrong sum");
    }
}

// One clock for both ranks, which MPI_Wtime need not be.
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Rank 0 sends a burst and computes with no MPI call. The seconds until the last message has arrived,
// in the slowest of a few turns.
static double absent(int size) {
    enum { TURNS = 3, BURST = 16, COMPUTE_MS = 6 };
    double slowest = 0;
    for (int i = 0; i < TURNS; i++) {
        MPI_Barrier(MPI_COMM_WORLD);
        for (int m = 0; m < BURST; m++) {
            stamp(size);
            if (rank == 0) send_data(size);
            else receive_data(size), check_stamp(size);
        }
        double ended[2], mine = now();
        while (rank == 0 && now() < mine + 1e-3 * COMPUTE_MS) {}
        MPI_Allgather(&mine, 1, MPI_DOUBLE, ended, 1, MPI_DOUBLE, MPI_COMM_WORLD);
        if (ended[1] - ended[0] > slowest) slowest = ended[1] - ended[0];
    }
    return slowest;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double timed(Step *step, int size, long times) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    step(size, times);
    double took = MPI_Wtime() - start;
    MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return took;
}

// The seconds that one step takes: the median over batches, which grow until they are long enough to time.
static double measure(Step *step, int size, double budget) {
    double samples[2 * BATCHES + 1], spent = 0;
    int count = 0;
    timed(step, size, 1);
    for (long times = 1; count < 2 || spent < budget;) {
        double took = timed(step, size, times);
        if (took < budget / BATCHES / 2) times *= 2, count = 0, spent = 0;
        else samples[count++] = took / times, spent += took;
    }
    qsort(samples, count, sizeof *samples, ascending);
    return samples[(count - 1) / 2];
}

// Both ranks send the same pattern, so what arrived must equal what is in `out`.
static double measure_checked(Step *step, int size, double budget) {
    for (int i = 0; i < size && i < PATTERN_PERIOD; i++) out[i] = (char)(1 + (i * 2654435761u >> 24) % 255);
    for (int done = PATTERN_PERIOD; done < size; done *= 2) memcpy(out + done, out, size - done < done ? size - done : done);
    memset(in, 0, size);
    double seconds = measure(step, size, budget);
    require(rank == 0 || !memcmp(in, out, size), "wrong data");
    return seconds;
}

static double answer(const char *test, int size, double budget) {
    require(size > 0 && size <= LARGEST && budget > 0, "bad size or time");
    double window_mb = 1e-6 * size * window_for(size);
    if (!strcmp(test, "allreduce")) return measure(allreduce, size, budget) * 1e9;
    require(ranks == 2, "this test needs two ranks");
    if (!strcmp(test, "absent")) return absent(size) * 1e9;
    if (!strcmp(test, "latency")) return measure_checked(ping_pong, size, budget) / 2 * 1e9;
    if (!strcmp(test, "rate")) return window_for(size) / measure_checked(stream, size, budget);
    if (!strcmp(test, "bandwidth")) return window_mb / measure_checked(stream, size, budget);
    require(!strcmp(test, "rewrite"), "unknown test");
    return window_mb / measure(rewrite, size, budget);
}

// Two ranks take a core each; more share both.
static void pin(int first, int second) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    if (ranks > 2 || rank == 0) CPU_SET(first, &cores);
    if (ranks > 2 || rank == 1) CPU_SET(second, &cores);
    require(!sched_setaffinity(0, sizeof cores, &cores), "cannot pin");
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int control = socket(AF_UNIX, SOCK_STREAM, 0);
    require(!connect(control, (struct sockaddr *)&address, sizeof address), "cannot reach the control socket");
    return control;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 4, "usage: mpi_bench SOCKET CORE CORE");
    pin(atoi(argv[2]), atoi(argv[3]));
    out = aligned_alloc(4096, LARGEST);
    in = aligned_alloc(4096, LARGEST);
    require(out && in, "out of memory");

    int control = connect_to(argv[1]), size;
    FILE *requests = fdopen(control, "r");
    char test[32];
    double budget;
    while (fscanf(requests, "%31s %d %lf", test, &size, &budget) == 3) {
        alarm(PATIENCE_S);  // a stuck rank would spin for ever
        dprintf(control, "%f\n", answer(test, size, budget));
        alarm(0);
    }
    alarm(PATIENCE_S);
    MPI_Finalize();
    return 0;
}
