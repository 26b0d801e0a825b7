! What the newer module adds: typed handles and statuses, and sections of arrays as buffers.
module operators
  use, intrinsic :: iso_c_binding
  use mpi_f08
  implicit none
contains
  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (.not. condition) error stop what
  end subroutine

  subroutine add(left, right, count, datatype)
    type(c_ptr), value :: left, right
    integer :: count
    type(MPI_Datatype) :: datatype
    integer, pointer :: a(:), b(:)
    call c_f_pointer(left, a, [count])
    call c_f_pointer(right, b, [count])
    b = a + b
  end subroutine
end module

program main
  use operators
  implicit none
  integer :: rank, size, next, previous, i, incoming, outgoing
  integer, asynchronous :: grid(6, 5), heard(1)
  integer, pointer, asynchronous :: cell(:)
  logical :: is_weighted
  type(c_ptr) :: base
  type(MPI_Op) :: op
  type(MPI_Comm) :: ring
  type(MPI_Win) :: win
  type(MPI_File) :: file
  type(MPI_Request) :: requests(2)
  type(MPI_Status) :: statuses(2)

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, size)
  next = mod(rank + 1, size)
  previous = mod(rank + size - 1, size)

  grid = reshape([(100 * rank + i, i = 1, 30)], shape(grid))
  call MPI_Irecv(grid(1, :), 5, MPI_INTEGER, previous, MPI_ANY_TAG, MPI_COMM_WORLD, requests(1))
  call MPI_Isend(grid(6, :), 5, MPI_INTEGER, next, 3, MPI_COMM_WORLD, requests(2))
  call MPI_Waitall(2, requests, statuses)
  call check(all(grid(1, :) == [(100 * previous + 6 * i, i = 1, 5)]), 'a row of an array')
  call check(statuses(1)%MPI_TAG == 3 .and. requests(1) == MPI_REQUEST_NULL, 'a status')

  call MPI_Op_create(add, .true., op)
  call MPI_Allreduce([1], heard, 1, MPI_INTEGER, op, MPI_COMM_WORLD)
  call MPI_Op_free(op)
  call check(heard(1) == size, 'an operator of its own')

  call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [previous], MPI_UNWEIGHTED, 1, [next], MPI_UNWEIGHTED, &
                                      MPI_INFO_NULL, .false., ring)
  call MPI_Dist_graph_neighbors_count(ring, incoming, outgoing, is_weighted)
  call MPI_Neighbor_allgather([rank], 1, MPI_INTEGER, heard, 1, MPI_INTEGER, ring)
  call MPI_Comm_free(ring)
  call check(heard(1) == previous .and. .not. is_weighted, 'a graph')

  call MPI_Win_allocate(4_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, base, win)
  call c_f_pointer(base, cell, [1])
  call MPI_Win_fence(0, win)
  call MPI_Put(heard, 1, MPI_INTEGER, previous, 0_MPI_ADDRESS_KIND, 1, MPI_INTEGER, win)
  call MPI_Win_fence(0, win)
  call check(cell(1) == rank, 'a window')
  call MPI_Win_free(win)

  call MPI_File_open(MPI_COMM_WORLD, 'missing', MPI_MODE_RDONLY, MPI_INFO_NULL, file, i)
  call MPI_Error_class(i, incoming)
  call check(incoming == MPI_ERR_NO_SUCH_FILE, 'an error')
  call MPI_Finalize()
end program
