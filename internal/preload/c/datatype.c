/* MPI datatypes to shapes, by asking the library how each was made. The work goes by the constructors'
 * arguments, never by the runs that they describe. */
#include "interposer.h"

enum { DEEPEST = 128 };

struct envelope {
  int combiner;
  MPI_Count integers, addresses, counts, types;
};

/* A datatype's shape, and the distance between its items. */
struct item {
  struct shape shape;
  int64_t extent;
};

static struct item decode(struct arena *a, MPI_Datatype type, int depth);

static struct envelope envelope_of(MPI_Datatype type) {
  struct envelope e = {.combiner = MPI_UNDEFINED};
#if MPI_VERSION >= 4
  mpi.Type_get_envelope_c(type, &e.integers, &e.addresses, &e.counts, &e.types, &e.combiner);
#else
  int integers = 0, addresses = 0, types = 0;
  mpi.Type_get_envelope(type, &integers, &addresses, &types, &e.combiner);
  e.integers = integers, e.addresses = addresses, e.types = types;
#endif
  return e;
}

static bool predefined(int combiner) {
  return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
         combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
}

void type_release(MPI_Datatype type) {
  if (!predefined(envelope_of(type).combiner)) mpi.Type_free(&type);
}

/* arguments fills types, and returns the constructor's numbers in the order of its C prototype, whether it
 * was the large-count one or not. */
static int64_t *arguments(struct arena *a, MPI_Datatype type, struct envelope e, MPI_Datatype *types) {
  int64_t *all = arena_take(a, e.integers + e.addresses + e.counts, sizeof *all);
  int *integers = arena_take(a, e.integers, sizeof *integers);
  MPI_Aint *addresses = arena_take(a, e.addresses, sizeof *addresses);
  MPI_Count *counts = arena_take(a, e.counts, sizeof *counts);
  if (a->failure) return NULL;
#if MPI_VERSION >= 4
  int rc = mpi.Type_get_contents_c(type, e.integers, e.addresses, e.counts, e.types, integers, addresses, counts, types);
#else
  int rc = mpi.Type_get_contents(type, e.integers, e.addresses, e.types, integers, addresses, types);
#endif
  if (rc != MPI_SUCCESS) return NULL;
  int64_t leading = e.combiner == MPI_COMBINER_SUBARRAY ? 1 : e.combiner == MPI_COMBINER_DARRAY ? 3 : 0, n = 0;
  for (int64_t i = 0; i < leading; i++) all[n++] = integers[i];
  for (int64_t i = 0; i < e.counts; i++) all[n++] = counts[i];
  for (int64_t i = leading; i < e.integers; i++) all[n++] = integers[i];
  for (int64_t i = 0; i < e.addresses; i++) all[n++] = addresses[i];
  return all;
}

/* The only predefined types with a gap are pairs such as MPI_SHORT_INT, which end in an int. */
static struct shape elementary(struct arena *a, MPI_Datatype type, int64_t size) {
  MPI_Count first = 0, span = 0;
  mpi.Type_get_true_extent_x(type, &first, &span);
  if (span == size) return shape_run(first, size);
  struct list l = {0};
  list_add(a, &l, shape_run(first, size - sizeof(int)));
  list_add(a, &l, shape_run(first + span - sizeof(int), sizeof(int)));
  return list_finish(a, &l);
}

static struct shape items(struct arena *a, struct item old, int64_t first, int64_t count) {
  return shape_shift(shape_repeat(a, old.shape, count, old.extent), first * old.extent);
}

/* indexed serves the four indexed constructors. arg is the count, one length or one for each block, and
 * then the displacements, in units of unit bytes. */
static struct shape indexed(struct arena *a, struct item old, const int64_t *arg, bool one_length, int64_t unit) {
  const int64_t n = arg[0], *lengths = arg + 1, *displacements = lengths + (one_length ? 1 : n);
  struct list l = {0};
  struct shape block;
  for (int64_t i = 0; i < n; i++) {
    if (i == 0 || (!one_length && lengths[i] != lengths[i - 1])) block = items(a, old, 0, lengths[i]);
    list_add(a, &l, shape_shift(block, displacements[i] * unit));
  }
  return list_finish(a, &l);
}

static struct shape structure(struct arena *a, const MPI_Datatype *types, const int64_t *arg, int depth) {
  const int64_t n = arg[0], *lengths = arg + 1, *displacements = lengths + n;
  struct list l = {0};
  struct item old;
  for (int64_t i = 0; i < n && !a->failure; i++) {
    if (i == 0 || types[i] != types[i - 1]) old = decode(a, types[i], depth);
    list_add(a, &l, shape_shift(items(a, old, 0, lengths[i]), displacements[i]));
  }
  return list_finish(a, &l);
}

