/* The blocking reads and writes. Start at on_transfer. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "interposer.h"

/* The daemon works on 4 MiB of a transfer at a time, so packing more gains nothing. */
enum { PIECE = 4 << 20, PAGE = 4096 };

struct transfer {
  unsigned how;
  int64_t offset, count; /* in etypes, and in items of type */
  uintptr_t buffer;
  MPI_Datatype type;
  MPI_Status *status;

  struct arena arena;
  struct shape memory;
  int64_t done; /* bytes */
};

static struct transfer parse(const struct call *c) {
  const word *rest = c->arg + (c->how & AT ? 2 : 1);
  return (struct transfer){.how = c->how, .offset = c->how & AT ? c->arg[1] : 0, .buffer = rest[0],
                           .count = c->how & LARGE ? rest[1] : (int)rest[1], .type = (MPI_Datatype)rest[2],
                           .status = (MPI_Status *)rest[3]};
}

/* The library may know how to reach memory that the processor cannot, such as a GPU's. */
static bool addressable(uintptr_t address) {
  char byte;
  struct iovec to = {&byte, 1}, from = {(void *)address, 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

/* describe finds the transfer's memory. Like locate, it returns a reason to leave the call to the library,
 * or NULL. Wrong arguments are such a reason, so that they get the library's own errors. */
static const char *describe(struct file *f, struct transfer *t) {
  int atomic = 0;
  if (t->count < 0 || t->offset < 0 || !t->type || t->type == mpi.no_type || (!t->status && MPI_STATUS_IGNORE != NULL))
    return "an argument is wrong";
  if (f->amode & (t->how & WRITE ? MPI_MODE_RDONLY : MPI_MODE_WRONLY)) return "the file was not opened for this";
  if (mpi.File_get_atomicity(f->handle, &atomic) != MPI_SUCCESS || atomic) return "the file is in atomic mode";
  if (t->count == 0) return NULL;
  t->memory = flatten(&t->arena, t->type, t->count);
  if (t->arena.failure) return t->arena.failure;
  return t->memory.size == 0 || addressable(t->buffer + t->memory.at) ? NULL : "the buffer is not in host memory";
}

static const char *locate_locked(struct file *f, struct transfer *t, bool claim) {
  view_update(f);
  if (f->view.refusal) return f->view.refusal;
  if (t->memory.size % f->view.etype != 0) return "the size is not a whole number of etypes";
  if (!(t->how & AT)) {
    MPI_Offset pointer = f->pointer;
    if (pointer < 0 && mpi.File_get_position(f->handle, &pointer) != MPI_SUCCESS) return "the file pointer is unknown";
    t->offset = f->pointer = pointer;
  }
  int64_t length = t->memory.size / f->view.etype;
  if (t->offset > f->view.reach / f->view.etype - length) return "the view does not ascend that far";
  if (claim && !(t->how & AT)) {
    if (mpi.File_seek(f->handle, t->offset + length, MPI_SEEK_SET) != MPI_SUCCESS) return "the file pointer cannot move";
    f->pointer = t->offset + length;
  }
  return NULL;
}

/* locate finds the transfer's place in the file. To claim it is to move the file pointer past it. */
static const char *locate(struct file *f, struct transfer *t, bool claim) {
  if (t->memory.size == 0) return NULL;
  pthread_mutex_lock(&f->lock);
  const char *refusal = locate_locked(f, t, claim);
  pthread_mutex_unlock(&f->lock);
  return refusal;
}

/* move_packed moves the next n bytes, or fewer at the end of the file, and returns an errno. */
static int move_packed(struct file *f, struct transfer *t, char *bytes, int64_t n) {
  while (n > 0) {
    ssize_t moved = door_move(f->fd, t->how & WRITE, bytes, n, t->offset * f->view.etype + t->done);
    if (moved < 0) return errno;
    if (moved == 0) return t->how & WRITE ? EIO : 0;
    bytes += moved;
    n -= moved;
    t->done += moved;
  }
  return 0;
}

static int move_scattered(struct file *f, struct transfer *t) {
  int64_t size = t->memory.size;
  void *piece = NULL;
  int cause = posix_memalign(&piece, PAGE, size < PIECE ? size : PIECE);
  for (int64_t start = 0; !cause && start < size && start == t->done; start += PIECE) {
    int64_t n = size - start < PIECE ? size - start : PIECE;
    if (t->how & WRITE) shape_copy(&t->memory, t->buffer, start, n, piece, true);
    cause = move_packed(f, t, piece, n);
    if (!(t->how & WRITE)) shape_copy(&t->memory, t->buffer, start, t->done - start, piece, false);
  }
  free(piece);
  return cause;
}

static int move(struct file *f, struct transfer *t) {
  if (t->memory.size == 0) return MPI_SUCCESS;
  int cause = t->memory.kind == RUN ? move_packed(f, t, (char *)(t->buffer + t->memory.at), t->memory.size)
                                    : move_scattered(f, t);
  if (t->how & WRITE) {
    pthread_mutex_lock(&f->lock);
    f->unsynced = true;
    pthread_mutex_unlock(&f->lock);
  }
  return cause ? file_error(f, t->how & WRITE ? "write" : "read", cause) : MPI_SUCCESS;
}

/* In a collective call the ranks meet twice. Before, so that all of them serve it or none does; after, so
 * that all learn of an error. The libraries' aggregators also order a collective call after every rank's
 * earlier calls and before its later ones. Programs rely on that, and the two meetings keep it. */
int on_transfer(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f) return forward(c);
  struct transfer t = parse(c);
  bool collective = t.how & ALL;

  const char *refusal = describe(f, &t);
  if (!refusal) refusal = locate(f, &t, !collective);
  if (refusal) explain(f->path, refusal);
  if (collective ? file_agree(f, refusal != NULL) : refusal != NULL) {
    arena_free(&t.arena);
    return on_library_transfer(c);
  }
  f->served++;

  int error = collective && locate(f, &t, true) ? MPI_ERR_IO : move(f, &t);
  arena_free(&t.arena);
  if (collective) error = file_agree(f, error);
  if (t.status != MPI_STATUS_IGNORE) {
    mpi.Status_set_elements_x(t.status, mpi.byte, t.done);
    mpi.Status_set_cancelled(t.status, 0);
  }
  return file_raise(f, error);
}
