/* Holds many files open, with hardly more descriptors and communicators than the library itself needs. */
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "check.h"

enum { FILES = 40, SPARE = 6, ROUNDS = 20 };
static MPI_File files[FILES];

static void limit_descriptors(int free) {
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  for (limit.rlim_cur = 0; free > 0; limit.rlim_cur++) free -= fcntl(limit.rlim_cur, F_GETFD) < 0;
  CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

/* Open MPI has too many communicators to use up. */
static void limit_communicators(int free) {
#ifndef OPEN_MPI
  static MPI_Comm taken[1 << 16];
  int n = 0;
  MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  while (n < 1 << 16 && MPI_Comm_dup(MPI_COMM_SELF, &taken[n]) == MPI_SUCCESS) n++;
  while (free-- > 0) MPI_Comm_free(&taken[--n]);
#endif
}

static int is_side_door(int fd) {
  struct sockaddr_un peer = {0};
  return getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer}) == 0 && memcmp(peer.sun_path, "\0lexfs-", 7) == 0;
}

static void put(int i, int at) { OK(MPI_File_write_at_all(files[i], at, &(int){1000 * i + 10 * at + rank}, 1, MPI_INT, MPI_STATUS_IGNORE)); }

static void *fill(void *file) {
  for (int at = 2; at < ROUNDS; at++) put((intptr_t)file, at);
  return NULL;
}

static void verify(int i, int n) {
  char name[32];
  snprintf(name, sizeof name, "../file%d", i);
  FILE *f = fopen(name, "r");
  CHECK(f && fseek(f, 13, SEEK_SET) == 0);
  for (int k = 0; k < n * ranks; k++) CHECK(getw(f) == 1000 * i + 10 * (k / ranks) + k % ranks);
  CHECK(getc(f) == EOF && fclose(f) == 0);
}

int main(void) {
  char name[32];
  int level;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
  begin();
  CHECK(level == MPI_THREAD_MULTIPLE);
  limit_communicators(FILES + SPARE);
  limit_descriptors((ompio() ? 2 : 1) * FILES + SPARE); /* OMPIO has a lock file beside each */
  for (int i = 0; i < FILES; i++) {
    snprintf(name, sizeof name, "file%d", i);
    files[i] = open_all(name, MPI_MODE_RDWR | MPI_MODE_CREATE);
    interleave(files[i], 1);
    put(i, 0);
  }
  for (int fd = 0; fd < 256; fd++) CHECK(!is_side_door(fd));

  /* The interposer must find the files again from another directory, and must not take a new file for an old one. */
  if (rank == 0) CHECK(mkdir("away", 0700) == 0 && rename("file0", "moved") == 0 && close(creat("file0", 0600)) == 0);
  MPI_Barrier(MPI_COMM_WORLD);
  CHECK(chdir("away") == 0);
  OK(MPI_File_sync(files[0]));
  for (int i = 0; i < FILES; i++) put(i, 1);

  /* Two threads make collective calls on files that share a communicator, and the ranks start them in either order. */
  pthread_t threads[2];
  for (int k = 0; k < 2; k++) CHECK(pthread_create(&threads[k], NULL, fill, (void *)(intptr_t)(1 + (k + rank) % 2)) == 0);
  for (int k = 0; k < 2; k++) pthread_join(threads[k], NULL);

  for (int i = 0; i < FILES; i++) close_all(files[i]);
  if (rank == 0) CHECK(rename("../moved", "../file0") == 0);
  for (int i = 0; rank == 0 && i < FILES; i++) verify(i, i == 1 || i == 2 ? ROUNDS : 2);
  return end();
}
