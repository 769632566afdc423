/* The interposer's own descriptors.
 *
 * They count against the program's limit, so only the files that were used last keep theirs, and none does once
 * the program is running short. The others are opened again by name when they are next used. The connections
 * to the side door go with the last of them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interposer.h"

enum { MOST_OPEN = 64, SHARE_OF_LIMIT = 16, LARGEST_LIMIT = 1 << 20 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static struct file *open_files[MOST_OPEN];
static int open_count, allowance;
static uint64_t holds;

static int descriptor_limit(void) {
  struct rlimit limit;
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < LARGEST_LIMIT ? (int)limit.rlim_cur : LARGEST_LIMIT;
}

static void forget_nth(int i) {
  open_files[i] = open_files[--open_count];
  if (open_count == 0) door_hang_up();
}

static void close_nth(int i) {
  struct file *f = open_files[i];
  forget_nth(i);
  if (close(f->fd) != 0 && !f->close_error) f->close_error = errno;
  f->fd = -1;
}

/* trim closes the descriptors that have been idle for longest, until at most keep are open. */
static void trim(int keep) {
  while (open_count > keep) {
    int oldest = -1;
    for (int i = 0; i < open_count; i++)
      if (open_files[i]->holders == 0 && (oldest < 0 || open_files[i]->last_held < open_files[oldest]->last_held)) oldest = i;
    if (oldest < 0) return;
    close_nth(oldest);
  }
}

/* is_file tells whether fd is open on f. The first descriptor that f gets says which file that is. */
static bool is_file(struct file *f, int fd) {
  struct stat st;
  if (fstat(fd, &st) != 0) return false;
  if (f->device == 0) f->device = st.st_dev, f->inode = st.st_ino;
  return f->device == st.st_dev && f->inode == st.st_ino;
}

static void reopen(struct file *f) {
  trim(MOST_OPEN - 1);
  if (open_count == MOST_OPEN) return;
  int flags = f->amode & MPI_MODE_RDONLY ? O_RDONLY : f->amode & MPI_MODE_WRONLY ? O_WRONLY : O_RDWR;
  /* Without O_DIRECT, lexfs would let a descriptor that only reads use the page cache. */
  int fd = TEMP_FAILURE_RETRY(open(f->absolute, flags | O_CLOEXEC | O_DIRECT)), limit = descriptor_limit();
  /* A new descriptor gets the lowest free number, so a high one in use shows that few are left. This one's own
   * number does not tell: it may have filled a gap that trim made. */
  int high = limit - limit / 4;
  if (fd >= 0 || errno == EMFILE) allowance = fd >= 0 && fcntl(high, F_GETFD) < 0 ? limit / SHARE_OF_LIMIT : 0;
  if (fd < 0) return;
  if (!takes_views(fd) || !is_file(f, fd)) {
    close(fd);
    return;
  }
  f->fd = fd;
  open_files[open_count++] = f;
  pthread_mutex_lock(&f->lock);
  f->view.current = false;
  f->sent.length = 0;
  pthread_mutex_unlock(&f->lock);
}

bool descriptor_hold(struct file *f) {
  pthread_mutex_lock(&lock);
  if (f->fd < 0) reopen(f);
  bool held = f->fd >= 0;
  f->holders += held;
  f->last_held = ++holds;
  trim(allowance);
  pthread_mutex_unlock(&lock);
  return held;
}

void descriptor_release(struct file *f) {
  pthread_mutex_lock(&lock);
  f->holders--;
  trim(allowance);
  pthread_mutex_unlock(&lock);
}

int descriptor_sync(struct file *f) {
  if (descriptor_hold(f)) {
    int cause = TEMP_FAILURE_RETRY(fsync(f->fd)) == 0 ? 0 : errno;
    descriptor_release(f);
    return cause;
  }
  /* The file has lost its name, or no descriptor is free. The library's own will do as well. */
  for (int fd = 0, limit = descriptor_limit(); fd < limit; fd++)
    if (is_file(f, fd)) return TEMP_FAILURE_RETRY(fsync(fd)) == 0 ? 0 : errno;
  return ESTALE;
}

int descriptor_close(struct file *f) {
  pthread_mutex_lock(&lock);
  int fd = f->fd, cause = f->close_error;
  for (int i = 0; i < open_count; i++)
    if (open_files[i] == f) forget_nth(i);
  f->fd = -1;
  pthread_mutex_unlock(&lock);
  /* This close may store the whole file, and other threads need not wait for that. */
  return fd >= 0 && close(fd) != 0 && !cause ? errno : cause;
}
