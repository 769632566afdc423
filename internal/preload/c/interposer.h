/* The lexfs MPI-IO interposer.
 *
 * The MPI library opens every file and keeps its view, pointers and error handler. For a file on lexfs the
 * interposer opens a second descriptor, sends the view to the daemon through it, and turns reads and writes
 * into pread and pwrite of packed bytes. All else goes to the library unchanged.
 *
 *   entry.c       the exported names, and finding the functions that they hide
 *   library.c     the MPI functions that the interposer itself calls
 *   file.c        open, sync, close, and the calls that change a view or a file pointer
 *   lustre.c      striping hints, and names with a driver's prefix
 *   descriptor.c  the second descriptors, of which only a few are open at a time
 *   agree.c       agreement among ranks
 *   transfer.c    the life of a read or write
 *   view.c        the ioctls
 *   door.c        moving the bytes, through the side door or the mount
 *   datatype.c    MPI datatypes to shapes
 *   shape.c       nested strides, with no MPI in them
 *
 * Locks are taken in this order: the descriptors', then a file's. None is held while waiting for a rank.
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
  X(Comm_compare) X(Comm_dup) X(Comm_free) X(Comm_rank) X(Comm_size) X(Comm_test_inter)           \
  X(Grequest_complete) X(Grequest_start) X(Iallreduce) X(Irecv) X(Isend) X(Test)                  \
  X(File_call_errhandler) X(File_get_atomicity) X(File_get_position) X(File_get_view)             \
  X(File_seek) X(Info_create) X(Info_dup) X(Info_free) X(Info_get) X(Info_set)                    \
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
  MPI_Comm no_comm;
  bool romio; /* it does MPI-IO with ROMIO, and not with Open MPI's OMPIO */
} mpi;

/* library_transfer returns the library's read or write of the given kind, which must not be a split one. */
mpi_function *library_transfer(unsigned how);

/* debugging tells whether LEXFS_MPI_DEBUG is set. If so, explain tells why something is left to the library. */
bool debugging(void);
void explain(const char *path, const char *reason);

struct view {
  bool current;        /* it reflects the last MPI_File_set_view */
  const char *refusal; /* why the daemon does not have it, or NULL */
  int64_t etype;       /* bytes in the unit of offsets */
  int64_t reach;       /* packed bytes that it maps */
  int64_t start;       /* the packed offset in the daemon's view at which it begins */
};

/* The view that the daemon has, if it is short enough to keep. */
struct sent_view {
  int64_t at;                /* of its first byte */
  int64_t length, words[64]; /* its encoding, moved to offset 0; length is 0 if none is kept */
};

/* A channel carries one file's messages. Files that have the same ranks share its communicator. */
struct channel {
  struct group *group; /* NULL for a file of one rank */
  int tag;
};

/* agree_on_open replaces each value with the largest that any rank has, over the communicator that the
 * program gave to MPI_File_open. It tells whether it could. */
bool agree_on_open(MPI_Comm comm, int64_t *values, int n);
/* channel_open is collective over comm, and tells whether it succeeded. */
bool channel_open(struct channel *c, MPI_Comm comm);
void channel_close(struct channel *c);
/* agree returns the largest value that any rank passes, once all have, or MPI_ERR_OTHER. */
int agree(const struct channel *c, int value);

/* A file that every rank of its communicator has found on lexfs. */
struct file {
  struct file *next;
  MPI_File handle;
  struct channel channel;
  int rank, amode;
  char *path, *absolute; /* as the program named it, and as it is found after a chdir */
  uint64_t device, inode;
  _Atomic long served, left; /* reads and writes, by the interposer and by the library */
  _Atomic bool unsynced;

  /* MPI allows one split collective call at a time on a file, from one thread. */
  bool split_waits; /* its begin call waits for the other ranks, as ROMIO's does and OMPIO's does not */
  bool split_begun;
  MPI_Status split_status;

  /* Guarded by the descriptors' lock. fd does not change while the file is held. */
  int fd, holders;
  int close_error; /* the errno of the first close that failed */
  uint64_t last_held;

  pthread_mutex_t lock; /* guards what follows */
  struct view view;
  struct sent_view sent;
  /* The individual file pointer, or -1 to ask the library. ROMIO's answer takes time in proportion to it. */
  int64_t pointer;
};

struct file *file_find(MPI_File handle);
/* file_error logs a failed system call and returns its MPI error class. */
int file_error(struct file *f, const char *what, int cause);
/* file_raise passes an error class to the file's handler, and returns it. */
int file_raise(struct file *f, int error);
void file_set_pointer(struct file *f, int64_t pointer);
bool on_fuse(const char *path);

/* descriptor_hold keeps f->fd open until descriptor_release, and tells whether it could open it. */
bool descriptor_hold(struct file *f);
void descriptor_release(struct file *f);
/* These two return an errno. */
int descriptor_sync(struct file *f);
int descriptor_close(struct file *f);

/* opened_path returns the path that the library opens for name, or NULL if that is in doubt. */
const char *opened_path(const char *name);
/* forward_to_generic_driver is forward for a call with a file's name. It keeps ROMIO from using Lustre's driver
 * on FUSE, where that divides by a stripe count of 0. */
int forward_to_generic_driver(struct call *c, int name_index);
/* create_striped makes a new file with the striping that the hints ask for, if it is to lie on Lustre. A NULL
 * name makes none. */
enum striping { NOT_STRIPED, STRIPED, REFUSED } create_striped(const char *name, MPI_Info info);

bool takes_views(int fd);
/* view_update sends the library's view to the daemon, unless f->view is current. */
void view_update(struct file *f);

/* flatten returns where count items of type lie, or sets the arena's failure. */
struct shape flatten(struct arena *a, MPI_Datatype type, int64_t count);
/* type_release frees a datatype that the library handed out, unless it is predefined. */
void type_release(MPI_Datatype type);

#pragma GCC visibility pop
#endif
