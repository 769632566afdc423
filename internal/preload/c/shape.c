/* Building, copying through and encoding shapes. */
#define _GNU_SOURCE
#include "shape.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

struct allocation {
  struct allocation *previous;
  int64_t data[];
};

static const struct shape EMPTY = {.kind = RUN};

void *arena_take(struct arena *a, size_t n, size_t each) {
  struct allocation *m = n < SHAPE_LIMIT / each ? malloc(sizeof *m + n * each) : NULL;
  if (!m) {
    a->failure = "out of memory";
    return NULL;
  }
  m->previous = a->last;
  a->last = m;
  return m->data;
}

void arena_free(struct arena *a) {
  while (a->last) {
    struct allocation *m = a->last;
    a->last = m->previous;
    free(m);
  }
}

struct shape shape_run(int64_t at, int64_t size) {
  return (struct shape){.kind = RUN, .at = at, .size = size, .span = size};
}

struct shape shape_shift(struct shape s, int64_t by) {
  s.at += by;
  return s;
}

struct shape shape_repeat(struct arena *a, struct shape s, int64_t count, int64_t step) {
  if (count <= 0 || s.size == 0) return EMPTY;
  if (count == 1) return s;
  if (s.size > SHAPE_LIMIT / count || llabs(step) > SHAPE_LIMIT / count) {
    a->failure = "a datatype is too large";
    return EMPTY;
  }
  if (s.kind == RUN && step == s.size) return shape_run(s.at, count * s.size);
  struct shape r = {.kind = REPEAT, .at = s.at, .size = count * s.size, .span = (count - 1) * step + s.span,
                    .count = count, .step = step, .unordered = s.unordered || step < s.span};
  if (s.kind == REPEAT && step == s.count * s.step) {
    r.count *= s.count;
    r.step = s.step;
    r.parts = s.parts;
    return r;
  }
  struct shape *part = arena_take(a, 1, sizeof *part);
  if (!part) return EMPTY;
  *part = shape_shift(s, -s.at);
  r.parts = part;
  return r;
}

/* alike tells whether two shapes differ at most in where they start. */
static bool alike(const struct shape *s, const struct shape *t) {
  if (s->kind != t->kind || s->size != t->size || s->count != t->count || s->step != t->step) return false;
  if (s->parts == t->parts) return true;
  for (int64_t i = 0; i < (s->kind == CONCAT ? s->count : 1); i++)
    if (s->parts[i].at != t->parts[i].at || !alike(&s->parts[i], &t->parts[i])) return false;
  return true;
}

/* fold joins s to the end of the list if it continues a run or a stride. Programs often spell a regular
 * pattern as a list of indices, and the daemon's work goes by strides. */
static bool fold(struct arena *a, struct list *l, const struct shape *s) {
  struct shape *last = &l->parts[l->count - 1];
  if (last->kind == RUN && s->kind == RUN && s->at == last->at + last->size) {
    *last = shape_run(last->at, last->size + s->size);
    return true;
  }
  if (last->kind == REPEAT && s->at == last->at + last->count * last->step && alike(last->parts, s)) {
    last->count++;
    last->size += s->size;
    last->span += last->step;
    return true;
  }
  if (l->count < 2) return false;
  struct shape *first = last - 1;
  int64_t step = s->at - last->at;
  if (step != last->at - first->at || !alike(last, s) || !alike(first, s)) return false;
  *first = shape_repeat(a, *first, 3, step);
  l->count--;
  return true;
}

void list_add(struct arena *a, struct list *l, struct shape s) {
  if (a->failure || s.size == 0 || (l->count > 0 && fold(a, l, &s))) return;
  if (l->count == l->room) {
    int64_t room = 2 * l->room + 4;
    struct shape *parts = realloc(l->parts, room * sizeof *parts);
    if (!parts) {
      a->failure = "out of memory";
      return;
    }
    l->parts = parts;
    l->room = room;
  }
  l->parts[l->count++] = s;
}

