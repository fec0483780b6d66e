/* Rank 1 exits cleanly without MPI_Finalize, while the others would wait for ever. */
#include <mpi.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int rank;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    while (rank != 1)
        pause();
    return 0;
}
