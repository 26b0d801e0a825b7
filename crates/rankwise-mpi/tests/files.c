// Files, which it makes in the working folder. It must pass on MPICH too.
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "check.h"

#define FAILS(class, call) CHECK(class_of(call) == MPI_ERR_##class)

static MPI_File open_new(void) {
  MPI_File file;
  int mode = MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_DELETE_ON_CLOSE;
  CHECK(MPI_File_open(WORLD, "scratch", mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
  MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
  return file;
}

static void settle(MPI_File file) { MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file); }

static int count_of(MPI_Status *status) {
  int count;
  MPI_Get_count(status, MPI_INT, &count);
  return count;
}

static long writes;

// The library calls this one.
ssize_t pwrite(int descriptor, const void *bytes, size_t len, off_t offset) {
  return writes++, syscall(SYS_pwrite64, descriptor, bytes, len, offset);
}

// Ranks take turns at `len` ints, with `gap` that no one has after each turn of all.
static void view_by_turns(MPI_File file, MPI_Offset displacement, int len, int gap) {
  MPI_Datatype tile;
  MPI_Type_create_subarray(1, &(int){size * len + gap}, &len, &(int){rank * len}, MPI_ORDER_C, MPI_INT, &tile);
  MPI_Type_commit(&tile);
  MPI_File_set_view(file, displacement, MPI_INT, tile, "native", MPI_INFO_NULL);
  MPI_Type_free(&tile);
}

// Over a file of -1s, from memory with gaps. The last rank writes one turn less.
static void interleaved(int len, int gap, int turns, int is_collective) {
  int period = size * len + gap, total = turns * period, count = (turns - (rank == size - 1)) * len;
  int *whole = memset(malloc(4 * total), -1, 4 * total), *own = malloc(8 * turns * len + 8);
  MPI_File file = open_new();
  MPI_Datatype spaced = every_other(1);
  MPI_Status status;
  if (rank == 0) MPI_File_write_at(file, 3, whole, total, MPI_INT, MPI_STATUS_IGNORE);
  settle(file), view_by_turns(file, 3, len, gap);
  for (int i = 0; i < count; i++) own[2 * i] = i / len * period + rank * len + i % len;
  writes = 0;
  (is_collective ? MPI_File_write_all : MPI_File_write)(file, own, count, spaced, &status);
  CHECK(count_of(&status) == count);
  // Short pieces that fill the file go in large writes.
  if (is_collective && !gap && len < 100 && !is_mpich()) CHECK(writes > 0 && writes < 10);
  settle(file);

  // This asks for more than there is.
  memset(own, 0, 8 * turns * len);
  (is_collective ? MPI_File_read_at_all : MPI_File_read_at)(file, 0, own, turns * len + 2, MPI_INT, &status);
  CHECK(is_mpich() || count_of(&status) == turns * len);
  for (int i = 0; i < turns * len; i++) CHECK(own[i] == (i < count ? i / len * period + rank * len + i % len : -1));
  MPI_File_set_view(file, 3, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
  MPI_File_read(file, whole, total, MPI_INT, &status);
  for (int i = 0; i < total; i++) CHECK(whole[i] == (i % period >= size * len || i >= total - gap - len ? -1 : i));
  MPI_File_close(&file), MPI_Type_free(&spaced), free(whole), free(own);
}

static void pointers(void) {
  int words[64] = {rank, rank, rank, rank}, seen[size];
  MPI_File file = open_new();
  MPI_Offset place;
  MPI_Request request;
  MPI_Status status;
  MPI_File_set_view(file, 8, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
  MPI_File_write_ordered(file, words, 2, MPI_INT, &status);
  MPI_File_iwrite_shared(file, words, 1, MPI_INT, &request), MPI_Wait(&request, &status);
  settle(file), MPI_File_get_position_shared(file, &place);
  CHECK(place == 3 * size && count_of(&status) == 1);
  MPI_File_seek(file, -size, MPI_SEEK_END), MPI_File_get_position(file, &place);
  MPI_File_get_byte_offset(file, place, &place);
  CHECK(place == 8 + 8 * size);
  MPI_File_iread_all(file, words, size, MPI_INT, &request), MPI_Wait(&request, &status);
  memset(seen, 0, sizeof seen);
  for (int r = 0; r < size; r++) CHECK(words[r] >= 0 && words[r] < size && !seen[words[r]]++);
  MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
  MPI_File_read_ordered_begin(file, words, 2, MPI_INT), MPI_File_read_ordered_end(file, words, &status);
  CHECK(words[0] == rank && words[1] == rank);
  MPI_File_set_size(file, 10), MPI_File_preallocate(file, 4), MPI_File_get_size(file, &place);
  CHECK(place == 10);
  MPI_File_close(&file);
  CHECK(file == MPI_FILE_NULL);
}

// All ranks overwrite the same scattered ints, and a read never finds two ranks' values.
static void atomic_mode(void) {
  enum { COUNT = 50 };
  int words[COUNT];
  MPI_File file = open_new();
  MPI_Datatype spaced = every_other(1);
  MPI_File_set_view(file, 0, MPI_INT, spaced, "native", MPI_INFO_NULL), MPI_File_set_atomicity(file, 1);
  for (int round = 0; round < 100; round++) {
    for (int i = 0; i < COUNT; i++) words[i] = rank;
    MPI_File_write_at(file, 0, words, COUNT, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_read_at(file, 0, words, COUNT, MPI_INT, MPI_STATUS_IGNORE);
    for (int i = 1; i < COUNT; i++) CHECK(words[i] == words[0]);
  }
  MPI_File_close(&file), MPI_Type_free(&spaced);
}

static void portable_representation(void) {
  long values[] = {-2, 258};
  unsigned char bytes[8];
  MPI_File file = open_new();
  MPI_File_set_view(file, 0, MPI_LONG, MPI_LONG, "external32", MPI_INFO_NULL);
  MPI_File_write_at_all(file, 2 * rank, values, 2, MPI_LONG, MPI_STATUS_IGNORE), settle(file);
  MPI_File_read_at(file, 2 * size - 2, memset(values, 0, sizeof values), 2, MPI_LONG, MPI_STATUS_IGNORE);
  MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", MPI_INFO_NULL);
  MPI_File_read_at(file, 8 * rank, bytes, 8, MPI_BYTE, MPI_STATUS_IGNORE);
  CHECK(values[0] == -2 && values[1] == 258 && !memcmp(bytes, "\xff\xff\xff\xfe\0\0\1\2", 8));

  // A read that meets the end within an element gives the values before it.
  MPI_Datatype three;
  MPI_Status status;
  MPI_Aint extent;
  long more[3] = {0};
  int count;
  MPI_Type_contiguous(3, MPI_LONG, &three), MPI_Type_commit(&three);
  MPI_File_set_view(file, 0, MPI_LONG, MPI_LONG, "external32", MPI_INFO_NULL);
  MPI_File_read_at(file, 2 * size - 2, more, 1, three, &status), MPI_Get_elements(&status, three, &count);
  MPI_File_get_type_extent(file, MPI_DOUBLE_INT, &extent);
  CHECK(count == 2 && more[1] == 258 && more[2] == 0 && extent == 12);
  MPI_Type_free(&three), MPI_File_close(&file);
}

// They return, since that is the default for files.
static void failures(void) {
  static int words[4096];
  MPI_File file;
  FAILS(NO_SUCH_FILE, MPI_File_open(WORLD, "missing", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
  FAILS(NO_SUCH_FILE, MPI_File_open(WORLD, rank == size - 1 ? "missing" : "/dev/null", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
  FAILS(NO_SUCH_FILE, MPI_File_delete("missing", MPI_INFO_NULL));
  FAILS(BAD_FILE, MPI_File_open(WORLD, ".", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
  FAILS(AMODE, MPI_File_open(WORLD, "missing", MPI_MODE_RDONLY | MPI_MODE_CREATE, MPI_INFO_NULL, &file));
  FAILS(FILE, MPI_File_sync(MPI_FILE_NULL));

  MPI_File_open(WORLD, "/dev/full", MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
  FAILS(NO_SPACE, MPI_File_write(file, words, 1, MPI_INT, MPI_STATUS_IGNORE));
  FAILS(ACCESS, MPI_File_read(file, words, 1, MPI_INT, MPI_STATUS_IGNORE));
  FAILS(COUNT, MPI_File_write_all(file, words, rank ? 1 : -1, MPI_INT, MPI_STATUS_IGNORE));
  FAILS(ARG, MPI_File_write_at(file, INT64_MAX, words, 1, MPI_INT, MPI_STATUS_IGNORE));
  MPI_File_close(&file);

  // The last rank's writes are cut short, and in the collective call it writes for the others.
  struct rlimit limit;
  file = open_new(), MPI_File_set_errhandler(file, MPI_ERRORS_RETURN), view_by_turns(file, 0, 1, 0);
  FAILS(FILE_EXISTS, MPI_File_open(WORLD, "scratch", MPI_MODE_RDWR | MPI_MODE_CREATE | MPI_MODE_EXCL, MPI_INFO_NULL, &(MPI_File){0}));
  signal(SIGXFSZ, SIG_IGN), getrlimit(RLIMIT_FSIZE, &limit);
  if (rank == size - 1) setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof words * size - 2, limit.rlim_max});
  int together = MPI_File_write_all(file, words, 4096, MPI_INT, MPI_STATUS_IGNORE);
  int alone = MPI_File_write_at(file, 0, words, 4096, MPI_INT, MPI_STATUS_IGNORE);
  setrlimit(RLIMIT_FSIZE, &limit);
  CHECK(class_of(together) == MPI_ERR_IO && class_of(alone) == (rank == size - 1 ? MPI_ERR_IO : MPI_SUCCESS));
  MPI_File_close(&file);
}

int main(void) {
  start();
  for (int is_collective = 0; is_collective < 2; is_collective++) {
    interleaved(3, 0, is_collective ? 200000 : 2000, is_collective);
    interleaved(701, 2, 500, is_collective);
    interleaved(20000, 0, 4, is_collective);
  }
  pointers(), atomic_mode();
  if (!is_mpich()) portable_representation(), failures();
  return MPI_Finalize();
}
