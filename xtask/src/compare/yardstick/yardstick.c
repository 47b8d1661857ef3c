// One yardstick for every library and transport, with the same method as `weftline bench`. LIBRARY names
// the header that has the library's calls.
//
// Usage: yardstick FOLDER CORE CORE THREADS
// Every rank connects to the Unix socket FOLDER/control, and answers each line "TEST SIZE SECONDS" with a
// line that holds the figure. Between lines it sleeps, so many jobs can take turns on two cores.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

#include LIBRARY

enum { BATCHES = 16, LARGEST = 64 << 20, PATTERN_PERIOD = 65521, PATIENCE_S = 60 };
enum { MOST_THREADS = 16, WINDOWS_PER_THREAD = 128 };
enum { DATA_TAG = 1, ACK_TAG, CONTROL_TAG, FIRST_THREAD_TAG };

typedef void Step(int size, long times);

static int threads;
static char *out, *in;
static uint64_t turn;

// Both ranks number each turn at the message's end, so a stale or skipped delivery shows.
static void stamp(int size) {
    turn++;
    if (size >= 8) memcpy(out + size - 8, &turn, 8);
    else out[size - 1] = (char)turn;
}

static void check_stamp(int size) {
    require(size >= 8 ? !memcmp(in + size - 8, &turn, 8) : in[size - 1] == (char)turn, "stale data");
}

static void send_data(int size) { send_to(!rank, DATA_TAG, out, size); }

static void receive_data(int size) { receive_from(!rank, DATA_TAG, in, size); }

static void acknowledge(int tag) {
    if (rank == 0) receive_from(1, tag, in, 0);
    else send_to(0, tag, out, 0);
}

// Gives every rank the value that rank 0 has.
static double broadcast(double value) {
    if (rank > 0) receive_from(0, CONTROL_TAG, &value, sizeof value);
    for (int peer = 1; rank == 0 && peer < ranks; peer++) send_to(peer, CONTROL_TAG, &value, sizeof value);
    return value;
}

static void barrier(void) {
    if (rank > 0) send_to(0, CONTROL_TAG, out, 0);
    for (int peer = 1; rank == 0 && peer < ranks; peer++) receive_from(peer, CONTROL_TAG, in, 0);
    broadcast(0);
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
    int window = window_for(size);
    for (long i = 0; i < times; i++) {
        stamp(size);
        for (int w = 0; w < window; w++) {
            if (rank == 0) post_send(w, 1, DATA_TAG, out, size);
            else post_receive(w, 0, DATA_TAG, in, size);
        }
        wait_for_all(window);
        if (rank == 1) check_stamp(size);
        acknowledge(ACK_TAG);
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
        acknowledge(ACK_TAG);
    }
}

// One thread's windows of blocking calls, under a tag of its own.
static void *thread_stream(void *argument) {
    int tag = (intptr_t)argument;
    for (uint64_t number = 1; number <= WINDOWS_PER_THREAD * WINDOW; number++) {
        uint64_t arrived = 0;
        if (rank == 0) send_to(1, tag, &number, 8);
        else receive_from(0, tag, &arrived, 8), require(arrived == number, "wrong data");
        if (number % WINDOW == 0) acknowledge(tag);
    }
    return NULL;
}

static void thread_streams(int size, long times) {
    pthread_t started[MOST_THREADS];
    require(size == 8, "this test has 8 bytes");
    for (long i = 0; i < times; i++) {
        for (intptr_t t = 0; t < threads; t++)
            require(!pthread_create(&started[t], NULL, thread_stream, (void *)(FIRST_THREAD_TAG + t)), "no thread");
        for (int t = 0; t < threads; t++) pthread_join(started[t], NULL);
    }
}

#ifdef MPI_VERSION
#include "patterns.h"
#endif
#ifdef HAS_COLLECTIVES
#include "collectives.h"
#endif

