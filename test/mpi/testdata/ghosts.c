/* HDF5 zeroes the tail of its buffer after a short read, as if the buffer had no gaps. Here it reads a dataset
 * of which only the first rows were written, into an array with ghost cells. */
#include <hdf5.h>

#include "check.h"

enum { ROWS = 8, COLUMNS = 6, GHOST = -1 };
static int cells[ROWS + 2][COLUMNS + 2];

static void select_rows(hid_t file, hid_t memory, hsize_t rows) {
  H5Sselect_hyperslab(file, H5S_SELECT_SET, (hsize_t[]){0, COLUMNS * rank}, NULL, (hsize_t[]){rows, COLUMNS}, NULL);
  H5Sselect_hyperslab(memory, H5S_SELECT_SET, (hsize_t[]){1, 1}, NULL, (hsize_t[]){rows, COLUMNS}, NULL);
}

int main(void) {
  begin();
  hid_t access = H5Pcreate(H5P_FILE_ACCESS), together = H5Pcreate(H5P_DATASET_XFER), creation = H5Pcreate(H5P_DATASET_CREATE);
  H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
  H5Pset_dxpl_mpio(together, H5FD_MPIO_COLLECTIVE);
  H5Pset_obj_track_times(creation, 0);
  hid_t f = H5Fcreate("field.h5", H5F_ACC_TRUNC, H5P_DEFAULT, access);
  hid_t file = H5Screate_simple(2, (hsize_t[]){ROWS, COLUMNS * ranks}, NULL);
  hid_t memory = H5Screate_simple(2, (hsize_t[]){ROWS + 2, COLUMNS + 2}, NULL);
  hid_t field = H5Dcreate2(f, "u", H5T_NATIVE_INT, file, H5P_DEFAULT, creation, H5P_DEFAULT);

  for (int i = 0; i < ROWS + 2; i++)
    for (int j = 0; j < COLUMNS + 2; j++) cells[i][j] = 1000 * rank + 10 * i + j;
  select_rows(file, memory, ROWS / 2);
  CHECK(H5Dwrite(field, H5T_NATIVE_INT, memory, file, together, cells) >= 0);
  MPI_Barrier(MPI_COMM_WORLD);
  memset(cells, GHOST, sizeof cells);
  select_rows(file, memory, ROWS);
  CHECK(H5Dread(field, H5T_NATIVE_INT, memory, file, together, cells) >= 0);

  for (int i = 0; i < ROWS + 2; i++)
    for (int j = 0; j < COLUMNS + 2; j++)
      if (i == 0 || i > ROWS || j == 0 || j > COLUMNS) CHECK(cells[i][j] == GHOST);
      else if (i <= ROWS / 2) CHECK(cells[i][j] == 1000 * rank + 10 * i + j);
  CHECK(H5Dclose(field) >= 0 && H5Fclose(f) >= 0);
  return end();
}
