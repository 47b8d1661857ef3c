// What MPI applications do, for the yardstick. As an application does, each step writes all that it
// sends and reads all that it receives.

enum { NEIGHBOURS = 4, WINDOW_BYTES = 64 << 10 };

static int rank_at(int offset) { return ((rank + offset) % ranks + ranks) % ranks; }

static void mark(char *block, int size) { memset(block, (char)turn, size); }

static void check_mark(const char *block, int size) {
    require(block[0] == (char)turn && !memcmp(block, block + 1, size - 1), "wrong data");
}

// The four faces of a periodic grid. On few ranks, some lead to the same neighbour.
static void halo(int size, long times) {
    const int offsets[NEIGHBOURS] = {1, -1, ranks / 2, -ranks / 2};
    for (long i = 0; i < times; i++) {
        turn++;
        for (int face = 0; face < NEIGHBOURS; face++)
            post_receive(face, rank_at(-offsets[face]), FIRST_THREAD_TAG + face, in + face * size, size);
        for (int face = 0; face < NEIGHBOURS; face++) {
            mark(out + face * size, size);
            post_send(NEIGHBOURS + face, rank_at(offsets[face]), FIRST_THREAD_TAG + face, out + face * size, size);
        }
        wait_for_all(2 * NEIGHBOURS);
        for (int face = 0; face < NEIGHBOURS; face++) check_mark(in + face * size, size);
    }
}

static void all_to_all(int size, long times) {
    for (long i = 0; i < times; i++) {
        turn++;
        for (int peer = 0; peer < ranks; peer++) mark(out + peer * size, size);
        MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
        for (int peer = 0; peer < ranks; peer++) check_mark(in + peer * size, size);
    }
}

static void allreduce(int size, long times) {
    for (long i = 0; i < times; i++) {
        turn++, mark(out, size);
        MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        require(*(uint64_t *)in == *(uint64_t *)out * ranks && !memcmp(in, in + 8, size - 8), "wrong sum");
    }
}

static void barriers(int size, long times) {
    for (long i = 0; i < times; i++) MPI_Barrier(MPI_COMM_WORLD);
}

// Pairs trade messages whose lengths they learn by probing.
static void probe(int size, long times) {
    for (long i = 0; i < times; i++) {
        MPI_Status status;
        int count;
        turn++, mark(out, size);
        if (rank % 2 == 0) send_to(rank ^ 1, DATA_TAG, out, size);
        MPI_Probe(rank ^ 1, DATA_TAG, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        receive_from(rank ^ 1, DATA_TAG, in, count);
        check_mark(in, size);
        if (rank % 2 == 1) send_to(rank ^ 1, DATA_TAG, out, size);
    }
}

// Rank 0 answers whichever worker asks, with what that one sent.
static void workers(int size, long times) {
    for (long i = 0; rank == 0 && i < times * (ranks - 1); i++) {
        MPI_Status status;
        MPI_Recv(in, size, MPI_BYTE, MPI_ANY_SOURCE, DATA_TAG, MPI_COMM_WORLD, &status);
        send_to(status.MPI_SOURCE, ACK_TAG, in, size);
    }
    for (long i = 0; i < times; i++) {
        turn++;
        if (rank == 0) continue;
        mark(out, size);
        send_to(0, DATA_TAG, out, size);
        receive_from(0, ACK_TAG, in, size);
        check_mark(in, size);
    }
}

// A face of a grid that is not contiguous: runs of four doubles, with as much between them.
static void strided(int size, long times) {
    enum { RUN = 32 };
    MPI_Datatype face;
    MPI_Type_vector(size / RUN, RUN / 8, 2 * RUN / 8, MPI_DOUBLE, &face);
    MPI_Type_commit(&face);
    for (long i = 0; i < times; i++) {
        turn++, mark(out, 2 * size - RUN);
        MPI_Sendrecv(out, 1, face, rank_at(1), DATA_TAG, in, 1, face, rank_at(-1), DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        check_mark(in, RUN);
        for (int at = 2 * RUN; at < 2 * size; at += 2 * RUN) require(!memcmp(in, in + at, RUN), "wrong data");
    }
    MPI_Type_free(&face);
}

// Windows are made at their first use, since each changes what its MPI polls from then on.
static MPI_Win created = MPI_WIN_NULL, allocated = MPI_WIN_NULL;

// Puts into a neighbour's own memory, between fences. The two halves of the window take turns.
static void window_fence(int size, long times) {
    static char memory[2 * WINDOW_BYTES];
    require(size <= WINDOW_BYTES, "the window is too small");
    if (created == MPI_WIN_NULL) MPI_Win_create(memory, sizeof memory, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &created);
    MPI_Win_fence(0, created);
    for (long i = 0; i < times; i++) {
        turn++, mark(out, size);
        MPI_Put(out, size, MPI_BYTE, rank_at(1), turn % 2 * WINDOW_BYTES, size, MPI_BYTE, created);
        MPI_Win_fence(0, created);
        check_mark(memory + turn % 2 * WINDOW_BYTES, size);
    }
}

// Locks a neighbour's part of a window that the MPI allocated, writes it and reads it back.
static void window_lock(int size, long times) {
    char *memory;
    require(size <= WINDOW_BYTES, "the window is too small");
    if (allocated == MPI_WIN_NULL) MPI_Win_allocate(WINDOW_BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &allocated);
    for (long i = 0; i < times; i++) {
        turn++, mark(out, size);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank_at(1), 0, allocated);
        MPI_Put(out, size, MPI_BYTE, rank_at(1), 0, size, MPI_BYTE, allocated);
        MPI_Win_flush(rank_at(1), allocated);
        MPI_Get(in, size, MPI_BYTE, rank_at(1), 0, size, MPI_BYTE, allocated);
        MPI_Win_unlock(rank_at(1), allocated);
        check_mark(in, size);
    }
    // MPICH grants a lock only while its target is in a call.
    MPI_Barrier(MPI_COMM_WORLD);
}

static void free_windows(void) {
    if (created != MPI_WIN_NULL) MPI_Win_free(&created);
    if (allocated != MPI_WIN_NULL) MPI_Win_free(&allocated);
}

// The step that a test's name starts with, if any. The number of ranks may follow.
static Step *pattern_named(const char *test) {
    static const struct { const char *name; Step *step; } patterns[] = {
        {"halo", halo}, {"alltoall", all_to_all}, {"allreduce", allreduce}, {"barrier", barriers}, {"probe", probe},
        {"workers", workers}, {"strided", strided}, {"window-fence", window_fence}, {"window-lock", window_lock},
    };
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++)
        if (!strncmp(test, patterns[i].name, strlen(patterns[i].name))) return patterns[i].step;
    return NULL;
}
