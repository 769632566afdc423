/* PnetCDF with a fixed and a record variable, split along the fastest axis.
 * usage: pnetcdf_grow PATH nofill|fill|grow
 *   fill   the library fills both variables first, and the last row of each keeps the fill value
 *   grow   as fill; then the header outgrows its space, so the library moves data that nobody has closed
 * Each rank then reads a neighbour's columns. Exit status 0 if every value is right. */
#include <mpi.h>
#include <pnetcdf.h>
#include <stdio.h>
#include <string.h>

enum { Y = 16, X = 300, RECORDS = 3 };
#define OK(call) do { int e_ = (call); if (e_) fprintf(stderr, "%s: %s\n", #call, ncmpi_strerror(e_)), MPI_Abort(MPI_COMM_WORLD, 1); } while (0)

static int values[RECORDS + 1][Y][X], got[Y][X];

static void choose(int r, int rows) {
    for (int v = 0; v <= RECORDS; v++)
        for (int y = 0; y < Y; y++)
            for (int x = 0; x < X; x++) values[v][y][x] = y < rows ? ((r * 10 + v) * Y + y) * X + x : NC_FILL_INT;
}

int main(int argc, char **argv) {
    int rank, size, file, dims[3], fixed, series, old, requests[RECORDS], results[RECORDS], bad = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 3) MPI_Abort(MPI_COMM_WORLD, 2);
    int fill = strcmp(argv[2], "nofill") != 0, rows = Y - fill;

    OK(ncmpi_create(MPI_COMM_WORLD, argv[1], NC_CLOBBER | NC_64BIT_DATA, MPI_INFO_NULL, &file));
    OK(ncmpi_set_fill(file, fill ? NC_FILL : NC_NOFILL, &old));
    OK(ncmpi_def_dim(file, "time", NC_UNLIMITED, dims));
    OK(ncmpi_def_dim(file, "y", Y, dims + 1));
    OK(ncmpi_def_dim(file, "x", X * size, dims + 2));
    OK(ncmpi_def_var(file, "fixed", NC_INT, 2, dims + 1, &fixed));
    OK(ncmpi_def_var(file, "series", NC_INT, 3, dims, &series));
    OK(ncmpi_enddef(file));

    choose(rank, rows);
    MPI_Offset start[3] = {0, 0, rank * X}, count[3] = {1, rows, X};
    OK(ncmpi_put_vara_int_all(file, fixed, start + 1, count + 1, *values[RECORDS]));
    for (int t = 0; t < RECORDS; t++) {
        start[0] = t;
        if (fill) OK(ncmpi_fill_var_rec(file, series, t));
        OK(ncmpi_iput_vara_int(file, series, start, count, *values[t], requests + t));
    }
    OK(ncmpi_wait_all(file, RECORDS, requests, results));
    for (int t = 0; t < RECORDS; t++) OK(results[t]);
    if (!strcmp(argv[2], "grow")) {
        static char history[10000];
        memset(history, 'h', sizeof history);
        OK(ncmpi_redef(file));
        OK(ncmpi_put_att_text(file, NC_GLOBAL, "history", sizeof history, history));
        OK(ncmpi_enddef(file));
    }
    OK(ncmpi_close(file));
    MPI_Barrier(MPI_COMM_WORLD);

    OK(ncmpi_open(MPI_COMM_WORLD, argv[1], NC_NOWRITE, MPI_INFO_NULL, &file));
    choose((rank + 1) % size, rows);
    start[2] = (rank + 1) % size * X, count[1] = Y;
    for (int t = 0; t <= RECORDS; t++) {
        start[0] = t;
        if (t < RECORDS) OK(ncmpi_get_vara_int_all(file, series, start, count, *got));
        else OK(ncmpi_get_vara_int_all(file, fixed, start + 1, count + 1, *got));
        bad |= memcmp(got, values[t], sizeof got) != 0;
    }
    OK(ncmpi_close(file));
    MPI_Allreduce(MPI_IN_PLACE, &bad, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) puts(bad ? "FAIL" : "PASS");
    MPI_Finalize();
    return bad != 0;
}
