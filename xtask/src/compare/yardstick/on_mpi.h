// The yardstick's calls on any MPI, whose default is to end the job on an error.
#include <mpi.h>

#include "calls.h"

static MPI_Request requests[WINDOW];

static void join(const char *folder, int shared) {
    require(!shared, "the MPIs do not run threads");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void leave(void) { MPI_Finalize(); }

static inline void send_to(int peer, int tag, const void *bytes, int size) {
    MPI_Send(bytes, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD);
}

static inline void receive_from(int peer, int tag, void *room, int size) {
    MPI_Recv(room, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static inline void post_send(int slot, int peer, int tag, const void *bytes, int size) {
    MPI_Isend(bytes, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests[slot]);
}

static inline void post_receive(int slot, int peer, int tag, void *room, int size) {
    MPI_Irecv(room, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, &requests[slot]);
}

static inline void wait_for_all(int count) {
    MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE;  // hides a false warning of GCC's
    MPI_Waitall(count, requests, no_statuses);
}

#define HAS_COLLECTIVES

static inline void group_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static inline void group_broadcast(void *bytes, int size, int root) { MPI_Bcast(bytes, size, MPI_BYTE, root, MPI_COMM_WORLD); }

static inline void group_sum(const float *given, float *sums, int count) {
    MPI_Allreduce(given, sums, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