static struct shape subarray(struct arena *a, struct item row, const int64_t *arg) {
  const int64_t n = arg[0], *sizes = arg + 1, *lengths = sizes + n, *starts = lengths + n, order = starts[n];
  for (int64_t i = 0; i < n; i++) {
    int64_t d = order == MPI_ORDER_C ? n - 1 - i : i;
    row = (struct item){items(a, row, starts[d], lengths[d]), row.extent * sizes[d]};
  }
  return row.shape;
}

/* dealt returns one process's share of size rows that go round the processes in blocks. */
static struct shape dealt(struct arena *a, struct item row, int64_t size, int64_t block, int64_t me, int64_t processes) {
  int64_t first = me * block, period = processes * block;
  int64_t whole = size - first >= block ? (size - first - block) / period + 1 : 0, rest = first + whole * period;
  struct list l = {0};
  list_add(a, &l, shape_repeat(a, items(a, row, first, block), whole, period * row.extent));
  list_add(a, &l, items(a, row, rest, size - rest));
  return list_finish(a, &l);
}

static struct shape darray(struct arena *a, struct item row, const int64_t *arg) {
  const int64_t rank = arg[1], n = arg[2], *sizes = arg + 3, *ways = sizes + n, *blocks = ways + n, *grid = blocks + n;
  for (int64_t i = 0; i < n; i++) {
    int64_t d = grid[n] == MPI_ORDER_C ? n - 1 - i : i, me = rank, block = blocks[d];
    for (int64_t later = d + 1; later < n; later++) me /= grid[later]; /* the grid is in C order either way */
    if (ways[d] == MPI_DISTRIBUTE_NONE) block = sizes[d];
    else if (block == MPI_DISTRIBUTE_DFLT_DARG) block = ways[d] == MPI_DISTRIBUTE_CYCLIC ? 1 : (sizes[d] + grid[d] - 1) / grid[d];
    row = (struct item){dealt(a, row, sizes[d], block, me % grid[d], grid[d]), row.extent * sizes[d]};
  }
  return row.shape;
}

static struct shape construct(struct arena *a, int combiner, const int64_t *arg, const MPI_Datatype *types, int depth) {
  if (combiner == MPI_COMBINER_STRUCT) return structure(a, types, arg, depth);
  struct item old = decode(a, types[0], depth);
  switch (combiner) {
  case MPI_COMBINER_DUP:
  case MPI_COMBINER_RESIZED: return old.shape;
  case MPI_COMBINER_CONTIGUOUS: return items(a, old, 0, arg[0]);
  case MPI_COMBINER_VECTOR: return shape_repeat(a, items(a, old, 0, arg[1]), arg[0], arg[2] * old.extent);
  case MPI_COMBINER_HVECTOR: return shape_repeat(a, items(a, old, 0, arg[1]), arg[0], arg[2]);
  case MPI_COMBINER_INDEXED: return indexed(a, old, arg, false, old.extent);
  case MPI_COMBINER_HINDEXED: return indexed(a, old, arg, false, 1);
  case MPI_COMBINER_INDEXED_BLOCK: return indexed(a, old, arg, true, old.extent);
  case MPI_COMBINER_HINDEXED_BLOCK: return indexed(a, old, arg, true, 1);
  case MPI_COMBINER_SUBARRAY: return subarray(a, old, arg);
  case MPI_COMBINER_DARRAY: return darray(a, old, arg);
  }
  a->failure = "a datatype has an unknown constructor";
  return old.shape;
}

static struct shape derived(struct arena *a, MPI_Datatype type, struct envelope e, int depth) {
  struct shape s = shape_run(0, 0);
  struct arena scratch = {0};
  MPI_Datatype *types = arena_take(&scratch, e.types, sizeof *types);
  const int64_t *arg = e.types > 0 ? arguments(&scratch, type, e, types) : NULL;
  if (arg) {
    s = construct(a, e.combiner, arg, types, depth + 1);
    for (int64_t i = 0; i < e.types; i++) type_release(types[i]);
  } else {
    a->failure = "the library does not tell how a datatype was made";
  }
  arena_free(&scratch);
  return s;
}

static struct item decode(struct arena *a, MPI_Datatype type, int depth) {
  MPI_Count size = 0, lower = 0, extent = 0;
  if (mpi.Type_size_x(type, &size) != MPI_SUCCESS || mpi.Type_get_extent_x(type, &lower, &extent) != MPI_SUCCESS)
    a->failure = "a datatype is not valid";
  if (depth > DEEPEST) a->failure = "a datatype is nested too deeply";
  if (a->failure || size == 0) return (struct item){shape_run(0, 0), extent};
  struct envelope e = envelope_of(type);
  struct shape s = predefined(e.combiner) ? elementary(a, type, size) : derived(a, type, e, depth);
  if (!a->failure && s.size != size) a->failure = "the library gives a datatype another size than its arguments do";
  return (struct item){s, extent};
}

struct shape flatten(struct arena *a, MPI_Datatype type, int64_t count) {
  return items(a, decode(a, type, 0), 0, count);
}
