/* Stands in for Darshan: it defines both names of each call, and keeps the next definition in a variable.
 * With -DPRIVATE=static it is a profiler whose variables cannot be found. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>

#ifndef PRIVATE
#define PRIVATE
#endif

#define PROFILE(call, parameters, arguments)                                                    \
  PRIVATE int(*__real_PMPI_File_##call) parameters;                                             \
  int MPI_File_##call parameters {                                                              \
    if (!__real_PMPI_File_##call) __real_PMPI_File_##call = dlsym(RTLD_NEXT, "PMPI_File_" #call); \
    fputs("profiler: " #call "\n", stderr);                                                     \
    return __real_PMPI_File_##call arguments;                                                   \
  }                                                                                             \
  int PMPI_File_##call parameters __attribute__((alias("MPI_File_" #call)));

PROFILE(open, (MPI_Comm c, const char *name, int mode, MPI_Info i, MPI_File *f), (c, name, mode, i, f))
PROFILE(write_all, (MPI_File f, const void *b, int n, MPI_Datatype t, MPI_Status *s), (f, b, n, t, s))
PROFILE(sync, (MPI_File f), (f))
PROFILE(close, (MPI_File *f), (f))
