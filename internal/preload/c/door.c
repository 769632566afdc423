/* The side door: a large transfer goes between the caller's own pages and the daemon through pipes, and not
 * through the mount. The package fusefs/internal/door describes the protocol. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "door.h"

/* Below SMALLEST, one trip through the mount costs less than the door's three. */
enum { SMALLEST = 512 << 10, MOST_CONNECTIONS = 16, HELLO_MS = 5000 };
enum { HELLO = 1, WRITE_REQUEST, READ_REQUEST, PIECE, READY, DONE };

struct pass {
  char name[32], proof[32], ticket[32];
};

#define LEXFS_GET_PASS _IOR('L', 0xE8, struct pass)

struct message {
  uint32_t kind, tag;
  int64_t at, n;
  char ticket[32];
};

/* A thread has a connection to itself for the length of a transfer, whatever the file. */
static struct connection {
  enum { UNUSED, IDLE, BUSY } state;
  int socket;
  int ends[2]; /* of the pipe that it has been lent, or -1 */
  char name[32];
} connections[MOST_CONNECTIONS];

/* Descriptors are opened and closed under this lock, so that a child of fork knows which it has inherited. */
static pthread_mutex_t connections_lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t smallest = INT64_MAX; /* transfer that uses the door */

static void lock(void) { pthread_mutex_lock(&connections_lock); }
static void unlock(void) { pthread_mutex_unlock(&connections_lock); }

static void close_pipe(struct connection *c) {
  for (int i = 0; i < 2; c->ends[i++] = -1)
    if (c->ends[i] >= 0) close(c->ends[i]);
}

static void hang_up(struct connection *c) {
  close_pipe(c);
  close(c->socket);
  c->state = UNUSED;
}

/* A child must not speak on its parent's connections, nor keep the daemon from seeing the parent die. Nor may it
 * keep a pipe, which would count against the user's allowance after the daemon has made another in its place. */
static void after_fork(void) {
  for (struct connection *c = connections; c < connections + MOST_CONNECTIONS; c++)
    if (c->state != UNUSED) hang_up(c);
  unlock();
}

void door_hang_up(void) {
  lock();
  for (struct connection *c = connections; c < connections + MOST_CONNECTIONS; c++)
    if (c->state == IDLE) hang_up(c);
  unlock();
}

static void set_up(void) {
  static const char *const off[] = {"0", "off", "no", "false"};
  const char *value = getenv("LEXFS_MPI_DOOR");
  for (size_t i = 0; value && i < sizeof off / sizeof *off; i++)
    if (strcasecmp(value, off[i]) == 0) return;
  if (pthread_atfork(lock, unlock, after_fork) == 0) smallest = value && strcasecmp(value, "always") == 0 ? 1 : SMALLEST;
}

static bool send_message(int socket, const struct message *m) {
  return TEMP_FAILURE_RETRY(send(socket, m, sizeof *m, MSG_NOSIGNAL)) == sizeof *m;
}

/* receive leaves -1 for the ends of a pipe that did not come, as when the process is out of descriptors. */
static bool receive(struct connection *c, struct message *m) {
  union {
    struct cmsghdr header;
    char room[CMSG_SPACE(2 * sizeof(int))];
  } control;
  struct iovec body = {m, sizeof *m};
  struct msghdr packet = {.msg_iov = &body, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  if (TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = c->socket, .events = POLLIN}, 1, -1)) != 1) return false;
  lock();
  bool received = recvmsg(c->socket, &packet, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) == sizeof *m;
  struct cmsghdr *rights = received ? CMSG_FIRSTHDR(&packet) : NULL;
  if (rights && rights->cmsg_type == SCM_RIGHTS) memcpy(c->ends, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
  unlock();
  return received;
}

/* greet connects, and makes sure that whoever listens is the daemon that gave the pass. Until then it waits
 * for nothing without a limit. */
static bool greet(int socket, const struct pass *pass) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  memcpy(address.sun_path + 1, pass->name, sizeof pass->name);
  struct ucred peer;
  struct message hello;
  return connect(socket, (struct sockaddr *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + sizeof pass->name) == 0 &&
         getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.uid == geteuid() &&
         TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, HELLO_MS)) == 1 &&
         recv(socket, &hello, sizeof hello, 0) == sizeof hello && hello.kind == HELLO &&
         memcmp(hello.ticket, pass->proof, sizeof pass->proof) == 0 && fcntl(socket, F_SETFL, 0) == 0;
}

