/* A shape says where a packed stream of bytes lies, in a file or in memory, as nested strides. */
#ifndef LEXFS_SHAPE_H
#define LEXFS_SHAPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* These are also the tags of the encoding that the daemon parses. */
enum { RUN = 1, REPEAT = 2, CONCAT = 3, SHIFT = 4 };

/* No offset or size goes past this, so that sums of two cannot overflow. */
#define SHAPE_LIMIT ((int64_t)1 << 61)

struct shape {
  int64_t at;     /* of the first packed byte, from the first packed byte of the parent */
  int64_t size;   /* packed bytes; 0 for the empty shape */
  int64_t span;   /* from the first packed byte to past the last */
  int64_t before; /* as a part of a CONCAT, the packed bytes in earlier parts */
  int64_t count;  /* repetitions or parts */
  int64_t step;   /* of a REPEAT */
  const struct shape *parts;
  int kind;
  bool unordered; /* it goes back or overlaps, which memory may and a view may not */
};

/* An arena owns the parts of shapes. After a failure its shapes mean nothing. */
struct arena {
  struct allocation *last;
  const char *failure;
};

void *arena_take(struct arena *a, size_t n, size_t each);
void arena_free(struct arena *a);

struct shape shape_run(int64_t at, int64_t size);
struct shape shape_shift(struct shape s, int64_t by);
struct shape shape_repeat(struct arena *a, struct shape s, int64_t count, int64_t step);

/* A concatenation under way. Start from zero. */
struct list {
  struct shape *parts;
  int64_t count, room;
};

void list_add(struct arena *a, struct list *l, struct shape s);
struct shape list_finish(struct arena *a, struct list *l);

/* shape_copy moves n bytes, from packed offset skip of the shape laid over base, into packed or out of it. */
void shape_copy(const struct shape *s, uintptr_t base, int64_t skip, int64_t n, char *packed, bool pack);

/* shape_encode writes an ordered shape as the daemon reads it, or only counts if out is NULL. It returns the
 * number of words, or a number over room if they do not fit. */
int64_t shape_encode(const struct shape *s, int64_t *out, int64_t room);

#pragma GCC visibility pop
#endif
