/* Only rank 0 writes, and more than the backing can take. Every rank's handler must hear of it. */
#include "check.h"

static int handled;
static void handle(MPI_File *f, int *code, ...) { handled += f && *code != MPI_SUCCESS; }

int main(void) {
  enum { BYTES = 16 << 20 };
  MPI_Errhandler handler;
  begin();
  MPI_File f = open_all("full", MPI_MODE_WRONLY | MPI_MODE_CREATE);
  MPI_File_create_errhandler(handle, &handler);
  MPI_File_set_errhandler(f, handler);
  MPI_File_write_all(f, calloc(1, BYTES), rank == 0 ? BYTES : 0, MPI_BYTE, MPI_STATUS_IGNORE); /* it may be early to tell */
  handled = 0;
  CHECK(MPI_File_sync(f) != MPI_SUCCESS && handled == 1);
  CHECK(MPI_File_write_all(f, "more", rank == 0 ? 4 : 0, MPI_BYTE, MPI_STATUS_IGNORE) != MPI_SUCCESS && handled == 2);
  CHECK(MPI_File_close(&f) != MPI_SUCCESS && handled >= 3);
  return end();
}
