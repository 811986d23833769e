// Each rank prints its number, the size of its world, and the sum of all ranks. With an argument, rank 1 fails.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **words) {
    int rank, size, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (count > 1 && rank == 1) {
        return strcmp(words[1], "abort") ? 3 : MPI_Abort(MPI_COMM_WORLD, 7);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d/%d=%d\n", rank, size, sum);
    fflush(stdout);
    return MPI_Finalize();
}
