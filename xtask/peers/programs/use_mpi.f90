! What goes through the private side of MPICH's interface: callbacks, attributes, logicals and statuses.
module callbacks
  use mpi
  implicit none
  integer :: heard = 0, deleted = 0, freed = 0
contains
  subroutine check(condition, what)
    logical, intent(in) :: condition
    character(*), intent(in) :: what
    if (.not. condition) error stop what
  end subroutine

  subroutine append_digit(left, right, count, datatype)
    integer :: count, datatype, left(count), right(count)
    call check(datatype == MPI_INTEGER, 'the datatype of an operator')
    right = left * 10**(int(log10(real(right))) + 1) + right
  end subroutine

  subroutine hear(comm, code)
    integer :: comm, code, error
    call MPI_Error_class(code, heard, error)
  end subroutine

  subroutine copy_doubled(comm, key, state, old, new, flag, error)
    integer :: comm, key, error
    integer(MPI_ADDRESS_KIND) :: state, old, new
    logical :: flag
    new = 2 * old; flag = .true.; error = MPI_SUCCESS
  end subroutine

  subroutine add_deleted(comm, key, value, state, error)
    integer :: comm, key, error
    integer(MPI_ADDRESS_KIND) :: value, state
    deleted = deleted + int(value); error = MPI_SUCCESS
  end subroutine

  subroutine query(state, status, error)
    integer(MPI_ADDRESS_KIND) :: state
    integer :: status(MPI_STATUS_SIZE), error
    status(MPI_TAG) = int(state); error = MPI_SUCCESS
  end subroutine

  subroutine release(state, error)
    integer(MPI_ADDRESS_KIND) :: state
    integer :: error
    freed = freed + 1; error = MPI_SUCCESS
  end subroutine

  subroutine cancel(state, is_complete, error)
    integer(MPI_ADDRESS_KIND) :: state
    logical :: is_complete
    integer :: error
    error = merge(MPI_ERR_OTHER, MPI_SUCCESS, is_complete)
  end subroutine
end module

program main
  use callbacks
  implicit none
  integer :: rank, size, error, op, digits(1), handler, key, first, second, request, file, win, found
  integer :: status(MPI_STATUS_SIZE)
  integer(MPI_ADDRESS_KIND) :: value, state = 42, zero = 0
  integer(MPI_OFFSET_KIND) :: offset
  integer, asynchronous :: cell(1)
  logical :: flag
  double precision :: pair(2)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, size, error)

  flag = rank /= 1
  call MPI_Allreduce(MPI_IN_PLACE, flag, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  pair = [dble(mod(rank, 2)), dble(rank)]
  call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, MPI_COMM_WORLD, error)
  call check(flag .and. nint(pair(2)) == 1, 'predefined operators')
  call MPI_Op_create(append_digit, .false., op, error)
  call MPI_Allreduce([rank + 1], digits, 1, MPI_INTEGER, op, MPI_COMM_WORLD, error)
  call MPI_Op_free(op, error)
  call check(digits(1) == merge(12, 1234, size == 2), 'an operator of its own')

  call MPI_Isend([rank], 1, MPI_INTEGER, mod(rank + 1, size), 7, MPI_COMM_WORLD, request, error)
  call MPI_Recv(digits, 1, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, status, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call MPI_Get_count(status, MPI_INTEGER, found, error)
  call check(status(MPI_SOURCE) == digits(1) .and. status(MPI_TAG) == 7 .and. found == 1, 'a status')

  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, value, flag, error)
  call check(flag .and. value >= 32767 .and. value <= huge(0), 'a predefined attribute')
  call MPI_Comm_create_keyval(copy_doubled, add_deleted, key, state, error)
  call MPI_Comm_dup(MPI_COMM_WORLD, first, error)
  call MPI_Comm_set_attr(first, key, state, error)
  call MPI_Comm_dup(first, second, error)
  call MPI_Comm_get_attr(second, key, value, flag, error)
  call MPI_Comm_free(second, error)
  call check(flag .and. value == 84 .and. deleted == 84, 'an attribute of its own')

  call MPI_Comm_create_errhandler(hear, handler, error)
  call MPI_Comm_set_errhandler(first, handler, error)
  call MPI_Errhandler_free(handler, error)
  call MPI_Send(digits, 1, MPI_INTEGER, size, 0, first, error)
  call check(heard == MPI_ERR_RANK .and. error /= MPI_SUCCESS, 'an error handler')
  call MPI_Comm_free(first, error)

  call MPI_Grequest_start(query, release, cancel, state, request, error)
  call MPI_Cancel(request, error)
  call MPI_Grequest_complete(request, error)
  call MPI_Wait(request, status, error)
  call check(status(MPI_TAG) == 42 .and. freed == 1, 'a generalized request')

  cell = 0
  call MPI_Win_create(cell, 4_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, error)
  call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, flag, error)
  call MPI_Win_fence(0, win, error)
  call MPI_Accumulate(digits, 1, MPI_INTEGER, 0, zero, 1, MPI_INTEGER, MPI_SUM, win, error)
  call MPI_Win_fence(0, win, error)
  call MPI_Win_free(win, error)
  call check(value == 4 .and. cell(1) == merge(size * (size - 1) / 2, 0, rank == 0), 'a window')

  call MPI_File_open(MPI_COMM_WORLD, 'ranks', MPI_MODE_RDWR + MPI_MODE_CREATE + MPI_MODE_DELETE_ON_CLOSE, &
                     MPI_INFO_NULL, file, error)
  call MPI_File_write_ordered(file, [rank], 1, MPI_INTEGER, MPI_STATUS_IGNORE, error)
  offset = 4 * (size - 1)
  call MPI_File_read_at_all(file, offset, digits, 1, MPI_INTEGER, status, error)
  call MPI_File_close(file, error)
  call check(digits(1) == size - 1 .and. file == MPI_FILE_NULL, 'a file')
  call MPI_Finalize(error)
end program
