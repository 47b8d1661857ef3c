// A floor for short collectives: the least by which up to four ranks of one host learn that all have made the same call.
//
// Each rank writes its call and its bytes on a shared board, and reads every other's. It checks nothing else, and cannot
// sleep or fail. It gives up its core only to a rank that has yet to write.
#include <stdatomic.h>
#include <sys/mman.h>

#include "calls.h"

enum { MOST_RANKS = 4, MOST_BYTES = 1024, SPINS_PER_YIELD = 400 };

typedef struct {
    _Alignas(128) _Atomic uint32_t number;
    uint32_t call;
    char bytes[MOST_BYTES];
} Notice;

static struct {
    // A rank is at most one collective ahead of another, so its two notices take turns.
    Notice notices[MOST_RANKS][2];
    // For the yardstick's own messages, by sender and receiver. The number is 1 while one waits.
    Notice letters[MOST_RANKS][MOST_RANKS];
    _Alignas(128) _Atomic int cores[MOST_RANKS];
} *board;
static uint32_t calls;

static void join(const char *folder, int shared) {
    char name[4096];
    snprintf(name, sizeof name, "%s/board", folder);
    int file = open(name, O_RDWR | O_CREAT, 0600);
    require(ranks <= MOST_RANKS && !ftruncate(file, sizeof *board), "cannot make the board");
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(board != MAP_FAILED, "cannot map the board");
}

static void leave(void) {}

static inline void send_to(int peer, int tag, const void *bytes, int size) {
    Notice *letter = &board->letters[rank][peer];
    while (letter->number) sched_yield();
    memcpy(letter->bytes, bytes, size), letter->number = 1;
}

static inline void receive_from(int peer, int tag, void *room, int size) {
    Notice *letter = &board->letters[peer][rank];
    while (!letter->number) sched_yield();
    memcpy(room, letter->bytes, size), letter->number = 0;
}

static inline void post_send(int slot, int peer, int tag, const void *bytes, int size) { require(0, "it has no posts"); }
static inline void post_receive(int slot, int peer, int tag, void *room, int size) { require(0, "it has no posts"); }
static inline void wait_for_all(int count) {}

static inline Notice *notice_of(int owner) { return &board->notices[owner][calls % 2]; }

static inline void trade(uint32_t call, const void *bytes, int size) {
    int core = sched_getcpu();
    require(size <= MOST_BYTES, "too long for the board");
    if (board->cores[rank] != core) board->cores[rank] = core;
    calls++, notice_of(rank)->call = call;
    memcpy(notice_of(rank)->bytes, bytes, size);
    atomic_store_explicit(&notice_of(rank)->number, calls, memory_order_release);
    for (int spins = 1;; spins++) {
        int is_late = 0, needs_core = 0;
        for (int peer = 0; peer < ranks; peer++)
            if (notice_of(peer)->number != calls) is_late = 1, needs_core |= board->cores[peer] == core;
        if (!is_late) break;
        if (needs_core || spins % SPINS_PER_YIELD == 0) sched_yield();
    }
    for (int peer = 0; peer < ranks; peer++) require(notice_of(peer)->call == call, "the ranks disagree");
}

#define HAS_COLLECTIVES

static inline void group_barrier(void) { trade(0, "", 0); }

static inline void group_broadcast(void *bytes, int size, int root) {
    trade(size << 8 | root << 2 | 1, bytes, rank == root ? size : 0);
    if (rank != root) memcpy(bytes, notice_of(root)->bytes, size);
}

static inline void group_sum(const float *given, float *restrict sums, int count) {
    trade(count << 8 | 2, given, 4 * count);
    memcpy(sums, notice_of(0)->bytes, 4 * count);
    for (int peer = 1; peer < ranks; peer++)
        for (int at = 0; at < count; at++) sums[at] += ((const float *)notice_of(peer)->bytes)[at];
}
