/* Handing a view to the daemon. From then on the descriptor's offsets count packed bytes. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/ioctl.h>

#include "interposer.h"

struct view_chunk {
  uint32_t total, offset, length, pad;
  char data[8176];
};

#define LEXFS_IDENTIFY _IOR('L', 0xE0, uint64_t)
#define LEXFS_SET_VIEW _IOW('L', 0xE1, struct view_chunk)

enum { MOST_WORDS = (16 << 20) / sizeof(int64_t) };

static bool control(int fd, unsigned long request, void *argument) {
  int rc;
  do rc = ioctl(fd, request, argument);
  while (rc < 0 && errno == EINTR);
  return rc == 0;
}

bool takes_views(int fd) {
  char answer[8] = {0};
  return control(fd, LEXFS_IDENTIFY, answer) && memcmp(answer, "lexFS1\0", sizeof answer) == 0;
}

static const char *send_view(struct arena *a, int fd, const struct shape *s) {
  int64_t n = shape_encode(s, NULL, MOST_WORDS);
  if (n > MOST_WORDS) return "the view has too many irregular runs";
  int64_t *words = arena_take(a, n, sizeof *words);
  if (!words) return a->failure;
  shape_encode(s, words, n);
  struct view_chunk chunk = {.total = n * sizeof *words};
  for (; chunk.offset < chunk.total; chunk.offset += chunk.length) {
    uint32_t left = chunk.total - chunk.offset;
    chunk.length = left < sizeof chunk.data ? left : sizeof chunk.data;
    memcpy(chunk.data, (char *)words + chunk.offset, chunk.length);
    if (!control(fd, LEXFS_SET_VIEW, &chunk)) return "the daemon refused the view";
  }
  return NULL;
}

/* hand_over sends a view, unless it is the tail of the one that the daemon has. Many programs set a view before
 * each small call, and it is the last one again, or that one moved along by whole tiles. */
static const char *hand_over(struct arena *a, struct file *f, const struct shape *s, bool endless) {
  struct sent_view next = {.at = s->at};
  struct shape unmoved = shape_shift(*s, -s->at);
  int64_t room = sizeof next.words / sizeof *next.words, length = shape_encode(&unmoved, NULL, room);
  if (length <= room) next.length = shape_encode(&unmoved, next.words, room);

  int64_t moved = next.at - f->sent.at, step = s->kind == REPEAT ? s->step : 1, each = s->kind == REPEAT ? s->size / s->count : 1;
  bool same = next.length > 0 && next.length == f->sent.length && memcmp(next.words, f->sent.words, sizeof next.words) == 0;
  if (same && (moved == 0 || (endless && moved > 0 && moved < s->span / 2 && moved % step == 0))) {
    f->view.start = moved / step * each;
    f->view.reach -= f->view.start;
    return NULL;
  }
  const char *refusal = send_view(a, f->fd, s);
  f->sent = refusal ? (struct sent_view){0} : next;
  return refusal;
}

/* install tiles the file with filetype as far as offsets go, so that one view serves every later call. */
static const char *install(struct arena *a, struct file *f, int64_t displacement, MPI_Datatype filetype) {
  struct shape tile = flatten(a, filetype, 1);
  MPI_Count lower, extent;
  if (a->failure) return a->failure;
  if (tile.size == 0) return "the view is empty";
  if (tile.unordered) return "the view goes back or overlaps";
  if (displacement > SHAPE_LIMIT || tile.at > SHAPE_LIMIT || displacement + tile.at < 0) return "the view lies outside the file";
  mpi.Type_get_extent_x(filetype, &lower, &extent);
  /* Where tiles would interleave, only the first ascends for certain. */
  int64_t tiles = extent >= tile.span && extent <= SHAPE_LIMIT ? SHAPE_LIMIT / extent : 1;
  struct shape whole = shape_shift(shape_repeat(a, tile, tiles, extent), displacement);
  f->view.reach = whole.size;
  return a->failure ? a->failure : hand_over(a, f, &whole, tiles > 1);
}

void view_update(struct file *f) {
  if (f->view.current) return;
  f->view = (struct view){.current = true, .refusal = "the library does not tell the view"};
  MPI_Offset displacement;
  MPI_Datatype etype, filetype;
  MPI_Count unit = 0;
  char representation[MPI_MAX_DATAREP_STRING + 1] = "";
  if (mpi.File_get_view(f->handle, &displacement, &etype, &filetype, representation) != MPI_SUCCESS) return;
  mpi.Type_size_x(etype, &unit);
  f->view.etype = unit;
  struct arena a = {0};
  if (strcasecmp(representation, "native") != 0) f->view.refusal = "the data representation is not native";
  else if (unit > 0) f->view.refusal = install(&a, f, displacement, filetype);
  arena_free(&a);
  type_release(etype);
  type_release(filetype);
}
