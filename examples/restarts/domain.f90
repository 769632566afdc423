! What pencil.f90 and dales.f90 share: a periodic box, cut into one block for each rank. Both are run as
!
!     PROGRAM DIR PXxPYxPZ FIRST LAST
!
! to go from step FIRST to step LAST. They read restart files in DIR unless FIRST is 0, and write them at the end.
module domain
  use mpi
  implicit none
  character(len=4096) :: dir
  integer :: first, last, cart, rank
  integer :: at(3), n(3), start(3) ! this rank's place in the grid, and the size and offset of its block

contains

  subroutine decompose(global)
    integer, intent(in) :: global(3)
    character(len=64) :: text
    integer :: grid(3), i, ierr
    call MPI_Init(ierr)
    call get_command_argument(1, dir)
    call get_command_argument(2, text)
    do i = 1, len_trim(text)
      if (text(i:i) == 'x') text(i:i) = ' '
    end do
    grid = 1
    read (text, *, iostat=ierr) grid
    call get_command_argument(3, text)
    read (text, *) first
    call get_command_argument(4, text)
    read (text, *) last

    call MPI_Cart_create(MPI_COMM_WORLD, 3, grid, [.true., .true., .true.], .false., cart, ierr)
    call MPI_Comm_rank(cart, rank, ierr)
    call MPI_Cart_coords(cart, rank, 3, at, ierr)
    n = global/grid + merge(1, 0, at < mod(global, grid))
    start = global/grid*at + min(at, mod(global, grid))
  end subroutine

  ! seed gives a field a rough start that is the same on every grid.
  subroutine seed(a, ghosts, salt)
    double precision, intent(out) :: a(:, :, :)
    integer, intent(in) :: ghosts(3), salt
    integer :: i, j, k
    do concurrent(i=1:size(a, 1), j=1:size(a, 2), k=1:size(a, 3))
      associate (x => [i, j, k] + start - ghosts)
        a(i, j, k) = modulo(7*x(1)**2 + 13*x(2)*(x(2) + salt) + 29*x(3)*x(1) + salt, 101)/7d0
      end associate
    end do
    call exchange(a, ghosts)
  end subroutine

  ! diffuse mixes each cell with those as far away as the ghost cells reach. The weights are powers of two,
  ! so the answer does not depend on where the compiler fuses a multiplication with an addition.
  subroutine diffuse(a, ghosts)
    double precision, intent(inout) :: a(:, :, :)
    integer, intent(in) :: ghosts(3)
    double precision :: total(size(a, 1), size(a, 2), size(a, 3))
    integer :: d
    total = 2*a
    do d = 1, 3
      total = total + cshift(a, ghosts(d), d)
      total = total + cshift(a, -ghosts(d), d)
    end do
    a = total/8
    call exchange(a, ghosts)
  end subroutine

  ! exchange fills the ghost cells one dimension after another, which fills the corners too.
  subroutine exchange(a, ghosts)
    double precision, intent(inout) :: a(:, :, :)
    integer, intent(in) :: ghosts(3)
    integer :: d, below, above, ierr
    do d = 1, 3
      if (ghosts(d) == 0) cycle
      call MPI_Cart_shift(cart, d - 1, 1, below, above, ierr)
      call pass(n(d) + 1, above, 1, below)
      call pass(ghosts(d) + 1, below, ghosts(d) + n(d) + 1, above)
    end do
  contains
    subroutine pass(from, receiver, to, sender)
      integer, intent(in) :: from, receiver, to, sender
      double precision, allocatable :: slab(:, :, :)
      integer :: lo(3), hi(3)
      lo = 1
      hi = shape(a)
      lo(d) = from
      hi(d) = from + ghosts(d) - 1
      allocate (slab, source=a(lo(1):hi(1), lo(2):hi(2), lo(3):hi(3)))
      call MPI_Sendrecv_replace(slab, size(slab), MPI_DOUBLE_PRECISION, receiver, 0, sender, 0, cart, MPI_STATUS_IGNORE, ierr)
      lo(d) = to
      hi(d) = to + ghosts(d) - 1
      a(lo(1):hi(1), lo(2):hi(2), lo(3):hi(3)) = slab
    end subroutine
  end subroutine
end module
