! Restart files shaped like the Pencil Code's. Each rank writes procN/var.dat with two records: all the fields
! with three ghost cells on each side, and then the time, the coordinates and the spacings.
program pencil
  use domain
  implicit none
  integer, parameter :: ghosts(3) = 3, fields = 4
  double precision, allocatable :: f(:, :, :, :), x(:), y(:), z(:)
  double precision :: t, dx, dy, dz
  character(len=4200) :: proc
  integer :: m(3), step, unit, i, ierr

  call decompose([16, 24, 20])
  m = n + 2*ghosts
  allocate (f(m(1), m(2), m(3), fields), x(m(1)), y(m(2)), z(m(3)))
  write (proc, '(a, "/proc", i0)') trim(dir), rank

  if (first > 0) then
    open (newunit=unit, file=trim(proc)//'/var.dat', form='unformatted', status='old')
    read (unit) f
    read (unit) t, x, y, z, dx, dy, dz
    close (unit)
  else
    t = 0
    dx = 0.3d0
    dy = 0.7d0
    dz = 1.1d0
    x = dx*[(start(1) - ghosts(1) + i, i=1, m(1))]
    y = dy*[(start(2) - ghosts(2) + i, i=1, m(2))]
    z = dz*[(start(3) - ghosts(3) + i, i=1, m(3))]
    do i = 1, fields
      call seed(f(:, :, :, i), ghosts, i)
    end do
  end if

  do step = first + 1, last
    do i = 1, fields
      call diffuse(f(:, :, :, i), ghosts)
    end do
    t = t + 0.1d0
  end do

  open (newunit=unit, file=trim(proc)//'/var.dat', form='unformatted', status='replace')
  write (unit) f
  write (unit) t, x, y, z, dx, dy, dz
  close (unit)
  call MPI_Finalize(ierr)
end program
