// One rank posts a receive and a send to itself, and waits for both. It prints how many rounds were counted.

#include <mpi.h>
#include <stdio.h>
#include <valgrind/callgrind.h>

enum { WARM_UP = 2000, COUNTED = 20000 };

static void exchange(long rounds) {
    for (long sent = 0; sent < rounds; sent++) {
        long received = -1;
        MPI_Request both[2];
        MPI_Irecv(&received, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD, &both[0]);
        MPI_Isend(&sent, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD, &both[1]);
        MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
        if (received != sent) MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(void) {
    MPI_Init(NULL, NULL);
    CALLGRIND_START_INSTRUMENTATION;
    exchange(WARM_UP);
    CALLGRIND_ZERO_STATS;
    exchange(COUNTED);
    CALLGRIND_DUMP_STATS;
    CALLGRIND_STOP_INSTRUMENTATION;
    printf("%d\n", COUNTED);
    return MPI_Finalize();
}
