! Restart files shaped like those of DALES, which splits only x and y. Each rank writes a record for each of
! its 3-D fields, one for a surface field with a thinner halo, one for a profile that all ranks share, and one
! for scalars. The name has the time and the rank's place in the grid, as in initd000h10mx001y000.001.
program dales
  use domain
  implicit none
  integer, parameter :: levels = 10, ghosts(3) = [2, 2, 0], skin(3) = [1, 1, 0]
  double precision, allocatable :: u0(:, :, :), thl0(:, :, :), ustar(:, :, :)
  double precision :: presf(levels), ps
  integer(8) :: timee
  integer :: step, unit, k, ierr

  call decompose([24, 18, levels])
  allocate (u0(n(1) + 4, n(2) + 4, levels), thl0(n(1) + 4, n(2) + 4, levels), ustar(n(1) + 2, n(2) + 2, 1))

  if (first > 0) then
    open (newunit=unit, file=restart_name(first), form='unformatted', status='old')
    read (unit) u0
    read (unit) thl0
    read (unit) ustar
    read (unit) presf
    read (unit) ps, timee
    close (unit)
  else
    call seed(u0, ghosts, 1)
    call seed(thl0, ghosts, 2)
    call seed(ustar, skin, 3)
    ps = 101325.1d0
    presf = [(ps/k, k=1, levels)]
    timee = 0
  end if

  do step = first + 1, last
    call diffuse(u0, ghosts)
    call diffuse(thl0, ghosts)
    call diffuse(ustar, skin)
    presf = presf + 0.3d0
    timee = timee + 60000
  end do

  open (newunit=unit, file=restart_name(last), form='unformatted', status='replace')
  write (unit) u0
  write (unit) thl0
  write (unit) ustar
  write (unit) presf
  write (unit) ps, timee
  close (unit)
  call MPI_Finalize(ierr)

contains

  function restart_name(minutes) result(name)
    integer, intent(in) :: minutes
    character(len=4200) :: name
    write (name, '(a, "/initd", i3.3, "h", i2.2, "mx", i3.3, "y", i3.3, ".001")') trim(dir), minutes/60, mod(minutes, 60), at(1:2)
  end function
end program
