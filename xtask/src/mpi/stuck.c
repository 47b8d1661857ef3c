/* Jobs that go wrong. Each prints "started", and is then killed.
 *
 * ring: each rank receives from the one before. Rank 2 has sent, with the wrong tag.
 * coll: rank 2 never comes to a collective.
 * slow: it comes late to each. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 8192 };

int main(int argc, char **argv) {
    static double input[COUNT], output[COUNT];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        puts("started");
        fflush(stdout);
    }
    if (!strcmp(argv[1], "ring")) {
        if (rank == 2) MPI_Send(input, 1, MPI_DOUBLE, 3, 41, MPI_COMM_WORLD);
        MPI_Recv(output, 1, MPI_DOUBLE, (rank + size - 1) % size, 42, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    for (;;) {
        if (rank == 2 && !strcmp(argv[1], "coll")) sleep(1000);
        usleep(rank == 2 ? 80000 : 2000);
        MPI_Allreduce(input, output, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
}
