/* Prints a line without flushing it, and dies. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    printf("last words\n");
    abort();
}