struct shape list_finish(struct arena *a, struct list *l) {
  struct shape s = l->count == 1 ? l->parts[0] : EMPTY;
  struct shape *parts = l->count > 1 ? arena_take(a, l->count, sizeof *parts) : NULL;
  if (parts) {
    s = (struct shape){.kind = CONCAT, .at = l->parts[0].at, .count = l->count, .parts = parts};
    for (int64_t i = 0; i < l->count; i++) {
      struct shape *p = &parts[i];
      *p = shape_shift(l->parts[i], -s.at);
      p->before = s.size;
      s.unordered = s.unordered || p->unordered || p->at < s.span;
      s.size += p->size;
      s.span = p->at + p->span;
    }
  }
  free(l->parts);
  return s;
}

/* part_at returns the index of the part or repetition that holds a packed offset. */
static int64_t part_at(const struct shape *s, int64_t skip) {
  if (s->kind == REPEAT) return skip / s->parts->size;
  int64_t low = 0, high = s->count;
  while (high - low > 1) {
    int64_t middle = low + (high - low) / 2;
    if (s->parts[middle].before <= skip) low = middle;
    else high = middle;
  }
  return low;
}

static inline void move(uintptr_t address, char *packed, int64_t n, bool pack) {
  if (pack) memcpy(packed, (void *)address, n);
  else memcpy((void *)address, packed, n);
}

static inline void move_each(uintptr_t address, int64_t step, char *packed, int64_t size, int64_t count, bool pack) {
  for (; count > 0; count--, address += step, packed += size) move(address, packed, size, pack);
}

/* Given the size as a constant, the compiler moves a single number without a call. */
static void move_runs(uintptr_t address, int64_t step, char *packed, int64_t size, int64_t count, bool pack) {
  switch (size) {
  case 4: move_each(address, step, packed, 4, count, pack); break;
  case 8: move_each(address, step, packed, 8, count, pack); break;
  case 16: move_each(address, step, packed, 16, count, pack); break;
  default: move_each(address, step, packed, size, count, pack);
  }
}

void shape_copy(const struct shape *s, uintptr_t base, int64_t skip, int64_t n, char *packed, bool pack) {
  base += s->at;
  if (s->kind == RUN) {
    move(base + skip, packed, n, pack);
    return;
  }
  int64_t i = part_at(s, skip);
  skip -= s->kind == REPEAT ? i * s->parts->size : s->parts[i].before;
  for (; n > 0; skip = 0) {
    const struct shape *p = s->kind == REPEAT ? s->parts : &s->parts[i];
    int64_t take = p->size - skip < n ? p->size - skip : n, count = 1;
    uintptr_t origin = base + i * s->step;
    if (p->kind != RUN) shape_copy(p, origin, skip, take, packed, pack);
    else if (s->kind == REPEAT && take == p->size) move_runs(origin + p->at, s->step, packed, take, count = n / take, pack);
    else move(origin + p->at + skip, packed, take, pack);
    packed += count * take;
    n -= count * take;
    i += count;
  }
}

struct encoder {
  int64_t *out, used, room;
};

static void put(struct encoder *e, int64_t value) {
  if (e->out && e->used < e->room) e->out[e->used] = htole64(value);
  e->used++;
}

static void encode(struct encoder *e, const struct shape *s) {
  if (s->kind == RUN) {
    put(e, RUN), put(e, s->at), put(e, s->size);
    return;
  }
  if (s->at != 0) put(e, SHIFT), put(e, s->at);
  put(e, s->kind), put(e, s->count);
  if (s->kind == REPEAT) put(e, s->step);
  for (int64_t i = 0; i < (s->kind == CONCAT ? s->count : 1) && e->used <= e->room; i++) encode(e, &s->parts[i]);
}

int64_t shape_encode(const struct shape *s, int64_t *out, int64_t room) {
  struct encoder e = {out, 0, room};
  encode(&e, s);
  return e.used;
}
