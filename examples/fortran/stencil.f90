! A stencil code that knows nothing of lexfs. Every ten steps each rank overwrites DIR/restart.RANK with a
! header record and three fields, ghost cells included.
!
!     stencil DIR PXxPYx1 LAST
!
! runs to step LAST on that grid of ranks, from the restart files if there are any. The domain is periodic
! in x. In y the outermost ghost cells hold fixed boundary values.
program stencil
  use mpi
  implicit none
  integer, parameter :: global(2) = [61, 47]
  double precision, allocatable :: u(:, :, :)
  character(len=4096) :: dir, name, text
  integer :: grid(2), at(2), n(2), start(2), cart, rank, step, last, unit, i, j, k, ierr
  logical :: restart

  call MPI_Init(ierr)
  call get_command_argument(1, dir)
  call get_command_argument(2, text)
  do i = 1, len_trim(text)
    if (text(i:i) == 'x') text(i:i) = ' '
  end do
  read (text, *) grid
  call get_command_argument(3, text)
  read (text, *) last

  call MPI_Cart_create(MPI_COMM_WORLD, 2, grid, [.true., .false.], .false., cart, ierr)
  call MPI_Comm_rank(cart, rank, ierr)
  call MPI_Cart_coords(cart, rank, 2, at, ierr)
  n = global/grid + merge(1, 0, at < mod(global, grid))
  start = global/grid*at + min(at, mod(global, grid))
  allocate (u(0:n(1) + 1, 0:n(2) + 1, 3))

  write (name, '(a, "/restart.", i4.4)') trim(dir), rank
  inquire (file=name, exist=restart)
  if (restart) then
    open (newunit=unit, file=name, form='unformatted', status='old')
    read (unit) step
    do k = 1, 3
      read (unit) u(:, :, k)
    end do
    close (unit)
    if (rank == 0) print '(a, i0)', 'restarted at step ', step
  else
    step = 0
    do concurrent(i=0:n(1) + 1, j=0:n(2) + 1, k=1:3)
      u(i, j, k) = modulo(7*modulo(start(1) + i, global(1))**2 + 13*(start(2) + j)*k, 101)
    end do
  end if

  do while (step < last)
    call advance()
    call exchange()
    step = step + 1
    if (mod(step, 10) == 0 .or. step == last) call dump()
  end do
  call MPI_Finalize(ierr)

contains

  ! Each field diffuses and leaks into the next. The weights are powers of two, so the answer does not
  ! depend on where the compiler fuses a multiplication with an addition.
  subroutine advance()
    associate (x => n(1), y => n(2))
      u(1:x, 1:y, :) = (((u(0:x - 1, 1:y, :) + u(2:x + 1, 1:y, :)) + (u(1:x, 0:y - 1, :) + u(1:x, 2:y + 1, :)))/8 &
                        + (u(1:x, 1:y, :) + cshift(u(1:x, 1:y, :), 1, dim=3))/4)
    end associate
  end subroutine

  subroutine exchange()
    integer :: below, above
    call MPI_Cart_shift(cart, 0, 1, below, above, ierr)
    call pass(u(n(1), :, :), above, u(0, :, :), below)
    call pass(u(1, :, :), below, u(n(1) + 1, :, :), above)
    call MPI_Cart_shift(cart, 1, 1, below, above, ierr)
    call pass(u(:, n(2), :), above, u(:, 0, :), below)
    call pass(u(:, 1, :), below, u(:, n(2) + 1, :), above)
  end subroutine

  subroutine pass(edge, to, ghosts, from)
    double precision, contiguous, intent(in) :: edge(:, :)
    double precision, contiguous, intent(inout) :: ghosts(:, :)
    integer, intent(in) :: to, from
    call MPI_Sendrecv(edge, size(edge), MPI_DOUBLE_PRECISION, to, 0, &
                      ghosts, size(ghosts), MPI_DOUBLE_PRECISION, from, 0, cart, MPI_STATUS_IGNORE, ierr)
  end subroutine

  subroutine dump()
    open (newunit=unit, file=name, form='unformatted')
    write (unit) step
    do k = 1, 3
      write (unit) u(:, :, k)
    end do
    close (unit)
  end subroutine
end program
