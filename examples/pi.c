/* An ordinary MPI program: it knows nothing of Forte.
 *
 *   mpicc examples/pi.c -o pi && forte run -n 4 ./pi
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    const long steps = 10000000;
    int rank, size;
    double share = 0, pi;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    /* The integral of 4 / (1 + x^2) from 0 to 1, by the midpoint rule. */
    for (long step = rank; step < steps; step += size) {
        double x = (step + 0.5) / steps;
        share += 4 / (1 + x * x) / steps;
    }
    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("pi is about %.8f, say %d ranks\n", pi, size);

    MPI_Finalize();
    return 0;
}
