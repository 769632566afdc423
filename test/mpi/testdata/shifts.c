/* A view before each call: the same one, or one moved by whole tiles, by part of one, or back. */
#include "check.h"

enum { RUN = 5, INTS = 2 * RUN };

static void steps(const char *name, MPI_Datatype filetype, MPI_Offset tile) {
  const MPI_Offset moves[] = {10 * tile, 10 * tile, 12 * tile, 40 * tile, 50 * tile + 4, 60 * tile + 4, 0};
  MPI_File f = open_all(doing = name, MPI_MODE_RDWR | MPI_MODE_CREATE);
  for (int reading = 0; reading < 2; reading++)
    for (int step = 0; step < (int)(sizeof moves / sizeof *moves); step++) {
      int want[INTS], got[INTS];
      for (int i = 0; i < INTS; i++) want[i] = moves[step] * 1000 + rank * INTS + i;
      OK(MPI_File_set_view(f, 13 + moves[step] + rank * (filetype == MPI_INT ? tile / 2 : 4 * RUN), MPI_INT, filetype, "native", MPI_INFO_NULL));
      if (reading) OK(MPI_File_read_all(f, got, INTS, MPI_INT, MPI_STATUS_IGNORE));
      else OK(MPI_File_write_all(f, want, INTS, MPI_INT, MPI_STATUS_IGNORE));
      CHECK(!reading || memcmp(got, want, sizeof got) == 0);
    }
  close_all(f);
}

int main(void) {
  MPI_Datatype run;
  begin();
  MPI_Type_contiguous(RUN, MPI_INT, &run);
  steps("strided", resized(run, 0, 4 * RUN * ranks), 4 * RUN * ranks);
  steps("contiguous", MPI_INT, 4 * RUN * ranks);
  return end();
}
