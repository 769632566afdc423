/* File pointers, statuses, error handlers, and calls that the interposer must leave to the library. Each
 * scene has a file of its name. usage: calls OUTSIDE_DIRECTORY */
#include <sys/mman.h>

#include "check.h"

enum { N = 600, CREATE = MPI_MODE_RDWR | MPI_MODE_CREATE };
static int data[N], got[N];
static MPI_Status status;
static const char *outside;

static void observe(MPI_File f, int code) {
  MPI_Offset pointer, byte;
  int count;
  OK(code);
  OK(MPI_File_get_position(f, &pointer));
  OK(MPI_File_get_byte_offset(f, pointer, &byte));
  MPI_Get_count(&status, MPI_INT, &count);
  NOTE("%d ints, pointer %lld, byte %lld", count, (long long)pointer, (long long)byte);
  MPI_Status_set_elements(&status, MPI_INT, 0); /* ROMIO leaves the status of an empty call as it was */
}

static void sync_all(MPI_File f) {
  OK(MPI_File_sync(f));
  MPI_Barrier(MPI_COMM_WORLD);
  OK(MPI_File_sync(f));
}

static void pointers(MPI_File f) {
  MPI_Offset size;
  interleave(f, 7);
  observe(f, MPI_File_write(f, data, 10, MPI_INT, &status));
  observe(f, MPI_File_write_all(f, data + 10, 4, MPI_INT, &status));
  observe(f, MPI_File_write_at(f, 40, data + 40, 30, MPI_INT, &status));
  observe(f, MPI_File_write(f, data + 14, 6, MPI_INT, &status));
  observe(f, MPI_File_seek(f, 10, MPI_SEEK_CUR));
  observe(f, MPI_File_write(f, data + 30, 10, MPI_INT, &status));
  observe(f, MPI_File_seek(f, 20, MPI_SEEK_SET));
  observe(f, MPI_File_write_all(f, data + 20, 10, MPI_INT, &status));
  sync_all(f);
  OK(MPI_File_get_size(f, &size));
  CHECK(size == 13 + 4 * 70 * ranks);
  interleave(f, 7);
  observe(f, MPI_File_read(f, got, 33, MPI_INT, &status));
  observe(f, MPI_File_read_all(f, got + 33, 37, MPI_INT, &status));
  CHECK(memcmp(got, data, 4 * 70) == 0);
}

static void nonblocking(MPI_File f) {
  MPI_Request request;
  interleave(f, 7);
  observe(f, MPI_File_write(f, data, 10, MPI_INT, &status));
  OK(MPI_File_iwrite(f, data + 10, 15, MPI_INT, &request));
  observe(f, MPI_Wait(&request, &status));
  observe(f, MPI_File_write(f, data + 25, 10, MPI_INT, &status));
  sync_all(f);
  OK(MPI_File_write_all_begin(f, data + 35, 21, MPI_INT));
  OK(MPI_File_write_all_end(f, data + 35, MPI_STATUS_IGNORE));
  observe(f, MPI_File_write_all(f, data + 56, 14, MPI_INT, &status));
  sync_all(f);
  observe(f, MPI_File_read_at_all(f, 0, got, 70, MPI_INT, &status));
  CHECK(memcmp(got, data, 4 * 70) == 0);
}

/* Open MPI's ROMIO lacks the nonblocking collective calls, so there the library alone makes independent ones. */
#ifdef OPEN_MPI
#define ALL(call) (ompio() || interposed() ? MPI_File_##call##_all : MPI_File_##call)
#else
#define ALL(call) MPI_File_##call##_all
#endif

