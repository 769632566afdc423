/* A file's life: open, sync and close, and the calls that change its view or pointer. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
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

int64_t file_agree(struct file *f, int64_t value) {
  return f->ranks == 1 || agree(f->comm, &value, 1, NULL) == MPI_SUCCESS ? value : MPI_ERR_OTHER;
}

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

/* opened_path returns the path that the library opened, or NULL if that is in doubt. ROMIO strips a prefix
 * such as "ufs:", and OMPIO takes it as part of the name. */
static const char *opened_path(const char *name) {
  static const char *const prefixes[] = {"ufs:", "nfs:", "lustre:", "gpfs:", "xfs:", "panfs:"};
  for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++) {
    size_t n = strlen(prefixes[i]);
    if (strncasecmp(name, prefixes[i], n) != 0) continue;
    if (access(name, F_OK) != 0) return name + n;
    return access(name + n, F_OK) != 0 ? name : NULL;
  }
  return name;
}

static void discard(struct file *f) {
  if (f->fd >= 0) close(f->fd);
  pthread_mutex_destroy(&f->lock);
  free(f->path);
  free(f);
  door_hang_up();
}

/* open_on_lexfs returns NULL for any other file, and does not open it unless it is on FUSE. */
static struct file *open_on_lexfs(const char *name, int amode, int64_t *inode) {
  const char *path = opened_path(name);
  struct statfs filesystem;
  struct stat st;
  if (!path || statfs(path, &filesystem) != 0 || filesystem.f_type != FUSE_MAGIC) return NULL;
  struct file *f = malloc(sizeof *f);
  if (!f) return NULL;
  *f = (struct file){.amode = amode, .path = strdup(path), .pointer = -1, .lock = PTHREAD_MUTEX_INITIALIZER};
  int flags = amode & MPI_MODE_RDONLY ? O_RDONLY : amode & MPI_MODE_WRONLY ? O_WRONLY : O_RDWR;
  f->fd = TEMP_FAILURE_RETRY(open(path, flags | O_CLOEXEC));
  if (!f->path || f->fd < 0 || !takes_views(f->fd) || fstat(f->fd, &st) != 0) {
    discard(f);
    return NULL;
  }
  *inode = st.st_ino;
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

static const char LATE[] =
    "lexfs: MPI_File_open is still waiting for other ranks. If some of them run without the interposer it will "
    "wait for ever: every rank needs LD_PRELOAD (mpirun -x LD_PRELOAD), and every node must see that file\n";

int on_open(struct call *c) {
  MPI_Comm comm = (MPI_Comm)c->arg[0];
  const char *name = (const char *)c->arg[1];
  int amode = (int)c->arg[2], ranks = 0, rc = forward(c);
  if (rc != MPI_SUCCESS || amode & MPI_MODE_SEQUENTIAL) return rc; /* that mode has only the shared pointer */

  int64_t inode = 0;
  struct file *f = open_on_lexfs(name, amode, &inode);
  mpi.Comm_size(comm, &ranks);
  int64_t vote[] = {f == NULL, inode, ~inode}; /* the largest complement gives the smallest inode number */
  bool counted = ranks == 1 || agree(comm, vote, 3, LATE) == MPI_SUCCESS;
  if (!counted || vote[0] || vote[1] != ~vote[2] || (ranks > 1 && mpi.Comm_dup(comm, &f->comm) != MPI_SUCCESS)) {
    explain(name, f ? "it is not the same lexfs file on every rank" : "it is not a lexfs file that takes views");
    if (f) discard(f);
    return rc;
  }
  f->handle = *(MPI_File *)c->arg[4];
  f->ranks = ranks;
  mpi.Comm_rank(comm, &f->rank);

  pthread_mutex_lock(&files_lock);
  f->next = files;
  files = f;
  pthread_mutex_unlock(&files_lock);
  return rc;
}

/* ROMIO calls fsync only where it has written itself, so the interposer must. */
int on_sync(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f) return forward(c);
  pthread_mutex_lock(&f->lock);
  bool unsynced = f->unsynced;
  f->unsynced = false;
  pthread_mutex_unlock(&f->lock);

  int error = MPI_SUCCESS;
  if (file_agree(f, unsynced)) { /* waiting for all also keeps half-filled extents from being flushed */
    if (unsynced && TEMP_FAILURE_RETRY(fsync(f->fd)) != 0) error = file_error(f, "sync", errno);
    error = file_agree(f, error);
  }
  if (error == MPI_SUCCESS) return forward(c);
  pthread_mutex_lock(&f->lock);
  f->unsynced = true;
  pthread_mutex_unlock(&f->lock);
  return file_raise(f, error);
}

/* The library reserves space by writing zeros. Under session consistency those must have arrived before
 * another node writes over them. */
int on_preallocate(struct call *c) {
  struct file *f = file_find((MPI_File)c->arg[0]);
  int rc = forward(c);
  if (!f) return rc;
  int error = file_agree(f, TEMP_FAILURE_RETRY(fsync(f->fd)) == 0 ? MPI_SUCCESS : file_error(f, "preallocate", errno));
  return rc != MPI_SUCCESS ? rc : file_raise(f, error);
}

/* The last close stores the file, and only that rank learns of a failure. All ranks are told. */
int on_close(struct call *c) {
  MPI_File *handle = (MPI_File *)c->arg[0];
  struct file *f = handle ? look_up(*handle, true) : NULL;
  if (!f) return forward(c);
  if (debugging())
    fprintf(stderr, "lexfs: %s: rank %d: %ld calls served, %ld left to the MPI library\n", f->path, f->rank, f->served, f->left);
  int error = file_agree(f, close(f->fd) == 0 ? MPI_SUCCESS : file_error(f, "close", errno));
  f->fd = -1;
  if (f->ranks > 1) mpi.Comm_free(&f->comm);
  file_raise(f, error);
  discard(f);
  int rc = forward(c);
  return error != MPI_SUCCESS ? error : rc;
}

static void set_pointer(struct file *f, int64_t pointer) {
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
  if (f) set_pointer(f, rc == MPI_SUCCESS && (int)c->arg[2] == MPI_SEEK_SET ? c->arg[1] : -1);
  return rc;
}

int on_library_transfer(struct call *c) {
  int rc = forward(c);
  struct file *f = file_find((MPI_File)c->arg[0]);
  if (!f) return rc;
  f->left++;
  if (!(c->how & AT)) set_pointer(f, -1);
  return rc;
}
