/* The exported names. Each has its PMPI_ twin, since that is what most Fortran bindings call. */
#define _GNU_SOURCE
#include "entry.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct nth_object {
  int skip;
  char name[4096];
};

static int name_nth(struct dl_phdr_info *info, size_t size, void *data) {
  struct nth_object *o = data;
  (void)size;
  if (o->skip-- > 0) return 0;
  snprintf(o->name, sizeof o->name, "%s", info->dlpi_name);
  return 1;
}

void *next_symbol(const char *name) {
  void *found = dlsym(RTLD_NEXT, name);
  /* Python loads MPI with RTLD_LOCAL, where RTLD_NEXT does not look. Objects are taken one at a time
   * because dlopen inside dl_iterate_phdr can deadlock. Object 0 is the program. */
  for (int i = 1; !found; i++) {
    struct nth_object o = {.skip = i};
    if (!dl_iterate_phdr(name_nth, &o)) break;
    void *object = dlopen(o.name, RTLD_LAZY | RTLD_NOLOAD);
    if (!object) continue;
    if (dlsym(object, "MPI_Comm_rank")) found = dlsym(object, name);
    if (!found) dlclose(object);
  }
  return found;
}

const char *object_of(void *address) {
  Dl_info info;
  return address && dladdr(address, &info) ? info.dli_fname : "";
}

#define COUNTED(X, call, flags) X(call, on_transfer, flags, NULL) X(call##_c, on_transfer, flags | LARGE, &call##_entry)

#define TRANSFERS(X, verb, flags)                           \
  COUNTED(X, File_##verb, flags)                            \
  COUNTED(X, File_##verb##_at, flags | AT)                  \
  COUNTED(X, File_##verb##_all, flags | ALL)                \
  COUNTED(X, File_##verb##_at_all, flags | AT | ALL)

#define SPLIT(X, call, flags) \
  COUNTED(X, File_##call##_begin, flags | ALL | BEGIN) X(File_##call##_end, on_split_end, 0, NULL)

/* The first two are here so that a program of another MPI hears of it as it starts. */
#define ENTRIES(X)                                \
  X(Init, NULL, 0, NULL)                          \
  X(Init_thread, NULL, 0, NULL)                   \
  X(File_open, on_open, 0, NULL)                  \
  X(File_delete, on_delete, 0, NULL)              \
  X(File_close, on_close, 0, NULL)                \
  X(File_sync, on_sync, 0, NULL)                  \
  X(File_get_amode, on_get_amode, 0, NULL)        \
  X(File_set_view, on_set_view, 0, NULL)          \
  X(File_set_info, on_set_info, 0, NULL)          \
  X(File_seek, on_seek, 0, NULL)                  \
  TRANSFERS(X, read, READ)                        \
  TRANSFERS(X, write, WRITE)                      \
  TRANSFERS(X, iread, READ | NONBLOCKING)         \
  TRANSFERS(X, iwrite, WRITE | NONBLOCKING)       \
  SPLIT(X, read_all, READ)                        \
  SPLIT(X, read_at_all, READ | AT)                \
  SPLIT(X, write_all, WRITE)                      \
  SPLIT(X, write_at_all, WRITE | AT)

/* The ways into an entry. The first two are also where each name begins in entry.name. */
enum { PMPI_NAME, MPI_NAME, FROM_DARSHAN, WAYS };

struct entry {
  const char *name; /* with its leading P */
  handler *handle;
  unsigned how;
  struct entry *plain; /* for a large-count call, the one that takes an int */
  mpi_function *from_darshan;
  /* Found at the first call. Threads that race store the same values. */
  mpi_function *_Atomic next[WAYS];
  _Atomic bool ours[WAYS], resolved[WAYS];
};

static int enter(struct entry *e, int way, struct call c);

#define WAY(symbol, function, way)                                                  \
  int symbol(word a, word b, word c, word d, word e, word f) {                      \
    return enter(&function##_entry, way, (struct call){.arg = {a, b, c, d, e, f}}); \
  }

#define DEFINE(function, handler, flags, int_form)                                                    \
  static mpi_function function##_from_darshan;                                                        \
  static struct entry function##_entry = {.name = "PMPI_" #function, .handle = handler, .how = flags, \
                                          .plain = int_form, .from_darshan = function##_from_darshan}; \
  WAY(PMPI_##function, function, PMPI_NAME)                                                           \
  WAY(MPI_##function, function, MPI_NAME)                                                             \
  static WAY(function##_from_darshan, function, FROM_DARSHAN)
ENTRIES(DEFINE)

#define ADDRESS(function, handler, flags, int_form) &function##_entry,
static struct entry *const entries[] = {ENTRIES(ADDRESS) NULL};

/* Most profilers define the MPI_ names and call the PMPI_ ones, which leads them here. Darshan defines both,
 * and if it is linked to the program it calls the library directly, through a variable for each function.
 * Pointing those here lets it count a call before the interposer serves it. Any other such profiler would
 * either miss the calls that are served or hide the rest, so then nothing is served. */
static bool follow_profilers(void) {
  mpi_function **variables[sizeof entries / sizeof *entries] = {NULL};
  for (int i = 0; entries[i]; i++) {
    char name[64];
    void *next = dlsym(RTLD_NEXT, entries[i]->name);
    if (!entries[i]->handle || !next || next == library_symbol(entries[i]->name)) continue;
    snprintf(name, sizeof name, "__real_%s", entries[i]->name);
    if ((variables[i] = dlsym(RTLD_NEXT, name))) continue;
    if (first_rank())
      fprintf(stderr, "lexfs: %s passes MPI-IO straight to the MPI library, so the interposer is not used; to have both, "
                      "put that file first in LD_PRELOAD\n", object_of(next));
    return false;
  }
  for (int i = 0; entries[i]; i++)
    if (variables[i]) *variables[i] = entries[i]->from_darshan;
  return true;
}

static bool serving;

static void start(void) { serving = library_bind() && follow_profilers(); }

static void resolve(struct entry *e, int way) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  void *next = way == FROM_DARSHAN ? library_symbol(e->name) : next_symbol(e->name + way);
  /* A profiler goes first, and comes back by another way. */
  e->ours[way] = serving && e->handle && strcmp(object_of(next), object_of(library_symbol(e->name))) == 0;
  e->next[way] = (mpi_function *)next;
  e->resolved[way] = true;
}

static int enter(struct entry *e, int way, struct call c) {
  enum { ERR_COUNT = 2 }; /* MPI_ERR_COUNT in MPICH, in Open MPI and in the standard ABI */
  if (!e->resolved[way]) resolve(e, way);
  c.library = e->next[way];
  c.how = e->how;
  if (c.library) return e->ours[way] ? e->handle(&c) : forward(&c);
  /* mpi4py uses a large-count call wherever it finds the name, though it may have found only this one. */
  if (e->plain) {
    word count = transfer_arguments(&c)[1];
    return count < INT_MIN || count > INT_MAX ? ERR_COUNT : enter(e->plain, way, c);
  }
  fprintf(stderr, "lexfs: %s was called, but no library of this program defines it\n", e->name + (way == MPI_NAME));
  abort();
}
