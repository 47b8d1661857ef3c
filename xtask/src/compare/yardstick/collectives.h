// Collectives, for the yardstick. Each step checks a stamp, and the last one all of its result.

static void group_barriers(int size, long times) {
    for (long i = 0; i < times; i++) group_barrier();
}

// The root goes round, so that none can run ahead of the others. Each sends what it has just received.
static void group_broadcasts(int size, long times) {
    for (long i = 0; i < times; i++) {
        int root = ++turn % ranks;
        if (rank == root) memcpy(in + size - 8, &turn, 8);
        group_broadcast(in, size, root);
        check_stamp(size);
    }
}

static void group_sums(int size, long times) {
    float *given = (float *)out, *sums = (float *)in;
    for (long i = 0, last = size / 4 - 1; i < times; i++) {
        given[last] = ++turn % 1000;
        group_sum(given, sums, size / 4);
        require(sums[last] == given[last] * ranks, "stale sum");
    }
}

static double measure(Step *step, int size, double budget);

static double measure_collective(const char *test, int size, double budget) {
    if (strstr(test, "barrier")) return measure(group_barriers, size, budget);
    int is_sum = strstr(test, "allreduce") != NULL, count = size / 4;
    float *given = (float *)out, *taken = (float *)in;
    for (int at = 0; at < count; at++) given[at] = at % PATTERN_PERIOD + rank, taken[at] = given[at];
    int first_root = (turn + 1) % ranks;
    double seconds = measure(is_sum ? group_sums : group_broadcasts, size, budget);
    for (int at = 0; at < count - 2; at++) {
        int value = at % PATTERN_PERIOD;
        require(taken[at] == (is_sum ? value * ranks + ranks * (ranks - 1) / 2 : value + first_root), "wrong data");
    }
    return seconds;
}