/* Several requests are outstanding together. */
static void requests(MPI_File f) {
  MPI_Request r[4];
  MPI_Status all[4];
  int count, done = 0;
  interleave(f, 7);
  OK(ALL(iwrite)(f, data, 14, MPI_INT, &r[0]));
  OK(ALL(iwrite_at)(f, 14, data + 14, 21, MPI_INT, &r[1]));
  OK(MPI_File_iwrite_at(f, 35, data + 35, 35, MPI_INT, &r[2]));
  OK(MPI_Waitall(3, r, MPI_STATUSES_IGNORE));
  sync_all(f);
  interleave(f, 7);
  OK(MPI_File_iread(f, got, 7, MPI_INT, &r[0]));
  OK(ALL(iread)(f, got + 7, 14, MPI_INT, &r[1]));
  OK(MPI_File_iread_at(f, 21, got + 21, 21, MPI_INT, &r[2]));
  OK(ALL(iread_at)(f, 42, got + 42, 28, MPI_INT, &r[3]));
  while (!done) OK(MPI_Testall(4, r, &done, all));
  for (int i = 0; i < 4; i += 2) MPI_Get_count(&all[i], MPI_INT, &count), CHECK(count == 7 * (i + 1));
  CHECK(memcmp(got, data, 4 * 70) == 0 && r[3] == MPI_REQUEST_NULL);
}

static void split(MPI_File f) {
  interleave(f, 7);
  OK(MPI_File_write_all_begin(f, data, 21, MPI_INT));
  CHECK(MPI_File_write_all_begin(f, data, 21, MPI_INT) != MPI_SUCCESS);
  observe(f, MPI_File_write_all_end(f, data, &status));
  OK(MPI_File_write_at_all_begin(f, 21, data + 21, 49, MPI_INT));
  observe(f, MPI_File_write_at_all_end(f, data + 21, &status));
  sync_all(f);
  interleave(f, 7);
  OK(MPI_File_read_at_all_begin(f, 30, got + 30, 40, MPI_INT));
  observe(f, MPI_File_read_at_all_end(f, got + 30, &status));
  OK(MPI_File_read_all_begin(f, got, 30, MPI_INT));
  observe(f, MPI_File_read_all_end(f, got, &status));
  CHECK(memcmp(got, data, 4 * 70) == 0);
}

