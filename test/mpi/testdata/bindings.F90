! Views, pointers, statuses and errors through one Fortran binding: -DF08, -DMPIFH, or neither for "use mpi".
program bindings
#if defined(F08)
  use mpi_f08
  implicit none
  type(mpi_file) :: f
  type(mpi_datatype) :: view, inner
  type(mpi_status) :: status
#else
#if defined(MPIFH)
  implicit none
  include 'mpif.h'
#else
  use mpi
  implicit none
#endif
  integer :: f, view, inner, status(mpi_status_size)
#endif
  integer(mpi_offset_kind) :: header = 21, offset = 48
  integer :: rank, ranks, e, i, notes, halo(8, 6), line(72), got(72)
  character(16) :: name

  call mpi_init(e)
  call mpi_comm_rank(mpi_comm_world, rank, e)
  call mpi_comm_size(mpi_comm_world, ranks, e)
  write (name, '(a, i0)') 'notes.', rank
  open (newunit=notes, file=name)
  line = [(1000*rank + i, i=1, 72)]
  halo = reshape(-line(1:48), [8, 6])
  call mpi_type_create_subarray(2, [6*ranks, 4], [6, 4], [6*rank, 0], mpi_order_fortran, mpi_integer, view, e)
  call mpi_type_commit(view, e)
  call mpi_type_create_subarray(2, [8, 6], [6, 4], [1, 1], mpi_order_fortran, mpi_integer, inner, e)
  call mpi_type_commit(inner, e)

  call mpi_file_open(mpi_comm_world, 'array', mpi_mode_wronly + mpi_mode_create, mpi_info_null, f, e)
  call mpi_file_set_view(f, header, mpi_integer, view, 'native', mpi_info_null, e)
  call mpi_file_write_all(f, halo(1, 1), 1, inner, status, e); call observe
  call mpi_file_write(f, line(1), 24, mpi_integer, status, e); call observe
  call mpi_file_write_at_all(f, offset, line(25), 24, mpi_integer, status, e); call observe
  call mpi_file_close(f, e)
  call mpi_barrier(mpi_comm_world, e)

  call mpi_file_open(mpi_comm_world, 'array', mpi_mode_rdonly, mpi_info_null, f, e)
  call mpi_file_set_view(f, header, mpi_integer, view, 'native', mpi_info_null, e)
  call mpi_file_read(f, got(1), 10, mpi_integer, status, e); call observe
  call mpi_file_read_at(f, offset, got(49), 24, mpi_integer, status, e); call observe
  call mpi_file_read_all(f, got(11), 38, mpi_integer, status, e); call observe
  if (any(got /= [reshape(halo(2:7, 2:5), [24]), line(1:48)])) error stop 'wrong data'

  ! A second view on the same handle: some bindings set it without passing through the C names.
  call mpi_file_set_view(f, header, mpi_integer, mpi_integer, 'native', mpi_info_null, e)
  call mpi_file_read_all(f, got(1), 72, mpi_integer, status, e); call observe
  write (notes, *) got
  call mpi_file_write(f, line(1), 1, mpi_integer, status, e)
  if (e == mpi_success) error stop 'wrote to a file opened for reading'
  call mpi_file_close(f, e)
  close (notes)
  call mpi_finalize(e)
contains
  subroutine observe
    integer(mpi_offset_kind) :: pointer
    integer :: moved
    if (e /= mpi_success) error stop 'a call failed'
    call mpi_get_count(status, mpi_integer, moved, e)
    call mpi_file_get_position(f, pointer, e)
    write (notes, *) moved, pointer
  end subroutine
end program
