/* The reads and writes. Start at on_transfer. */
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
  void *result; /* the status, or the request */

  struct arena arena;
  struct shape memory;
  bool held;    /* the file's descriptor */
  int64_t done; /* bytes */
};

static struct transfer parse(struct call *c) {
  const word *rest = transfer_arguments(c);
  return (struct transfer){.how = c->how, .offset = c->how & AT ? c->arg[1] : 0, .buffer = rest[0],
                           .count = c->how & LARGE ? rest[1] : (int)rest[1], .type = (MPI_Datatype)rest[2],
                           .result = (void *)rest[3]};
}

/* The library may know how to reach memory that the processor cannot, such as a GPU's. Only memory that is to be
 * packed needs this test. The rest goes straight to the kernel, which answers EFAULT. */
static const char NOT_HOST_MEMORY[] = "the buffer is not in host memory";

static bool addressable(uintptr_t address) {
  char byte;
  struct iovec to = {&byte, 1}, from = {(void *)address, 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

/* describe finds the transfer's memory. Like locate, it returns a reason to leave the call to the library,
 * or NULL. Wrong arguments are such a reason, so that they get the library's own errors. */
static const char *describe(struct file *f, struct transfer *t) {
  int atomic = 0;
  bool needs_result = t->how & NONBLOCKING || MPI_STATUS_IGNORE != NULL;
  if (t->count < 0 || t->offset < 0 || !t->type || t->type == mpi.no_type || (!t->result && needs_result))
    return "an argument is wrong";
  if (f->amode & (t->how & WRITE ? MPI_MODE_RDONLY : MPI_MODE_WRONLY)) return "the file was not opened for this";
  if (mpi.File_get_atomicity(f->handle, &atomic) != MPI_SUCCESS || atomic) return "the file is in atomic mode";
  if (t->count == 0) return NULL;
  t->memory = flatten(&t->arena, t->type, t->count);
  if (t->arena.failure) return t->arena.failure;
  return t->memory.size == 0 || t->memory.kind == RUN || addressable(t->buffer + t->memory.at) ? NULL : NOT_HOST_MEMORY;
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
  if (!t->held && !(t->held = descriptor_hold(f))) return "the file cannot be opened again";
  pthread_mutex_lock(&f->lock);
  const char *refusal = locate_locked(f, t, claim);
  pthread_mutex_unlock(&f->lock);
  return refusal;
}

/* move_packed moves the next n bytes, or fewer at the end of the file, and returns an errno. */
static int move_packed(struct file *f, struct transfer *t, char *bytes, int64_t n) {
  while (n > 0) {
    ssize_t moved = door_move(f->fd, t->how & WRITE, bytes, n, f->view.start + t->offset * f->view.etype + t->done);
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

/* A caller such as HDF5 takes a short count to mean that the buffer's tail is unread, and zeroes it. That is
 * true only of plain memory. For any other the libraries differ in what they count and leave, so the library
 * must do that read again. */
static bool needs_library_count(const struct transfer *t) {
  return !(t->how & WRITE) && t->done < t->memory.size && (t->memory.kind != RUN || t->memory.at != 0);
}

/* The outcome of a transfer is one of these, or LEFT plus an error class. The largest wins among ranks. */
enum { SERVED, LEFT };

static int move(struct file *f, struct transfer *t) {
  if (t->memory.size == 0) return SERVED;
  int cause = t->memory.kind == RUN ? move_packed(f, t, (char *)(t->buffer + t->memory.at), t->memory.size)
                                    : move_scattered(f, t);
  if (cause && cause != EFAULT) return LEFT + file_error(f, t->how & WRITE ? "write" : "read", cause);
  if (!cause && !needs_library_count(t)) return SERVED;
  explain(f->path, cause ? NOT_HOST_MEMORY : "a read into scattered memory met the end of the file");
  return LEFT;
}

/* Where the ranks act together they meet twice. Before, so that all of them serve the call or none does;
 * after, so that all learn of an error. The libraries' aggregators also order a collective call after every
 * rank's earlier calls and before its later ones. Programs rely on that, and the two meetings keep it. */
static int serve(struct file *f, struct transfer *t, bool together) {
  const char *refusal = describe(f, t);
  if (!refusal) refusal = locate(f, t, !together);
  if (refusal) explain(f->path, refusal);
  if (together ? agree(&f->channel, refusal != NULL) : refusal != NULL) return LEFT;

  int outcome = together && locate(f, t, true) ? LEFT + MPI_ERR_IO : move(f, t);
  if (t->how & WRITE) f->unsynced = true; /* even with nothing to write, so that a sync tells of the others' errors */
  if (together) outcome = agree(&f->channel, outcome);
  if (outcome == LEFT && t->memory.size > 0 && !(t->how & AT)) mpi.File_seek(f->handle, t->offset, MPI_SEEK_SET);
  return outcome;
}

static int set_status(void *bytes, MPI_Status *status) {
  mpi.Status_set_elements_x(status, mpi.byte, (intptr_t)bytes);
  return mpi.Status_set_cancelled(status, 0);
}

static int free_nothing(void *bytes) { return (void)bytes, MPI_SUCCESS; }
static int cancel_nothing(void *bytes, int complete) { return (void)bytes, (void)complete, MPI_SUCCESS; }

/* report fills in the status. A nonblocking call is finished when it returns, and gets a request that says so. */
static int report(const struct transfer *t) {
  void *bytes = (void *)(intptr_t)t->done;
  if (!(t->how & NONBLOCKING)) return t->result == MPI_STATUS_IGNORE ? MPI_SUCCESS : set_status(bytes, t->result);
  MPI_Request *request = t->result;
  int rc = mpi.Grequest_start(set_status, free_nothing, cancel_nothing, bytes, request);
  return rc != MPI_SUCCESS ? rc : mpi.Grequest_complete(*request);
}

/* begin_split turns the beginning of a split collective call into the blocking call, whose status is kept. */
static void begin_split(struct file *f, struct call *c) {
  f->split_begun = true;
  set_status(NULL, &f->split_status);
  transfer_arguments(c)[3] = (word)&f->split_status;
  c->how &= ~BEGIN;
}

int on_transfer(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f) return forward(c);
  unsigned asked = c->how;
  if (asked & BEGIN && f->split_begun) return file_raise(f, mpi.romio ? MPI_ERR_IO : MPI_ERR_REQUEST);
  if (asked & BEGIN) begin_split(f, c);
  /* A call that may not wait for the other ranks cannot learn whether they serve it. So each rank acts alone,
   * and one that needs the library makes the independent call. */
  if (asked & NONBLOCKING || (asked & BEGIN && !f->split_waits)) c->how &= ~ALL;

  struct transfer t = parse(c);
  int outcome = serve(f, &t, c->how & ALL);
  arena_free(&t.arena);
  if (t.held) descriptor_release(f);
  if (outcome != LEFT) {
    f->served++;
    int rc = report(&t);
    return outcome == SERVED ? rc : file_raise(f, outcome - LEFT);
  }
  f->left++;
  if (c->how != asked) c->library = library_transfer(c->how);
  int rc = forward(c);
  if (!(c->how & AT)) file_set_pointer(f, -1);
  return rc;
}

int on_split_end(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f || !f->split_begun) return forward(c);
  MPI_Status *status = (MPI_Status *)c->arg[2];
  f->split_begun = false;
  if (status && status != MPI_STATUS_IGNORE) *status = f->split_status;
  return MPI_SUCCESS;
}
