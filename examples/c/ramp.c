/* A code that knows nothing of lexfs: each rank saves its own part of an array to its own file.
 *
 *     ramp DIR ROWSxCOLUMNS FIRST LAST
 *
 * runs steps FIRST+1 to LAST on that grid of ranks, from DIR/ramp.FIRST.RANK unless FIRST is 0, and saves
 * DIR/ramp.LAST.RANK. After n steps, u[i][j] is 1000 i + j + n.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static const int global[2] = {50, 70};

static void fail(const char *what)
{
    perror(what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void transfer(const char *dir, int step, int rank, double *u, size_t n, int save)
{
    char name[4096];
    snprintf(name, sizeof name, "%s/ramp.%d.%04d", dir, step, rank);
    FILE *f = fopen(name, save ? "wb" : "rb");
    if (!f || (save ? fwrite(u, sizeof *u, n, f) : fread(u, sizeof *u, n, f)) != n || fclose(f) != 0)
        fail(name);
}

int main(int argc, char **argv)
{
    int grid[2], periodic[2] = {0, 0}, at[2], start[2], count[2], rank;
    MPI_Comm cart;

    MPI_Init(&argc, &argv);
    if (argc != 5 || sscanf(argv[2], "%dx%d", &grid[0], &grid[1]) != 2) {
        fprintf(stderr, "usage: ramp DIR ROWSxCOLUMNS FIRST LAST\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    int first = atoi(argv[3]), last = atoi(argv[4]);
    MPI_Cart_create(MPI_COMM_WORLD, 2, grid, periodic, 0, &cart);
    MPI_Comm_rank(cart, &rank);
    MPI_Cart_coords(cart, rank, 2, at);
    for (int d = 0; d < 2; d++) { /* the first blocks get one more site each */
        int extra = global[d] % grid[d];
        count[d] = global[d] / grid[d] + (at[d] < extra);
        start[d] = global[d] / grid[d] * at[d] + (at[d] < extra ? at[d] : extra);
    }

    size_t n = (size_t)count[0] * count[1];
    double *u = malloc(n * sizeof *u);
    if (!u)
        fail("malloc");
    if (first > 0)
        transfer(argv[1], first, rank, u, n, 0);
    else
        for (int i = 0; i < count[0]; i++)
            for (int j = 0; j < count[1]; j++)
                u[i * count[1] + j] = 1000.0 * (start[0] + i) + start[1] + j;

    for (int step = first; step < last; step++)
        for (size_t k = 0; k < n; k++)
            u[k] += 1;

    transfer(argv[1], last, rank, u, n, 1);
    free(u);
    MPI_Finalize();
    return 0;
}