/* Between these two calls the ranks run one at a time, so a call that waits for another rank hangs. */
static void await_turn(void) {
  if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void pass_turn(void) {
  if (rank + 1 < ranks) MPI_Send(NULL, 0, MPI_INT, rank + 1, 0, MPI_COMM_WORLD);
}

/* The interposer may wait for other ranks only where the library does, whatever the standard allows. */
static void alone(MPI_File f) {
  MPI_Request request;
  interleave(f, 7);
  await_turn();
  OK(ALL(iwrite)(f, data, 21, MPI_INT, &request));
  pass_turn();
  OK(MPI_Wait(&request, MPI_STATUS_IGNORE));
  if (ompio()) await_turn();
  OK(MPI_File_write_all_begin(f, data + 21, 21, MPI_INT));
  if (ompio()) pass_turn();
  OK(MPI_File_write_all_end(f, data + 21, MPI_STATUS_IGNORE));
  if (rank == 1 || ompio()) OK(MPI_File_sync(f));
  MPI_Barrier(MPI_COMM_WORLD);
}

static long write_calls(void) {
  long n = -1;
  char line[128];
  FILE *io = fopen("/proc/self/io", "r");
  while (io && fgets(line, sizeof line, io)) sscanf(line, "syscw: %ld", &n);
  if (io) fclose(io);
  return n;
}

static void strided(MPI_File f) {
  MPI_Request request;
  interleave(f, 1);
  long before = write_calls();
  OK(MPI_File_iwrite_at(f, 0, data, N, MPI_INT, &request));
  OK(MPI_Wait(&request, &status));
  CHECK(!interposed() || write_calls() - before < N / 20);
}

/* Reads into memory with gaps meet the end of the file, on all ranks and then on the last alone. */
static void short_reads(MPI_File f) {
  MPI_Datatype gaps, shifted;
  MPI_Info defaults; /* the counts depend on these, which the run with the library alone turns off */
  MPI_Info_create(&defaults);
  MPI_Info_set(defaults, "romio_cb_read", "automatic");
  MPI_Info_set(defaults, "romio_ds_read", "automatic");
  OK(MPI_File_set_info(f, defaults));
  MPI_Type_vector(20, 1, 2, MPI_INT, &gaps);
  MPI_Type_indexed(1, (int[]){20}, (int[]){3}, MPI_INT, &shifted);
  gaps = committed(gaps), shifted = committed(shifted);
  interleave(f, 2);
  OK(MPI_File_write_at_all(f, 0, data, rank + 1 < ranks ? 30 : 28, MPI_INT, &status));
  sync_all(f);
  OK(MPI_File_seek(f, 16, MPI_SEEK_SET));
  observe(f, MPI_File_read_all(f, got, 1, gaps, &status));
  CHECK(got[0] == data[16] && got[1] == 0 && got[22] == data[27]);
  observe(f, MPI_File_read_at_all(f, 10, got, 1, gaps, &status));
  observe(f, MPI_File_read_at(f, 20, got, 1, gaps, &status));
  observe(f, MPI_File_read_at(f, 20, got, 1, shifted, &status));
}

/* too_deep returns MPI_INT in so many wrappings that the interposer gives up on it. */
static MPI_Datatype too_deep(void) {
  MPI_Datatype type = MPI_INT;
  for (int i = 0; i < 200; i++) MPI_Type_contiguous(1, type, &type), type = committed(type);
  return type;
}

/* The library serves half of the ranks while the interposer serves their neighbours. */
static void mixed(MPI_File f) {
  MPI_Datatype type = rank % 2 ? MPI_INT : too_deep();
  MPI_Request request;
  interleave(f, 1);
  for (int at = 0; at < N; at += 20) {
    MPI_Barrier(MPI_COMM_WORLD);
    OK(MPI_File_write_at(f, at, data + at, 10, type, &status));
    OK(ALL(iwrite_at)(f, at + 10, data + at + 10, 10, type, &request));
    OK(MPI_Wait(&request, &status));
  }
}

static void ends(MPI_File f) {
  OK(MPI_File_write_ordered(f, data, 10, MPI_INT, MPI_STATUS_IGNORE));
  close_all(f);
  f = open_all(doing, MPI_MODE_RDWR | MPI_MODE_APPEND);
  MPI_Barrier(MPI_COMM_WORLD);
  observe(f, MPI_File_write_all(f, data, rank == 1 ? 5 : 0, MPI_INT, &status));
  sync_all(f);
  observe(f, MPI_File_seek(f, -12, MPI_SEEK_END));
  observe(f, MPI_File_read(f, got, 1, MPI_INT, &status));
  observe(f, MPI_File_read_at(f, 40 * ranks, got, 100, MPI_INT, &status));
  NOTE("read %d, then %d", got[4], got[5]);
  observe(f, MPI_File_read_at(f, 1L << 33, got, 100, MPI_INT, &status));
  close_all(f);
}

static void statuses(MPI_File f) {
  MPI_Datatype triple;
  MPI_Count elements;
  int count;
  MPI_Type_vector(3, 1, 2, MPI_INT, &triple);
  triple = committed(triple);
  interleave(f, 4);
  OK(MPI_File_write_all(f, data, 5 + rank, triple, &status));
  MPI_Get_count(&status, triple, &count);
  MPI_Get_elements_x(&status, triple, &elements);
  CHECK(count == 5 + rank && elements == 3 * count);
  OK(MPI_File_write_all(f, data, 2, triple, MPI_STATUS_IGNORE));
#if MPI_VERSION >= 4
  observe(f, MPI_File_write_all_c(f, data, 9, MPI_INT, &status));
  observe(f, MPI_File_read_at_c(f, 2, got, 9, MPI_INT, &status));
#endif
}

static void empty(MPI_File f) {
  MPI_Datatype view = MPI_INT;
  if (rank != 1) MPI_Type_contiguous(0, MPI_INT, &view), view = committed(view);
  OK(MPI_File_set_view(f, 5, MPI_INT, view, "native", MPI_INFO_NULL));
  OK(MPI_File_write_at_all(f, 0, rank == 1 ? data : NULL, rank == 1 ? N : 0, MPI_INT, &status));
  interleave(f, 3);
  observe(f, MPI_File_write_all(f, NULL, 0, MPI_INT, &status));
  observe(f, MPI_File_read_all(f, NULL, 0, MPI_INT, &status));
}

static void addresses(MPI_File f) {
  MPI_Aint where[2];
  MPI_Datatype scattered;
  int on_stack[3] = {rank, 7, 8};
  MPI_Get_address(on_stack, where);
  MPI_Get_address(data, where + 1);
  MPI_Type_create_hindexed(2, (int[]){3, 20}, where, MPI_INT, &scattered);
  interleave(f, 5);
  observe(f, MPI_File_write(f, MPI_BOTTOM, 1, committed(scattered), &status));
}

/* The view takes many ioctls to send, and the memory several pieces to pack. Its runs are long, since
 * ROMIO alone makes a system call for each. */
static void irregular(MPI_File f) {
  enum { RUNS = 3000, SLOT = 768, KEPT = 251 };
  static int lengths[RUNS], places[RUNS], source[2 * RUNS * SLOT], back[2 * RUNS * SLOT];
  MPI_Datatype view, memory;
  int total = 0;
  srandom(rank);
  for (int i = 0; i < RUNS; i++) total += lengths[i] = 1 + random() % SLOT, places[i] = (i * ranks + rank) * SLOT;
  for (int i = 0; i < total / KEPT * KEPT; i++) source[i + i / KEPT * KEPT] = random();
  MPI_Type_indexed(RUNS, lengths, places, MPI_INT, &view);
  MPI_Type_vector(total / KEPT, KEPT, 2 * KEPT, MPI_INT, &memory);
  memory = committed(memory);
  OK(MPI_File_set_view(f, 0, MPI_INT, committed(view), "native", MPI_INFO_NULL));
  observe(f, MPI_File_write_at_all(f, 0, source, 1, memory, &status));
  sync_all(f);
  observe(f, MPI_File_read_at(f, 0, back, 1, memory, &status));
  CHECK(memcmp(source, back, sizeof back) == 0);
}

/* Only one rank has a type that the interposer gives up on. */
static void deep(MPI_File f) {
  MPI_Datatype type = rank == 1 ? too_deep() : MPI_INT;
  interleave(f, 7);
  observe(f, MPI_File_write_all(f, data, 21, type, &status));
  OK(MPI_File_write_all_begin(f, data + 21, 21, type));
  observe(f, MPI_File_write_all_end(f, data + 21, &status));
  observe(f, MPI_File_write_all(f, data + 42, 21, MPI_INT, &status));
}

/* Only one rank has a view that repeats bytes, which the daemon does not take. Nor does Open MPI. */
static void overlap(MPI_File f) {
  MPI_Datatype view = MPI_INT;
  OK(MPI_File_write_at_all(f, 0, data, rank == 0 ? N : 0, MPI_INT, &status));
  close_all(f);
  f = open_all(doing, MPI_MODE_RDONLY);
#ifndef OPEN_MPI
  if (rank == 1) MPI_Type_indexed(3, (int[]){1, 1, 2}, (int[]){2, 2, 5}, MPI_INT, &view), view = committed(view);
#endif
  OK(MPI_File_set_view(f, 0, MPI_INT, view, "native", MPI_INFO_NULL));
  OK(MPI_File_read_all(f, got, 4, MPI_INT, &status));
  NOTE("read %d %d %d %d", got[0], got[1], got[2], got[3]);
  close_all(f);
}

/* Memory that the processor cannot reach stands in for a GPU's. This library cannot reach it either. */
static void unreachable(MPI_File f) {
  int *far = mmap(NULL, sizeof data, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  OK(MPI_File_write_at_all(f, rank * sizeof data, data, N, MPI_INT, &status));
  sync_all(f);
  OK(MPI_File_seek(f, rank * sizeof data, MPI_SEEK_SET));
  NOTE("class %d", class_of(MPI_File_write(f, far, N, MPI_INT, &status)));
  NOTE("class %d", class_of(MPI_File_read_at(f, rank * sizeof data, far, N, MPI_INT, &status)));
}

static void external32(MPI_File f) {
  OK(MPI_File_set_view(f, 4 * N * rank, MPI_INT, MPI_INT, "external32", MPI_INFO_NULL));
  observe(f, MPI_File_write_all(f, data, N, MPI_INT, &status));
}

static void atomic(MPI_File f) {
  interleave(f, 7);
  OK(MPI_File_set_atomicity(f, 1));
  observe(f, MPI_File_write(f, data, 20, MPI_INT, &status));
  OK(MPI_File_set_atomicity(f, 0));
  sync_all(f);
  observe(f, MPI_File_write(f, data, 20, MPI_INT, &status));
}

static int handled;
static void handle(MPI_File *f, int *code, ...) { handled = f ? class_of(*code) : -1; }

static void refused(int code) {
  NOTE("class %d, handler %d", class_of(code), handled);
#if MPICH_NUMVERSION < 50000000 /* MPICH 5 does not refuse them all */
  CHECK(code != MPI_SUCCESS);
#endif
  handled = 0;
}

static void mistakes(MPI_File f) {
  MPI_Errhandler handler;
  MPI_File_create_errhandler(handle, &handler);
  MPI_File_set_errhandler(f, handler);
  refused(MPI_File_write(f, data, -1, MPI_INT, &status));
  refused(MPI_File_write_all(f, data, 1, MPI_DATATYPE_NULL, &status));
  observe(f, MPI_File_write_at_all(f, 8 * rank, data, 2, MPI_INT, &status));
  close_all(f);
  f = open_all(doing, MPI_MODE_RDONLY);
  MPI_File_set_errhandler(f, handler);
  refused(MPI_File_write_at(f, 0, data, 1, MPI_INT, &status));
  close_all(f);
  refused(MPI_File_open(MPI_COMM_WORLD, "missing", MPI_MODE_RDONLY, MPI_INFO_NULL, &f));
}

/* Several files are open at once: on other communicators, off the mount, and one that goes at its close. */
static void several(MPI_File f) {
  char own[32], elsewhere[4096];
  snprintf(own, sizeof own, "own.%d", rank);
  snprintf(elsewhere, sizeof elsewhere, "%s/outside", outside);
  MPI_File files[] = {f, open_all("doomed", CREATE | MPI_MODE_DELETE_ON_CLOSE), open_all(elsewhere, CREATE), f};
  OK(MPI_File_open(MPI_COMM_SELF, own, CREATE, MPI_INFO_NULL, &files[3]));
  for (int i = 0; i < 4; i++) interleave(files[i], i + 2);
  for (int i = 0; i < 8; i++) observe(files[i % 4], MPI_File_write_all(files[i % 4], data + i, 60, MPI_INT, &status));
  for (int i = 0; i < 4; i++) close_all(files[i]);

#ifndef OPEN_MPI /* it needs one name on all ranks */
  f = open_all(rank == 0 ? elsewhere : doing, MPI_MODE_RDONLY); /* the ranks disagree on whether it is lexfs */
  OK(MPI_File_read_at_all(f, 0, got, 0, MPI_INT, &status));
  close_all(f);
#endif
}

static void play(const char *name, void scene(MPI_File), int closes) {
  memset(got, 0, sizeof got);
  MPI_File f = open_all(doing = name, CREATE);
  scene(f);
  if (!closes) close_all(f);
}
#define PLAY(scene, closes) play(#scene, scene, closes)

int main(int argc, char **argv) {
  begin();
  CHECK(argc == 2);
  outside = argv[1];
  for (int i = 0; i < N; i++) data[i] = 1000 * (rank + 1) + i;
  PLAY(pointers, 0), PLAY(nonblocking, 0), PLAY(ends, 1), PLAY(statuses, 0), PLAY(empty, 0), PLAY(addresses, 0);
  PLAY(mixed, 0), PLAY(deep, 0), PLAY(overlap, 1), PLAY(external32, 0), PLAY(atomic, 0);
  PLAY(requests, 0), PLAY(split, 0), PLAY(alone, 0), PLAY(strided, 0), PLAY(short_reads, 0);
  PLAY(irregular, 0), PLAY(unreachable, 0), PLAY(mistakes, 1), PLAY(several, 1);
  return end();
}
