/* What the test programs share. Each rank notes what it observes in notes.RANK, so that comparing two
 * directories compares two runs. */
#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks;
static FILE *notes;
static const char *doing = "";

#define CHECK(ok) ((ok) ? (void)0 : fail(__LINE__, #ok))
#define OK(call) CHECK((call) == MPI_SUCCESS)
#define NOTE(format, ...) fprintf(notes, "%s: " format "\n", doing, __VA_ARGS__)

static inline void fail(int line, const char *what) {
  fprintf(stderr, "rank %d, %s, line %d: %s\n", rank, doing, line, what);
  exit(1);
}

static inline int interposed(void) { return getenv("LD_PRELOAD") && strstr(getenv("LD_PRELOAD"), "liblexfs"); }
static inline int ompio(void) { return getenv("OMPI_MCA_io") && strcmp(getenv("OMPI_MCA_io"), "ompio") == 0; }

static inline void begin(void) {
  char name[32];
  int started;
  MPI_Initialized(&started);
  if (!started) MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  snprintf(name, sizeof name, "notes.%d", rank);
  CHECK(notes = fopen(name, "w"));
}

static inline int end(void) {
  CHECK(fclose(notes) == 0);
  return MPI_Finalize();
}

static inline MPI_File open_all(const char *name, int mode) {
  MPI_File f;
  OK(MPI_File_open(MPI_COMM_WORLD, name, mode, MPI_INFO_NULL, &f));
  return f;
}

static inline void close_all(MPI_File f) {
  OK(MPI_File_close(&f));
  MPI_Barrier(MPI_COMM_WORLD);
}

static inline MPI_Datatype committed(MPI_Datatype type) {
  MPI_Type_commit(&type);
  return type;
}

static inline MPI_Datatype resized(MPI_Datatype type, MPI_Aint lower, MPI_Aint extent) {
  MPI_Type_create_resized(type, lower, extent, &type);
  return committed(type);
}

/* interleave deals the file out to the ranks, run ints at a time, after an odd header. */
static inline void interleave(MPI_File f, int run) {
  MPI_Datatype mine;
  MPI_Type_contiguous(run, MPI_INT, &mine);
  OK(MPI_File_set_view(f, 13 + 4L * run * rank, MPI_INT, resized(mine, 0, 4L * run * ranks), "native", MPI_INFO_NULL));
}

static inline int class_of(int code) {
  MPI_Error_class(code, &code);
  return code;
}
