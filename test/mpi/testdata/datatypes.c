/* Writes and reads through odd file and memory types, with each of the four blocking calls. The answers
 * come from MPI_Pack and MPI_Unpack, which share no code with the interposer.
 * usage: datatypes named | datatypes SEED. ROMIO by itself gets only the named types right. */
#include "check.h"

enum { IMAGE = 1 << 18, ORIGIN = IMAGE / 2, HEADER = 37, AT = 1, ALL = 2, ROUNDS = 24 };
typedef unsigned char image[IMAGE];
typedef MPI_Datatype type;
#define MAKE(constructor, ...) ({ type t_; MPI_Type_##constructor(__VA_ARGS__, &t_); committed(t_); })
#define INTS(...) ((int[]){__VA_ARGS__})
#define BYTES(...) ((MPI_Aint[]){__VA_ARGS__})

static int size_of(type t) { int n; MPI_Type_size(t, &n); return n; }
static MPI_Aint extent_of(type t) { MPI_Aint lower, n; MPI_Type_get_extent(t, &lower, &n); return n; }
static MPI_Aint end_of(type t) { MPI_Aint lower, n; MPI_Type_get_true_extent(t, &lower, &n); return lower + n; }
static int below(int n) { return random() % n; }

static void fill(image bytes, unsigned salt) {
  for (unsigned i = 0; i < IMAGE; i++) bytes[i] = (i + salt * IMAGE) * 2654435761u >> 23;
}

static void pack(void *from, int count, type t, void *to) { MPI_Pack(from, count, t, to, IMAGE, INTS(0), MPI_COMM_SELF); }
static void unpack(void *from, void *to, int count, type t) { MPI_Unpack(from, IMAGE, INTS(0), to, count, t, MPI_COMM_SELF); }

static void transfer(MPI_File f, int writing, int how, int offset, void *buffer, int count, type memory) {
  MPI_Status status;
  MPI_Offset pointer, expected;
  int done, bytes = count * size_of(memory);
  if (!(how & AT)) OK(MPI_File_seek(f, offset, MPI_SEEK_SET));
#define CALL(suffix, ...) OK(writing ? MPI_File_write##suffix(__VA_ARGS__) : MPI_File_read##suffix(__VA_ARGS__))
  if (how == 0) CALL(, f, buffer, count, memory, &status);
  if (how == ALL) CALL(_all, f, buffer, count, memory, &status);
  if (how == AT) CALL(_at, f, offset, buffer, count, memory, &status);
  if (how == (AT | ALL)) CALL(_at_all, f, offset, buffer, count, memory, &status);
  MPI_Get_count(&status, memory, &done);
  OK(MPI_File_get_position(f, &pointer));
  NOTE("call %d moved %d items and left the pointer at %lld", how, done, (long long)pointer);
  OK(MPI_File_seek(f, how & AT ? 0 : offset + bytes, MPI_SEEK_SET)); /* in some views ROMIO miscounts even this */
  OK(MPI_File_get_position(f, &expected));
  CHECK(done == count && pointer == expected);
}