// One clock for both ranks, which share a kernel.
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Rank 0 sends a burst and then computes, with no call to the library. The seconds that the last message
// takes from its send to its arrival, in the slowest of a few turns.
static double burst(int size) {
    enum { TURNS = 3, MESSAGES = 16, COMPUTE_MS = 6 };
    double slowest = 0, sent = 0, arrived = 0;
    for (int i = 0; i < TURNS; i++) {
        barrier();
        acknowledge(ACK_TAG);  // so that rank 1 is awake, as in `weftline bench burst`
        for (int m = 0; m < MESSAGES; m++) {
            stamp(size);
            if (rank == 0) sent = now(), send_data(size);
            else receive_data(size), check_stamp(size);
        }
        if (rank == 0) {
            while (now() < sent + 1e-3 * COMPUTE_MS) {}
            receive_from(1, ACK_TAG, &arrived, sizeof arrived);
        } else {
            arrived = now();
            send_to(0, ACK_TAG, &arrived, sizeof arrived);
        }
        if (arrived - sent > slowest) slowest = arrived - sent;
    }
    return broadcast(slowest);
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double timed(Step *step, int size, long times) {
    barrier();
    double start = now();
    step(size, times);
    return broadcast(now() - start);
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
#ifdef HAS_COLLECTIVES
    if (strstr(test, "group-")) return measure_collective(test, size, budget) * 1e9;
#endif
#ifdef MPI_VERSION
    if (pattern_named(test)) return measure(pattern_named(test), size, budget) * 1e9;
#endif
    require(ranks == 2, "this test needs two ranks");
    if (!strcmp(test, "burst")) return burst(size) * 1e9;
    if (!strcmp(test, "threads")) return threads * WINDOWS_PER_THREAD * WINDOW / measure(thread_streams, size, budget);
    if (!strcmp(test, "latency")) return measure_checked(ping_pong, size, budget) / 2 * 1e9;
    if (!strcmp(test, "rate")) return window_for(size) / measure_checked(stream, size, budget);
    if (!strcmp(test, "bandwidth")) return window_mb / measure_checked(stream, size, budget);
    require(!strcmp(test, "rewrite"), "unknown test");
    return window_mb / measure(rewrite, size, budget);
}

// Two ranks of one thread take a core each; more share both.
static void pin(int first, int second) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    if (ranks * threads > 2 || rank == 0) CPU_SET(first, &cores);
    if (ranks * threads > 2 || rank == 1) CPU_SET(second, &cores);
    require(!sched_setaffinity(0, sizeof cores, &cores), "cannot pin");
}

static int connect_to(const char *folder) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/control", folder);
    int control = socket(AF_UNIX, SOCK_STREAM, 0);
    require(!connect(control, (struct sockaddr *)&address, sizeof address), "cannot reach the control socket");
    return control;
}

int main(int argc, char **argv) {
    require(argc == 5, "usage: yardstick FOLDER CORE CORE THREADS");
    threads = atoi(argv[4]);
    require(threads >= 1 && threads <= MOST_THREADS, "bad count of threads");
    alarm(PATIENCE_S);  // a stuck rank would spin for ever
    // With no launcher the rank is known already. The library's own threads then inherit the core, as they
    // do in `weftline bench` and under a launcher that binds.
    if (getenv("YARDSTICK_RANK")) {
        rank = atoi(getenv("YARDSTICK_RANK")), ranks = atoi(getenv("YARDSTICK_RANKS"));
        pin(atoi(argv[2]), atoi(argv[3]));
    }
    join(argv[1], threads > 1);
    pin(atoi(argv[2]), atoi(argv[3]));
    out = aligned_alloc(4096, LARGEST);
    in = aligned_alloc(4096, LARGEST);
    require(out && in, "out of memory");

    int control = connect_to(argv[1]), size;
    FILE *requests = fdopen(control, "r");
    char test[32];
    double budget;
    while (alarm(0), fscanf(requests, "%31s %d %lf", test, &size, &budget) == 3) {
        alarm(PATIENCE_S);
        dprintf(control, "%f\n", answer(test, size, budget));
    }
    alarm(PATIENCE_S);
#ifdef MPI_VERSION
    free_windows();
#endif
    leave();
    return 0;
}
