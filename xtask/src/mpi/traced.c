/* A job that counts its own messages, and knows nothing of Weftline. It is linked against ROCTX. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int roctxRangePushA(const char *message);
int roctxRangePop(void);
void roctxMarkA(const char *message);
unsigned long roctxRangeStartA(const char *message);
void roctxRangeStop(unsigned long id);

enum { STEPS = 12, MOST_BYTES = 1 << 20 };

int main(int argc, char **argv) {
    static const int sizes[] = {8, 3000, 40000, MOST_BYTES};
    static char out[MOST_BYTES], in[MOST_BYTES];
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    long *messages = calloc(ranks, sizeof(long)), *bytes = calloc(ranks, sizeof(long)), received = 0;

    unsigned long whole = roctxRangeStartA("solve");
    for (int step = 0; step < STEPS; step++) {
        if (roctxRangePushA("step") != 0 || roctxRangePushA("compute") != 1) return 1;
        usleep(300 * (rank + 1));
        if (roctxRangePop() != 1) return 1;
        int distance = 1 + step % (ranks - 1), to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
        /* Each rank sends a different number, so that a mix-up shows. */
        for (int turn = 0; turn <= rank || turn <= from; turn++) {
            int size = sizes[(step + turn) % 4];
            MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
            if (turn <= from) MPI_Irecv(in, size, MPI_BYTE, from, step, MPI_COMM_WORLD, &requests[0]), received++;
            if (turn <= rank) MPI_Isend(out, size, MPI_BYTE, to, step, MPI_COMM_WORLD, &requests[1]), messages[to]++, bytes[to] += size;
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        }
        if (roctxRangePop() != 0) return 1;
    }
    roctxRangeStop(whole);
    roctxMarkA("\"<b>\xff");
    if (roctxRangePop() >= 0) return 1;

    for (int to = 0; to < ranks; to++) printf("counted sent %d %d %ld %ld\n", rank, to, messages[to], bytes[to]);
    printf("counted received %d %ld\n", rank, received);
    return MPI_Finalize();
}
