/* The lexfs MPI-IO interposer.
 *
 * The MPI library opens every file and keeps its view, pointers and error handler. For a file on lexfs the
 * interposer opens a second descriptor, sends the view to the daemon through it, and turns blocking reads
 * and writes into pread and pwrite of packed bytes. All else goes to the library unchanged.
 *
 *   entry.c     the exported names, and finding the functions that they hide
 *   library.c   the MPI functions that the interposer itself calls; agreement among ranks
 *   file.c      open, sync, close, and the calls that change a view or a file pointer
 *   transfer.c  the life of a read or write
 *   view.c      the ioctls
 *   door.c      moving the bytes, through the side door or the mount
 *   datatype.c  MPI datatypes to shapes
 *   shape.c     nested strides, with no MPI in them
 */
#ifndef LEXFS_INTERPOSER_H
#define LEXFS_INTERPOSER_H

#include <mpi.h>
#include <pthread.h>

#include "door.h"
#include "entry.h"
#include "shape.h"

#pragma GCC visibility push(hidden)

#if MPI_VERSION >= 4
#define MPI4_FUNCTIONS(X) X(Type_get_envelope_c) X(Type_get_contents_c)
#else
#define MPI4_FUNCTIONS(X)
#endif

#define MPI_FUNCTIONS(X)                                                                          \
  X(Comm_dup) X(Comm_free) X(Comm_rank) X(Comm_size) X(Iallreduce) X(Test)                        \
  X(File_call_errhandler) X(File_get_atomicity) X(File_get_position) X(File_get_view)             \
  X(File_seek) X(Info_create) X(Info_dup) X(Info_free) X(Info_set)                                \
  X(Status_set_cancelled) X(Status_set_elements_x) X(Type_free) X(Type_get_contents)              \
  X(Type_get_envelope) X(Type_get_extent_x) X(Type_get_true_extent_x) X(Type_size_x)              \
  MPI4_FUNCTIONS(X)

/* Looked up at run time, so that preloading brings no MPI library into a process. Handles such as MPI_BYTE
 * are here because in Open MPI they are addresses in the library. */
extern struct library {
#define X(name) __typeof__(PMPI_##name) *name;
  MPI_FUNCTIONS(X)
#undef X
  MPI_Datatype byte, int64, no_type;
  MPI_Op max;
  MPI_Info no_info;
} mpi;

/* agree replaces each value with the largest that any rank of comm has. It returns an MPI error code. */
int agree(MPI_Comm comm, int64_t *values, int n, const char *late_warning);

/* debugging tells whether LEXFS_MPI_DEBUG is set. If so, explain tells why something is left to the library. */
bool debugging(void);
void explain(const char *path, const char *reason);

struct view {
  bool current;        /* it reflects the last MPI_File_set_view */
  const char *refusal; /* why the daemon does not have it, or NULL */
  int64_t etype;       /* bytes in the unit of offsets */
  int64_t reach;       /* packed bytes that it maps */
};

/* A file that every rank of its communicator has found on lexfs. */
struct file {
  struct file *next;
  MPI_File handle;
  MPI_Comm comm; /* a private copy, unless ranks is 1 */
  int rank, ranks, amode, fd;
  char *path;
  _Atomic long served, left; /* reads and writes, by the interposer and by the library */

  pthread_mutex_t lock; /* guards what follows; never held while waiting for a rank */
  struct view view;
  /* The individual file pointer, or -1 to ask the library. ROMIO's answer takes time in proportion to it. */
  int64_t pointer;
  bool unsynced;
};

struct file *file_find(MPI_File handle);
/* file_agree returns the largest value that any of the file's ranks passes, once all have. */
int64_t file_agree(struct file *f, int64_t value);
/* file_error logs a failed system call and returns its MPI error class. */
int file_error(struct file *f, const char *what, int cause);
/* file_raise passes an error class to the file's handler, and returns it. */
int file_raise(struct file *f, int error);

bool takes_views(int fd);
/* view_update sends the library's view to the daemon, unless f->view is current. */
void view_update(struct file *f);

/* flatten returns where count items of type lie, or sets the arena's failure. */
struct shape flatten(struct arena *a, MPI_Datatype type, int64_t count);
/* type_release frees a datatype that the library handed out, unless it is predefined. */
void type_release(MPI_Datatype type);

#pragma GCC visibility pop
#endif
