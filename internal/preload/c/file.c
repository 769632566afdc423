/* A file's life: open, sync and close, and the calls that change its view or pointer. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "interposer.h"

enum { FUSE_MAGIC = 0x65735546 };

static pthread_mutex_t files_lock = PTHREAD_MUTEX_INITIALIZER;
static struct file *files;

static struct file *look_up(MPI_File handle, bool remove) {
  pthread_mutex_lock(&files_lock);
  struct file **link = &files;
  while (*link && (*link)->handle != handle) link = &(*link)->next;
  struct file *f = *link;
  if (f && remove) *link = f->next;
  pthread_mutex_unlock(&files_lock);
  return f;
}

struct file *file_find(MPI_File handle) { return look_up(handle, false); }

int file_error(struct file *f, const char *what, int cause) {
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  fprintf(stderr, "lexfs: cannot %s %s on rank %d (%s): %s; see the log of lexfs on that node\n", what, f->path,
          f->rank, host, strerror(cause));
  switch (cause) {
  case ENOSPC: return MPI_ERR_NO_SPACE;
  case EDQUOT: return MPI_ERR_QUOTA;
  case EROFS: return MPI_ERR_READ_ONLY;
  case EACCES: return MPI_ERR_ACCESS;
  case ENOMEM: return MPI_ERR_NO_MEM;
  default: return MPI_ERR_IO;
  }
}

int file_raise(struct file *f, int error) {
  if (error != MPI_SUCCESS) mpi.File_call_errhandler(f->handle, error);
  return error;
}

bool on_fuse(const char *path) {
  struct statfs filesystem;
  return statfs(path, &filesystem) == 0 && filesystem.f_type == FUSE_MAGIC;
}

static void discard(struct file *f) {
  descriptor_close(f);
  pthread_mutex_destroy(&f->lock);
  free(f->path);
  free(f->absolute);
  free(f);
}

static char *absolute_path(const char *path) {
  char directory[PATH_MAX], *joined;
  if (*path == '/' || !getcwd(directory, sizeof directory)) return strdup(path);
  return asprintf(&joined, "%s/%s", directory, path) < 0 ? NULL : joined;
}

/* open_on_lexfs returns NULL for any other file, and does not open it unless it is on FUSE. */
static struct file *open_on_lexfs(const char *name, int amode) {
  const char *path = opened_path(name);
  struct file *f = path && on_fuse(path) ? malloc(sizeof *f) : NULL;
  if (!f) return NULL;
  *f = (struct file){.amode = amode, .path = strdup(path), .absolute = absolute_path(path), .fd = -1, .pointer = -1,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
  if (!f->path || !f->absolute || !descriptor_hold(f)) {
    discard(f);
    return NULL;
  }
  descriptor_release(f);
  return f;
}

/* ROMIO's data sieving writes back the bytes between a rank's runs, under a lock that the interposer does
 * not take. It could undo other ranks' writes, so it stays off for the calls that the library serves. The
 * hint goes with every view, since Open MPI does not pass MPI_File_set_info on to ROMIO. */
static int forward_without_sieving(struct call *c, int info_index) {
  MPI_Info given = (MPI_Info)c->arg[info_index], info = mpi.no_info;
  if (given == mpi.no_info) mpi.Info_create(&info);
  else mpi.Info_dup(given, &info);
  mpi.Info_set(info, "romio_ds_write", "disable");
  c->arg[info_index] = (word)info;
  int rc = forward(c);
  mpi.Info_free(&info);
  return rc;
}

/* adopt serves a file that the library has opened, if all ranks find the same one on lexfs. */
static void adopt(MPI_File handle, MPI_Comm comm, const char *name, int amode) {
  struct file *f = open_on_lexfs(name, amode);
  int64_t inode = f ? f->inode : 0;
  int64_t vote[] = {f == NULL, inode, ~inode, mpi.romio}; /* the largest complement gives the smallest inode number */
  if (!agree_on_open(comm, vote, 4) || vote[0] || vote[1] != ~vote[2] || !channel_open(&f->channel, comm)) {
    explain(name, f ? "it is not the same lexfs file on every rank" : "it is not a lexfs file that takes views");
    if (f) discard(f);
    return;
  }
  f->handle = handle;
  f->split_waits = vote[3];
  mpi.Comm_rank(comm, &f->rank);

  pthread_mutex_lock(&files_lock);
  f->next = files;
  files = f;
  pthread_mutex_unlock(&files_lock);
}

/* stripe has rank 0 make the file if there are striping hints, and tells every rank what came of it. A wrong
 * communicator is left for the library to report. */
static enum striping stripe(MPI_Comm comm, const char *name, MPI_Info info) {
  int rank = 0, inter = 0;
  if (!comm || comm == mpi.no_comm || mpi.Comm_test_inter(comm, &inter) != MPI_SUCCESS || inter) return NOT_STRIPED;
  mpi.Comm_rank(comm, &rank);
  int64_t outcome = rank == 0 ? create_striped(name, info) : NOT_STRIPED;
  return agree_on_open(comm, &outcome, 1) ? outcome : NOT_STRIPED;
}

int on_open(struct call *c) {
  MPI_Comm comm = (MPI_Comm)c->arg[0];
  const char *name = (const char *)c->arg[1];
  int amode = (int)c->arg[2];
  MPI_File *handle = (MPI_File *)c->arg[4];
  if (!name || !handle) return forward(c);

  /* Every rank meets here whatever its mode, since ranks that disagree must get the library's error. */
  bool creating = amode & MPI_MODE_CREATE && !(amode & MPI_MODE_RDONLY);
  enum striping striping = stripe(comm, creating ? name : NULL, (MPI_Info)c->arg[3]);
  if (striping == STRIPED) c->arg[2] = amode & ~MPI_MODE_EXCL; /* rank 0 has just made sure of that */
  /* Only the library can call the handler for opens, so it is given a name that it cannot open. */
  if (striping == REFUSED) c->arg[1] = (word) "/dev/null/striping refused";

  int rc = forward_to_generic_driver(c, 1);
  if (rc == MPI_SUCCESS && !(amode & MPI_MODE_SEQUENTIAL)) adopt(*handle, comm, name, amode); /* that mode has only the shared pointer */
  return rc;
}

int on_get_amode(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  int rc = forward(c);
  if (f && rc == MPI_SUCCESS) *(int *)c->arg[1] |= f->amode & MPI_MODE_EXCL;
  return rc;
}

/* ROMIO calls fsync only where it has written itself, so the interposer must. It waits for no other rank,
 * because ROMIO does not, and programs call this from one rank alone. */
int on_sync(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  /* This comes first, since the library's fsync would wait to see whether this descriptor writes more. */
  int cause = f && atomic_exchange(&f->unsynced, false) ? descriptor_sync(f) : 0, rc = forward(c);
  if (!cause) return rc;
  f->unsynced = true;
  int error = file_error(f, "sync", cause);
  return rc != MPI_SUCCESS ? rc : file_raise(f, error);
}

/* The last close stores the file, and only that rank learns of a failure. All ranks are told. */
int on_close(struct call *c) {
  MPI_File *handle = (MPI_File *)c->arg[0];
  struct file *f = handle ? look_up(*handle, true) : NULL;
  if (!f) return forward(c);
  if (debugging())
    fprintf(stderr, "lexfs: %s: rank %d: %ld calls served, %ld left to the MPI library\n", f->path, f->rank, f->served, f->left);
  int cause = descriptor_close(f), error = agree(&f->channel, cause ? file_error(f, "close", cause) : MPI_SUCCESS);
  channel_close(&f->channel);
  file_raise(f, error);
  discard(f);
  int rc = forward(c);
  return error != MPI_SUCCESS ? error : rc;
}

void file_set_pointer(struct file *f, int64_t pointer) {
  pthread_mutex_lock(&f->lock);
  f->pointer = pointer;
  pthread_mutex_unlock(&f->lock);
}

int on_set_view(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f) return forward(c);
  int rc = forward_without_sieving(c, 5);
  pthread_mutex_lock(&f->lock);
  f->view.current = false;
  f->pointer = rc == MPI_SUCCESS ? 0 : -1;
  pthread_mutex_unlock(&f->lock);
  return rc;
}

int on_set_info(struct call *c) {
  return file_find((MPI_File)c->arg[0]) ? forward_without_sieving(c, 1) : forward(c);
}

int on_seek(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  int rc = forward(c);
  if (f) file_set_pointer(f, rc == MPI_SUCCESS && (int)c->arg[2] == MPI_SEEK_SET ? c->arg[1] : -1);
  return rc;
}
