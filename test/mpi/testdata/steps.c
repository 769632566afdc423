/* Makes many collective writes and then reads of one size, and prints the seconds that each kind took. A call of
 * getppid marks each end of the two loops, for strace. usage: steps CALLS BYTES RUN plain|gaps */
#include "check.h"

int main(int argc, char **argv) {
  begin();
  CHECK(argc == 5);
  int calls = atoi(argv[1]), words = atoi(argv[2]) / 8, run = atoi(argv[3]) / 8, step = strcmp(argv[4], "gaps") == 0 ? 2 : 1;
  int64_t *data = calloc(words * step, 8);
  MPI_Datatype memory;
  MPI_Type_vector(words, 1, step, MPI_INT64_T, &memory);
  memory = committed(memory);
  MPI_File f = open_all("steps", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE);
  for (int reading = 0; reading < 2; reading++) {
    double began = 0;
    interleave(f, 2 * run);
    for (int call = 0; call <= calls; call++) {
      if (call == 1) began = MPI_Wtime(), getppid(); /* the first has sent the view */
      int64_t first = ((int64_t)call * ranks + rank) * words;
      for (int i = 0; !reading && i < words; i++) data[i * step] = first + i;
      OK((reading ? MPI_File_read_all(f, data, 1, memory, MPI_STATUS_IGNORE) : MPI_File_write_all(f, data, 1, memory, MPI_STATUS_IGNORE)));
      for (int i = 0; reading && i < words; i++) CHECK(data[i * step] == first + i);
    }
    getppid();
    if (rank == 0) printf("%f\n", MPI_Wtime() - began);
  }
  close_all(f);
  return end();
}