static void give_back(struct connection *c, bool sound) {
  lock();
  if (sound) c->state = IDLE;
  else hang_up(c);
  unlock();
}

/* take returns a connection to the door of a pass, or NULL. */
static struct connection *take(const struct pass *pass) {
  struct connection *idle = NULL, *unused = NULL;
  lock();
  for (struct connection *c = connections; c < connections + MOST_CONNECTIONS; c++)
    if (c->state == UNUSED) unused = c;
    else if (c->state == IDLE && memcmp(c->name, pass->name, sizeof c->name) == 0) idle = c;
  struct connection *c = idle;
  if (!c && unused && (unused->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) >= 0) {
    c = unused;
    c->ends[0] = c->ends[1] = -1;
    memcpy(c->name, pass->name, sizeof c->name);
  }
  if (c) c->state = BUSY;
  unlock();
  if (!c || idle || greet(c->socket, pass)) return c;
  give_back(c, false);
  return NULL;
}

/* move_piece fills or empties a pipe as far as it can. The daemon sees in the pipe how far that was. */
static void move_piece(const int ends[2], bool writing, char *bytes, int64_t n) {
  for (ssize_t moved = 0; n > 0; bytes += moved, n -= moved) {
    struct iovec rest = {bytes, n};
    moved = TEMP_FAILURE_RETRY(writing ? vmsplice(ends[1], &rest, 1, SPLICE_F_NONBLOCK) : read(ends[0], bytes, n));
    if (moved <= 0) return;
  }
}

/* converse returns how much the daemon moved, or -1 if the connection is lost. A pipe refers to the caller's
 * pages, so even then it returns only when the daemon has finished with them and hung up, or has died. */
static int64_t converse(struct connection *c, const struct message *request, char *bytes) {
  struct message m;
  int socket = c->socket;
  if (!send_message(socket, request)) return -1;
  while (receive(c, &m)) {
    if (m.kind == DONE && m.n >= 0 && m.n <= request->n) return m.n;
    bool sound = m.kind == PIECE && m.at >= 0 && m.n >= 0 && m.n <= request->n - m.at;
    if (sound && c->ends[1] >= 0) move_piece(c->ends, request->kind == WRITE_REQUEST, bytes + m.at, m.n);
    lock();
    close_pipe(c);
    unlock();
    if (!sound || !send_message(socket, &(struct message){.kind = READY, .tag = m.tag})) break;
  }
  shutdown(socket, SHUT_WR);
  while (TEMP_FAILURE_RETRY(recv(socket, &m, sizeof m, 0)) > 0) continue;
  return -1;
}

/* through_door returns how many of the bytes it moved, from the first on. */
static int64_t through_door(int fd, bool writing, char *bytes, int64_t n, int64_t at) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  struct pass pass = {0};
  pthread_once(&once, set_up);
  if (n < smallest || TEMP_FAILURE_RETRY(ioctl(fd, LEXFS_GET_PASS, &pass)) != 0) return 0;

  int64_t moved = 0;
  int cancelling;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
  struct connection *c = take(&pass);
  if (c) {
    struct message request = {.kind = writing ? WRITE_REQUEST : READ_REQUEST, .at = at, .n = n,
                              .tag = writing ? (uintptr_t)bytes % sysconf(_SC_PAGESIZE) : 0};
    memcpy(request.ticket, pass.ticket, sizeof pass.ticket);
    moved = converse(c, &request, bytes);
    give_back(c, moved >= 0);
  }
  pthread_setcancelstate(cancelling, NULL);
  return moved < 0 ? 0 : moved;
}

ssize_t door_move(int fd, bool writing, char *bytes, int64_t n, int64_t at) {
  enum { STRETCH = 16 << 20 }; /* how much goes through the mount before the door is tried again */
  int64_t moved = through_door(fd, writing, bytes, n, at);
  if (moved > 0) return moved;
  if (n > STRETCH) n = STRETCH;
  return TEMP_FAILURE_RETRY(writing ? pwrite(fd, bytes, n, at) : pread(fd, bytes, n, at));
}
