/* Runs several programs, built as shared objects, in one launch: starting MPI costs more than most of them do.
 * After each, rank 0 prints the worst status of any rank. usage: batch MODULE ARGUMENTS... ; MODULE ARGUMENTS... ; */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

/* The programs get these in place of the library's. */
int MPI_Init(int *argc, char ***argv) { return MPI_SUCCESS; }
int MPI_Finalize(void) { return MPI_SUCCESS; }

static int run(int argc, char **argv) {
  void *module = dlopen(argv[0], RTLD_NOW);
  if (!module) return fprintf(stderr, "%s\n", dlerror()), 127;
  MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN);
  int status = ((int (*)(int, char **))dlsym(module, "main"))(argc, argv);
  dlclose(module);
  /* A program that stayed loaded would begin its next run with the data that it last read. */
  return dlopen(argv[0], RTLD_NOW | RTLD_NOLOAD) ? 126 : status;
}

int main(int argc, char **argv) {
  int rank;
  PMPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int first = 1, end = 1; end < argc; end++) {
    if (strcmp(argv[end], ";") != 0) continue;
    argv[end] = NULL;
    int status = run(end - first, argv + first);
    MPI_Allreduce(MPI_IN_PLACE, &status, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("batch: status %d\n", status), fflush(stdout);
    first = end + 1;
  }
  return PMPI_Finalize();
}
