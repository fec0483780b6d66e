/* Two ranks pass a byte to and fro. Rank 0 prints how many seconds 100,000 round trips took. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    enum { WARM_UP = 10000, TIMED = 100000 };
    int rank;
    char byte = 0;
    double start = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int trip = -WARM_UP; trip < TIMED; trip++) {
        if (trip == 0)
            start = MPI_Wtime();
        if (rank == 0)
            MPI_Send(&byte, 1, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&byte, 1, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(&byte, 1, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
    }
    if (rank == 0)
        printf("Loop time of %f\n", MPI_Wtime() - start);
    MPI_Finalize();
    return 0;
}