/* round_trip writes count items of memory, from offset bytes into the view, and reads them back. */
static void round_trip(const char *name, int how, MPI_Offset start, type view, int offset, type memory, int count) {
  static image before, after, stream, source, got, want;
  int tiles = (offset + count * size_of(memory)) / size_of(view) + 1, fd;
  doing = name;
  CHECK(start + tiles * extent_of(view) + end_of(view) < IMAGE);
  fill(before, 0), fill(after, 0), fill(source, rank + 1), fill(got, 99), fill(want, 99);
  pack(after + start, tiles, view, stream);
  pack(source + ORIGIN, count, memory, stream + offset);
  unpack(stream, after + start, tiles, view);
  unpack(stream + offset, want + ORIGIN, count, memory);
  for (int i = 0; i < IMAGE; i++) after[i] ^= before[i];
  MPI_Allreduce(MPI_IN_PLACE, after, IMAGE, MPI_BYTE, MPI_BXOR, MPI_COMM_WORLD);
  for (int i = 0; i < IMAGE; i++) after[i] ^= before[i];

  if (rank == 0) CHECK((fd = creat(name, 0644)) >= 0 && write(fd, before, IMAGE) == IMAGE && close(fd) == 0);
  MPI_Barrier(MPI_COMM_WORLD);
  for (int writing = 1; writing >= 0; writing--) {
    MPI_File f = open_all(name, writing ? MPI_MODE_WRONLY : MPI_MODE_RDONLY);
    OK(MPI_File_set_view(f, start, MPI_BYTE, view, "native", MPI_INFO_NULL));
    transfer(f, writing, how % 4, offset, (writing ? source : got) + ORIGIN, count, memory);
    close_all(f);
  }
  CHECK(memcmp(got, want, IMAGE) == 0);
  if (rank > 0) return;
  CHECK((fd = open(name, O_RDONLY)) >= 0 && read(fd, got, IMAGE) == IMAGE && read(fd, got, 1) == 0 && close(fd) == 0);
  CHECK(memcmp(got, after, IMAGE) == 0);
}

/* in_turn gives the ranks copies of one pattern, in turn. */
static void in_turn(const char *name, int how, type pattern, int offset, type memory, int count) {
  round_trip(name, how, HEADER + rank * end_of(pattern), resized(pattern, 0, ranks * end_of(pattern)), offset, memory, count);
}

static void named(void) {
  type pair = MAKE(vector, 2, 1, 3, MPI_INT), halo, hdf5;
  halo = MAKE(create_subarray, 3, INTS(6, 7, 8), INTS(4, 5, 6), INTS(1, 1, 1), MPI_ORDER_C, MPI_INT);
  hdf5 = MAKE(create_hindexed, 1, INTS(1), BYTES(16), MAKE(vector, 3, 1, 2, MAKE(contiguous, 24, MPI_BYTE)));
  hdf5 = MAKE(vector, 2, 2, 3, resized(hdf5, 0, 160));
  int n = 0;
  in_turn("contiguous", n++, MAKE(contiguous, 100, MPI_INT), 0, halo, 3);
  in_turn("vector", n++, MAKE(vector, 5, 3, 7, MPI_INT), 8, pair, 101);
  in_turn("hvector", n++, MAKE(create_hvector, 5, 3, 41, MPI_INT), 64, MPI_INT, 77);
  in_turn("indexed", n++, MAKE(indexed, 4, INTS(1, 5, 2, 2), INTS(0, 2, 9, 11), MPI_INT), 4, halo, 1);
  in_turn("indexed-block", n++, MAKE(create_indexed_block, 5, 2, INTS(0, 3, 6, 9, 20), MPI_INT), 0, MPI_INT, 50);
  in_turn("hindexed-block", n++, MAKE(create_hindexed_block, 3, 2, BYTES(0, 9, 40), MPI_INT), 0, MPI_INT, 50);
  in_turn("struct", n++, MAKE(create_struct, 3, INTS(2, 1, 3), BYTES(0, 16, 64), ((type[]){MPI_INT, pair, pair})), 0, pair, 40);
  in_turn("hdf5", n++, hdf5, 0, MPI_BYTE, 2 * size_of(hdf5));
  in_turn("dup", n++, MAKE(dup, pair), 0, MAKE(dup, halo), 2);
  in_turn("backwards-memory", n++, pair, 0, MAKE(indexed, 3, INTS(2, 1, 3), INTS(9, 0, 4), MPI_INT), 20);
  in_turn("idle-ranks", ALL, pair, 0, halo, rank == 1);
  for (int i = 0; i < 2; i++) {
    int order = i ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    type box = MAKE(create_subarray, 3, INTS(4, 5 * ranks, 6), INTS(4, 5, 6), INTS(0, 5 * rank, 0), order, MPI_INT);
    round_trip(i ? "subarray-c" : "subarray-fortran", ALL, HEADER, box, 0, halo, 2);
    int ways[] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK}, any = MPI_DISTRIBUTE_DFLT_DARG;
    box = MAKE(create_darray, ranks, rank, 3, INTS(11, 3, 7), ways, INTS(2, any, any), INTS(2, 1, ranks / 2), order, MPI_INT);
    round_trip(i ? "darray-c" : "darray-fortran", AT | ALL, HEADER, box, 0, MPI_INT, size_of(box) / 4);
  }
}

