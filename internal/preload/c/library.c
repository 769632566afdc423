/* Binding to the process's MPI library. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interposer.h"

struct library mpi;

/* The compiler's path, and then the libraries that it links. */
static const char *const built_with[] = {
#include "built_with.h"
};

#define QUOTE(x) #x
#define TEXT(x) QUOTE(x)
#if defined(OPEN_MPI)
#define BUILT_FOR "Open MPI " TEXT(OMPI_MAJOR_VERSION) "." TEXT(OMPI_MINOR_VERSION) "." TEXT(OMPI_RELEASE_VERSION)
#elif defined(I_MPI_VERSION)
#define BUILT_FOR "Intel MPI " I_MPI_VERSION
#elif defined(CRAY_MPICH_VERSION)
#define BUILT_FOR "Cray MPICH " TEXT(CRAY_MPICH_VERSION)
#elif defined(MPICH_VERSION)
#define BUILT_FOR "MPICH " MPICH_VERSION
#else
#define BUILT_FOR "an implementation of MPI " TEXT(MPI_VERSION) "." TEXT(MPI_SUBVERSION)
#endif

static void *library;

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

bool first_rank(void) {
  /* An MPI's own launcher comes first, since under Slurm its ranks inherit the numbers of its daemons. */
  static const char *const names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "FLUX_TASK_RANK", "SLURM_PROCID"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
    const char *rank = getenv(names[i]);
    if (rank) return strcmp(rank, "0") == 0;
  }
  return true;
}

/* The call for the version takes no handle and works before MPI_Init, so it is safe with any MPI. */
static void report_other_mpi(const char *path) {
  static char version[1 << 16];
  int length, (*get_version)(char *, int *) = (int (*)(char *, int *))next_symbol("PMPI_Get_library_version");
  if (get_version) get_version(version, &length);
  version[strcspn(version, ",\n")] = 0;
  char *end = version;
  for (const char *c = version; *c; c++)
    if (!strchr(" \t", *c) || !strchr(" \t", c[1])) *end++ = *c == '\t' ? ' ' : *c;
  *end = 0;
  fprintf(stderr, "lexfs: the interposer was built for another MPI, and is not used: this program runs %s (%s), but %s compiles "
                  "for " BUILT_FOR ". Name the program's own compiler with --mpicc\n", version, path, built_with[0]);
}

static bool built_for(void *object) {
  bool found = false;
  for (size_t i = 1; !found && i < sizeof built_with / sizeof *built_with; i++) {
    void *linked = dlopen(built_with[i], RTLD_LAZY | RTLD_NOLOAD);
    found = linked == object;
    if (linked) dlclose(linked);
  }
  return found;
}

bool library_bind(void) {
  const char *path = object_of(next_symbol("PMPI_Type_get_contents")); /* a name that no profiler defines */
  if (!*path) return false;
  library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  bool matches = library && built_for(library);
#define X(name) matches = matches && (mpi.name = (__typeof__(mpi.name))dlsym(library, "PMPI_" #name));
  MPI_FUNCTIONS(X)
#undef X
  if (!matches) {
    if (first_rank()) report_other_mpi(path);
    return false;
  }
  mpi.byte = MPI_BYTE;
  mpi.int64 = MPI_INT64_T;
  mpi.no_type = MPI_DATATYPE_NULL;
  mpi.max = MPI_MAX;
  mpi.no_info = MPI_INFO_NULL;
  mpi.no_comm = MPI_COMM_NULL;
#ifdef OPEN_MPI
  const char *io = getenv("OMPI_MCA_io"); /* mpirun's --mca sets it too */
  mpi.romio = io && (*io == '^' ? strstr(io, "ompio") != NULL : strstr(io, "romio") && !strstr(io, "ompio"));
#else
  mpi.romio = true;
#endif
  return true;
}

void *library_symbol(const char *name) { return dlsym(library, name); }

mpi_function *library_transfer(unsigned how) {
  char name[64];
  snprintf(name, sizeof name, "PMPI_File_%s%s%s%s%s", how & NONBLOCKING ? "i" : "", how & WRITE ? "write" : "read",
           how & AT ? "_at" : "", how & ALL ? "_all" : "", how & LARGE ? "_c" : "");
  return (mpi_function *)library_symbol(name);
}
