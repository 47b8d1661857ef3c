// What two ranks of one host may count on, whichever of its components their MPI was made to use.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(x) ((x) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #x), MPI_Abort(MPI_COMM_WORLD, 1)))

static int rank;

static void the_users_variable_arrives(void) { CHECK(getenv("OWN_VARIABLE") && !strcmp(getenv("OWN_VARIABLE"), "kept")); }

static void a_host_is_one_node(void) {
    MPI_Comm node;
    int size;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &size);
    CHECK(size == 2);
    MPI_Comm_free(&node);
}

static void a_synchronous_send_ends_when_probed_for_or_truncated(void) {
    int sent[2] = {7, 8}, got[2] = {0}, class;
    if (rank == 0) {
        for (int tag = 0; tag < 2; tag++) MPI_Ssend(sent, 2, MPI_INT, 1, tag, MPI_COMM_WORLD);
        return;
    }
    MPI_Message message;
    MPI_Mprobe(0, 0, MPI_COMM_WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(got, 2, MPI_INT, &message, MPI_STATUS_IGNORE);
    CHECK(got[1] == 8);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Recv(got, 1, MPI_INT, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &class);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(class == MPI_ERR_TRUNCATE);
}

static void a_rank_swaps_its_own_window(void) {
    long *word = calloc(1, sizeof *word), expected = 0, desired = 5, found = -1;
    MPI_Win window;
    MPI_Win_create(word, sizeof *word, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    MPI_Compare_and_swap(&desired, &expected, &found, MPI_LONG, rank, 0, window);
    MPI_Win_unlock(rank, window);
    MPI_Win_free(&window);
    CHECK(found == 0 && *word == 5);
    free(word);
}

int main(void) {
    void (*tests[])(void) = {the_users_variable_arrives, a_host_is_one_node,
                             a_synchronous_send_ends_when_probed_for_or_truncated, a_rank_swaps_its_own_window};
    size_t count = sizeof tests / sizeof *tests;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t at = 0; at < count; at++) tests[at]();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("passed %zu\n", count);
    return MPI_Finalize();
}
