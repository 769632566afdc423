/* Asks for ROMIO's Lustre driver in both of the ways that there are, with hints for it. */
#include "check.h"

static void write_rank(const char *name) {
  MPI_File f;
  MPI_Info hints;
  MPI_Info_create(&hints);
  MPI_Info_set(hints, "striping_factor", "4");
  OK(MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_WRONLY | MPI_MODE_CREATE, hints, &f));
  OK(MPI_File_write_at_all(f, rank, &(char){'0' + rank}, 1, MPI_CHAR, MPI_STATUS_IGNORE));
  close_all(f);
}

int main(void) {
  begin();
  write_rank("lustre:prefixed");
  if (rank == 0) OK(MPI_File_delete("lustre:prefixed", MPI_INFO_NULL));
  setenv("ROMIO_FSTYPE_FORCE", "lustre:", 1);
  write_rank("forced");
  return end();
}
