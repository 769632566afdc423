/* Binding to the process's MPI library, and agreement among ranks. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "interposer.h"

struct library mpi;

static const char *const built_for[] = {
#include "built_for.h"
};

static void *library;
static bool matches;

bool debugging(void) {
  const char *value = getenv("LEXFS_MPI_DEBUG");
  return value && *value && *value != '0';
}

void explain(const char *path, const char *reason) {
  if (debugging()) fprintf(stderr, "lexfs: %s: left to the MPI library: %s\n", path, reason);
}

#ifdef OMPI_PREDEFINED_GLOBAL
/* The program may hold its own copy of the library's variable, and then that copy is the handle. */
static void *variable(const char *name) {
  void *address = dlsym(RTLD_DEFAULT, name);
  return address ? address : dlsym(library, name);
}
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) ((type)variable(#global))
#endif

static void bind_library(void) {
  const char *witness = "PMPI_Type_get_contents";
  void *in_use = next_symbol(witness);
  for (size_t i = 0; in_use && !matches && i < sizeof built_for / sizeof *built_for; i++) {
    library = dlopen(built_for[i], RTLD_LAZY | RTLD_NOLOAD);
    matches = library && dlsym(library, witness) == in_use;
  }
#define X(name) matches = matches && (mpi.name = (__typeof__(mpi.name))dlsym(library, "PMPI_" #name));
  MPI_FUNCTIONS(X)
#undef X
  if (!matches) {
    explain("every file", "the interposer was built for another MPI");
    return;
  }
  mpi.byte = MPI_BYTE;
  mpi.int64 = MPI_INT64_T;
  mpi.no_type = MPI_DATATYPE_NULL;
  mpi.max = MPI_MAX;
  mpi.no_info = MPI_INFO_NULL;
}

bool library_matches(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, bind_library);
  return matches;
}

static const int64_t SPIN_NS = 200000, LONGEST_NAP_NS = 1000000, LATE_NS = 30000000000;

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* MPI's own waits spin, which would take the cores that the daemon needs to serve the slower ranks. So this
 * naps, for a small part of the time that it has already waited. */
int agree(MPI_Comm comm, int64_t *values, int n, const char *late_warning) {
  MPI_Request request;
  int done = 0, rc = mpi.Iallreduce(MPI_IN_PLACE, values, n, mpi.int64, mpi.max, comm, &request);
  int64_t start = now();
  while (rc == MPI_SUCCESS && (rc = mpi.Test(&request, &done, MPI_STATUS_IGNORE)) == MPI_SUCCESS && !done) {
    int64_t waited = now() - start, nap = waited / 16;
    if (waited < SPIN_NS) continue;
    nanosleep(&(struct timespec){.tv_nsec = nap < LONGEST_NAP_NS ? nap : LONGEST_NAP_NS}, NULL);
    if (late_warning && waited > LATE_NS) {
      fputs(late_warning, stderr);
      late_warning = NULL;
    }
  }
  return rc;
}
