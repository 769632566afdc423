/* Creates a file with MPI-IO, and writes each rank's digit. usage: hints PATH [KEY=VALUE] */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
  enum { MODE = MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_EXCL };
  MPI_File f;
  MPI_Info info;
  int rank, mode = 0;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Info_create(&info);
  if (argc > 2) {
    char *key = strsep(&argv[2], "=");
    MPI_Info_set(info, key, argv[2]);
  }
  if (MPI_File_open(MPI_COMM_WORLD, argv[1], MODE, info, &f) == MPI_SUCCESS) {
    MPI_File_set_errhandler(f, MPI_ERRORS_ARE_FATAL);
    MPI_File_write_at_all(f, rank, &(char){'0' + rank}, 1, MPI_CHAR, MPI_STATUS_IGNORE);
    MPI_File_get_amode(f, &mode);
    MPI_File_close(&f);
  } else {
    fputs("cannot open\n", stderr);
  }
  MPI_Finalize();
  return mode != MODE;
}
