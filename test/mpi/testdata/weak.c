/* Uses a large-count call if its name is defined, as mpi4py does. usage: weak OUTSIDE_DIRECTORY */
#include "check.h"

int MPI_File_write_at_c(MPI_File, MPI_Offset, const void *, MPI_Count, MPI_Datatype, MPI_Status *) __attribute__((weak));

int main(int argc, char **argv) {
  char outside[4096];
  begin();
  CHECK(argc == 2 && MPI_File_write_at_c);
  snprintf(outside, sizeof outside, "%s/outside", argv[1]);
  for (int i = 0; i < 2; i++) {
    MPI_Offset size;
    MPI_File f = open_all(i ? outside : "weak", MPI_MODE_RDWR | MPI_MODE_CREATE);
    OK(MPI_File_write_at_c(f, 4 * rank, &rank, 1, MPI_INT, MPI_STATUS_IGNORE));
    CHECK(MPI_File_write_at_c(f, 100, &rank, (1L << 32) + 1, MPI_INT, MPI_STATUS_IGNORE) == MPI_ERR_COUNT);
    MPI_Barrier(MPI_COMM_WORLD);
    OK(MPI_File_get_size(f, &size));
    CHECK(size == 4 * ranks);
    close_all(f);
  }
  return end();
}