/* nested returns a random type whose items never overlap. Unless it is for memory they also ascend. */
static type nested(int depth, int for_memory) {
  type leaves[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_SHORT_INT, MPI_DOUBLE_INT};
  if (depth == 0) return leaves[below(for_memory ? 6 : 4)]; /* ROMIO aborts on a view of pairs */
  type old = nested(depth - 1, for_memory), olds[5];
  old = resized(old, 0, end_of(old) + below(3));
  int n = 1 + below(5), each = 1 + below(2), lengths[5], places[5], even[5], turn = for_memory ? below(n) : 0;
  MPI_Aint bytes[5], extent = extent_of(old);
  for (int k = 0, next = below(2); k < n; k++) {
    int i = (k + turn) % n;
    lengths[i] = for_memory && k > 0 && below(4) == 0 ? 0 : 1 + below(2); /* ROMIO refuses some views with 0 */
    places[i] = next, even[i] = 3 * k, bytes[i] = next * extent + k, olds[i] = old;
    next += 2 + below(2);
  }
  switch (below(10)) {
  case 0: return MAKE(contiguous, n, old);
  case 1: return MAKE(vector, n, each, each + below(3), old);
  case 2: return MAKE(create_hvector, n, each, each * extent + below(9), old);
  case 3: return MAKE(indexed, n, lengths, places, old);
  case 4: return MAKE(create_hindexed, n, lengths, bytes, old);
  case 5: return MAKE(create_indexed_block, n, each, even, old);
  case 6: return MAKE(create_hindexed_block, n, each, bytes, old);
  case 7: return MAKE(create_struct, n, lengths, bytes, olds);
  case 8: return MAKE(create_subarray, 2, INTS(3, 4), INTS(2, each), INTS(below(2), below(3)), below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, old);
  }
  int ways[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC};
  return MAKE(create_darray, 4, below(4), 2, INTS(3, 3 + below(3)), ways, INTS(MPI_DISTRIBUTE_DFLT_DARG, each), INTS(2, 2),
              below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, old);
}

static void seeded(int seed) {
  for (int round = 0; round < ROUNDS; round++) {
    char name[32];
    type pattern, memory;
    snprintf(name, sizeof name, "round.%d", round);
    srandom(seed * ROUNDS + round);
    do pattern = nested(1 + below(3), 0);
    while (end_of(pattern) > 4000);
    int room = (IMAGE / ranks / end_of(pattern) - 3) * size_of(pattern);
    srandom(random() + rank);
    do memory = nested(below(4), 1);
    while (size_of(memory) > room / 2 || end_of(memory) > 4000);
    memory = resized(memory, 0, end_of(memory));
    if (below(4) == 0) memory = MAKE(create_hvector, 2, 1, -end_of(memory) - 1, memory); /* Open MPI misreads -1 */
    int count = below(1 + room / size_of(memory)) % 15;
    in_turn(name, round, pattern, below(1 + room - count * size_of(memory)), memory, count);
  }
#if MPI_VERSION >= 4
  in_turn("large-counts", ALL, MAKE(vector, 2, 1, 3, MPI_INT), 0, MAKE(vector_c, 3, 2, 5, MPI_INT), 7);
#endif
}

int main(int argc, char **argv) {
  begin();
  CHECK(argc == 2 && ranks % 2 == 0);
  if (strcmp(argv[1], "named") == 0) named();
  else seeded(atoi(argv[1]));
  return end();
}
