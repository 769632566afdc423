/* A rank with the interposer's end of the side door, and no MPI.
 *
 *   door_rank SCENE ROUNDS OFFSET PATH...
 *
 * In each round it writes SIZE bytes of the tests' pattern, spoils its buffer at once, and reads them back.
 * It exits with 1 if a call fails and 2 if anything else is wrong. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "../../../internal/preload/c/door.c"

enum { SIZE = (5 << 20) + 123, THREADS = 4, CROWD = 64 };

static const char *scene;
static int rounds, file, size = SIZE, before; /* the last counts descriptors before any transfer */

#define CHECK(ok) ((ok) ? (void)0 : (fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #ok), exit(2)))

static bool is(const char *name) { return strcmp(scene, name) == 0; }

static int descriptors(void) {
  int open = 0;
  for (int fd = 0; fd < 256; fd++) open += fcntl(fd, F_GETFD) >= 0;
  return open;
}

/* The linker sends the door's calls here. The third piece meets its fate with its pipe half filled. */
ssize_t __real_vmsplice(int, const struct iovec *, size_t, unsigned);
ssize_t __wrap_vmsplice(int fd, const struct iovec *v, size_t count, unsigned flags) {
  static _Atomic int calls;
  int call = ++calls;
  if (call == 3) return __real_vmsplice(fd, &(struct iovec){v->iov_base, (v->iov_len + 1) / 2}, 1, flags);
  if (call == 1 && is("crowd")) raise(SIGSTOP);
  if (call == 4 && is("forking") && fork() == 0) CHECK(descriptors() == before), _exit(0);
  if (call == 4 && is("stopped-writing")) raise(SIGSTOP);
  if (call >= 4 && is("rejected")) return errno = EFAULT, -1;
  return __real_vmsplice(fd, v, count, flags);
}

ssize_t __real_read(int, void *, size_t);
ssize_t __wrap_read(int fd, void *p, size_t n) {
  static _Atomic int calls;
  if (++calls == 1 && is("stopped-reading")) raise(SIGSTOP);
  return __real_read(fd, p, n);
}

static char pattern(int seed, uint64_t at) { return (at * 2654435761 + ((uint64_t)seed * 40503 << 16)) >> 20 | 1; }

static void move_all(bool writing, char *bytes, int64_t at) {
  for (ssize_t done = 0, moved; done < size; done += moved)
    if ((moved = door_move(file, writing, bytes + done, size - done, at + done)) <= 0) perror("door_move"), exit(1);
}

static void *work(void *offset) {
  int64_t at = (intptr_t)offset;
  char *bytes = (char *)malloc(size + 1) + 1;
  for (int round = 1; round <= rounds; round++) {
    for (int i = 0; i < size; i++) bytes[i] = pattern(round, at + i);
    move_all(true, bytes, at);
    memset(bytes, 0, size);
    move_all(false, bytes, at);
    for (int i = 0; i < size; i++) CHECK(bytes[i] == pattern(round, at + i));
  }
  return NULL;
}

static void await_children(void) {
  for (int status; wait(&status) > 0;) CHECK(status == 0);
}

/* A child that is forked amid its parent's transfers makes its own, through the same descriptor. */
static void threads_and_forks(void) {
  pthread_t threads[THREADS];
  work(0);
  for (intptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)(i * size)) == 0);
  for (intptr_t i = THREADS; i < 2 * THREADS; i++)
    if (fork() == 0) work((void *)(i * size)), _exit(0);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  await_children();
}

/* The kernel does not see the door's writes, and yet a reader must not be left with the pages that it had. */
static void beside_a_reader(const char *path) {
  static char seen[SIZE];
  CHECK(ftruncate(file, SIZE) == 0 && close(file) == 0);
  int reader = open(path, O_RDONLY);
  CHECK(pread(reader, seen, SIZE, 0) == SIZE && (file = open(path, O_RDWR)) >= 0);
  work(0);
  CHECK(pread(reader, seen, SIZE, 0) == SIZE && close(reader) == 0);
  for (int i = 0; i < SIZE; i++) CHECK(seen[i] == pattern(rounds, i));
}

/* In another network namespace the door's name is free, and here someone without the proof has taken it. */
static void impostor(void) {
  struct pass pass;
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  CHECK(ioctl(file, LEXFS_GET_PASS, &pass) == 0);
  memcpy(address.sun_path + 1, pass.name, sizeof pass.name);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  CHECK(bind(listener, (void *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + sizeof pass.name) == 0 && listen(listener, 1) == 0);
  if (fork() != 0) return (void)close(listener);
  int visitor = accept(listener, NULL, NULL);
  close(listener);
  CHECK(send_message(visitor, &(struct message){.kind = HELLO}) && recv(visitor, &pass, sizeof pass, 0) == 0);
  _exit(0);
}

/* spare_pipes asks the kernel how many more pipes of 1 MiB this user may have. */
static int spare_pipes(void) {
  int ends[256][2], n = 0;
  for (bool granted = true; granted && n < 256; n++) {
    CHECK(pipe(ends[n]) == 0);
    granted = fcntl(ends[n][1], F_SETPIPE_SZ, 1 << 20) > 0;
  }
  for (int i = 0; i < n; i++) close(ends[i][0]), close(ends[i][1]);
  return n;
}

/* Each rank that is lent a pipe stops and keeps it. The others must finish without. */
static void crowd(char **paths, int nodes) {
  pid_t ranks[CROWD];
  int spare = spare_pipes(), stopped = 0, status;
  size = (1 << 20) + 123;
  for (intptr_t i = 0; i < CROWD; i++)
    if ((ranks[i] = fork()) == 0) {
      CHECK((file = open(paths[i % nodes], O_RDWR | O_CREAT, 0644)) >= 0);
      work((void *)(i * size));
      _exit(close(file) != 0);
    }
  for (int i = 0; i < CROWD; i++) {
    CHECK(waitpid(ranks[i], &status, WUNTRACED) > 0 && (status == 0 || WIFSTOPPED(status)));
    if (status != 0) ranks[stopped++] = ranks[i];
  }
  int taken = spare - spare_pipes();
  while (stopped > 0) kill(ranks[--stopped], SIGCONT);
  await_children();
  printf("pipes: %d of %d\n", taken, spare);
}

static void ignore(int signal) { (void)signal; }

int main(int argc, char **argv) {
  CHECK(argc >= 5);
  scene = argv[1], rounds = atoi(argv[2]);
  if (is("crowd")) return crowd(argv + 4, argc - 4), 0;
  CHECK((file = open(argv[4], O_RDWR | O_CREAT, 0644)) >= 0);
  before = descriptors();
  int next = dup(STDERR_FILENO);
  close(next);
  if (is("no-descriptors")) CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){next + 2, next + 2}) == 0);
  if (is("namespace") || is("impostor")) CHECK(unshare(CLONE_NEWNET) == 0);
  if (is("impostor")) impostor();
  if (is("signals")) {
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 300}, {0, 300}}, NULL) == 0);
  }
  if (is("threads")) threads_and_forks();
  else if (is("reader")) beside_a_reader(argv[4]);
  else work((void *)(intptr_t)atoll(argv[3]));
  await_children();
  door_hang_up();
  CHECK(descriptors() == before);
  return close(file) != 0;
}
