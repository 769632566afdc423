/* One call of more than 2 GiB by rank 0, through a view with holes. usage: large write|read */
#include "check.h"

enum { RUN = 1 << 20, RUNS = 2050, HOLE = 3, MARK = 250007 };

int main(int argc, char **argv) {
  begin();
  int writing = argc > 1 && strcmp(argv[1], "write") == 0, count = rank == 0 ? RUNS : 0;
  int64_t words = (int64_t)count * RUN / 8, *buffer = calloc(words + 1, 8);
  CHECK(buffer);
  for (int64_t i = 0; writing && i < words; i += MARK) buffer[i] = i + 1;

  MPI_Datatype run;
  MPI_Status status;
  MPI_Count bytes;
  MPI_Offset size, pointer;
  MPI_Type_contiguous(RUN, MPI_BYTE, &run);
  run = committed(run);
  MPI_File f = open_all("large", MPI_MODE_RDWR | MPI_MODE_CREATE);
  OK(MPI_File_set_view(f, 0, MPI_BYTE, resized(run, 0, RUN + HOLE), "native", MPI_INFO_NULL));
  OK(writing ? MPI_File_write_all(f, buffer, count, run, &status) : MPI_File_read_all(f, buffer, count, run, &status));
  MPI_Get_elements_x(&status, MPI_BYTE, &bytes);
  OK(MPI_File_get_position(f, &pointer));
  OK(MPI_File_get_size(f, &size));
  CHECK(bytes == 8 * words && pointer == bytes && size == (int64_t)RUNS * (RUN + HOLE) - HOLE);
  close_all(f);
  for (int64_t i = 0; !writing && i < words; i++) CHECK(buffer[i] == (i % MARK ? 0 : i + 1));
  return end();
}
