/* The exported names. Each has its PMPI_ twin, since that is what most Fortran bindings call. */
#define _GNU_SOURCE
#include "entry.h"

#include <dlfcn.h>
#include <link.h>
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
    if (dlsym(object, "MPI_Init")) found = dlsym(object, name);
    if (!found) dlclose(object);
  }
  return found;
}

struct entry {
  const char *name; /* with its leading P */
  handler *handle;
  unsigned how;
  /* Found at the first call. Threads that race store the same values. */
  mpi_function *_Atomic next[2];
  _Atomic bool ours[2];
};

enum { PMPI_NAME, MPI_NAME }; /* also where each begins in entry.name */

static bool same_object(void *a, void *b) {
  Dl_info x, y;
  return a && b && dladdr(a, &x) && dladdr(b, &y) && x.dli_fbase == y.dli_fbase;
}

static void resolve(struct entry *e, int which) {
  void *next = next_symbol(e->name + which);
  if (!next) {
    fprintf(stderr, "lexfs: %s was called, but no library of this program defines it\n", e->name + which);
    abort();
  }
  /* A profiler that defines the MPI_ name goes first, and comes back through the PMPI_ one. */
  e->ours[which] = library_matches() && same_object(next, next_symbol(e->name));
  e->next[which] = (mpi_function *)next;
}

static int enter(struct entry *e, int which, struct call c) {
  if (!e->next[which]) resolve(e, which);
  c.library = e->next[which];
  c.how = e->how;
  return e->ours[which] ? e->handle(&c) : forward(&c);
}

#define EXPORT(symbol, entry, which)                                         \
  int symbol(word a, word b, word c, word d, word e, word f) {               \
    return enter(&entry, which, (struct call){.arg = {a, b, c, d, e, f}});   \
  }

#define ENTRY(call, handler, flags)                                                                    \
  static struct entry call##_entry = {.name = "PMPI_File_" #call, .handle = handler, .how = flags};    \
  EXPORT(PMPI_File_##call, call##_entry, PMPI_NAME)                                                    \
  EXPORT(MPI_File_##call, call##_entry, MPI_NAME)

#define COUNTED(call, handler, flags) ENTRY(call, handler, flags) ENTRY(call##_c, handler, (flags) | LARGE)

ENTRY(open, on_open, 0)
ENTRY(close, on_close, 0)
ENTRY(sync, on_sync, 0)
ENTRY(preallocate, on_preallocate, 0)
ENTRY(set_view, on_set_view, 0)
ENTRY(set_info, on_set_info, 0)
ENTRY(seek, on_seek, 0)

COUNTED(read, on_transfer, READ)
COUNTED(read_at, on_transfer, READ | AT)
COUNTED(read_all, on_transfer, READ | ALL)
COUNTED(read_at_all, on_transfer, READ | AT | ALL)
COUNTED(write, on_transfer, WRITE)
COUNTED(write_at, on_transfer, WRITE | AT)
COUNTED(write_all, on_transfer, WRITE | ALL)
COUNTED(write_at_all, on_transfer, WRITE | AT | ALL)

/* The library serves these, but they move the individual file pointer. */
COUNTED(iread, on_library_transfer, 0)
COUNTED(iread_all, on_library_transfer, 0)
COUNTED(read_all_begin, on_library_transfer, 0)
COUNTED(iwrite, on_library_transfer, 0)
COUNTED(iwrite_all, on_library_transfer, 0)
COUNTED(write_all_begin, on_library_transfer, 0)
