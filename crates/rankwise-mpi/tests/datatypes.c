// Prints the bounds and the packed bytes of random datatypes, to be compared with another library's.
#include "check.h"

enum { TYPES = 4000, ROOM = 1 << 22 };

static int below(int limit) { return rand() % limit; }

static MPI_Datatype draw(int depth) {
  MPI_Datatype basics[] = {MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE, MPI_SHORT_INT, MPI_DOUBLE_INT};
  if (depth == 0) return basics[below(6)];
  MPI_Datatype old = draw(depth - 1), made;
  MPI_Aint lower, extent, bytes[3];
  MPI_Type_get_extent(old, &lower, &extent);
  int count = 1 + below(3), lengths[3], places[3], sizes[3], starts[3], grid[3], kinds[3], blocks[3];
  int order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, cells = 1;
  for (int i = 0; i < 3; i++) {
    lengths[i] = 1 + below(3), places[i] = below(9) - 4, bytes[i] = 8 * (below(17) - 8);
    starts[i] = below(2), sizes[i] = starts[i] + lengths[i] + 2 + below(2), grid[i] = 1 + below(2);
    kinds[i] = below(2) ? MPI_DISTRIBUTE_BLOCK : MPI_DISTRIBUTE_CYCLIC;
    blocks[i] = kinds[i] == MPI_DISTRIBUTE_CYCLIC ? 1 + below(2) : MPI_DISTRIBUTE_DFLT_DARG;
  }
  switch (below(10)) {
  case 0: MPI_Type_contiguous(count, old, &made); break;
  case 1: MPI_Type_vector(count, lengths[0], places[0], old, &made); break;
  case 2: MPI_Type_create_hvector(count, lengths[0], bytes[0], old, &made); break;
  case 3: MPI_Type_indexed(count, lengths, places, old, &made); break;
  case 4: MPI_Type_create_hindexed(count, lengths, bytes, old, &made); break;
  case 5: MPI_Type_create_indexed_block(count, lengths[0], places, old, &made); break;
  case 6: MPI_Type_create_resized(old, bytes[0], extent + 8 * below(3), &made); break;
  case 7: MPI_Type_create_subarray(1 + below(2), sizes, lengths, starts, order, old, &made); break;
  case 8:
    count = 1 + below(2);
    for (int i = 0; i < count; i++) cells *= grid[i];
    MPI_Type_create_darray(cells, below(cells), count, sizes, kinds, blocks, grid, order, old, &made);
    break;
  default: MPI_Type_create_struct(count, lengths, bytes, (MPI_Datatype[]){draw(0), draw(0), draw(0)}, &made);
  }
  return made;
}

static unsigned digest(const unsigned char *bytes, size_t len) {
  unsigned sum = 0;
  for (size_t i = 0; i < len; i++) sum = 31 * sum + bytes[i];
  return sum;
}

int main(void) {
  static unsigned char values[ROOM], packed[ROOM], again[ROOM], blank[ROOM];
  start();
  for (int i = 0; i < ROOM; i++) values[i] = i * 2654435761u >> 24;
  for (int seed = 1; seed <= TYPES; seed++) {
    srand(seed);
    MPI_Datatype type = draw(1 + below(3));
    MPI_Aint lower, extent, true_lower, true_extent;
    int bytes, len = 0, read = 0, written = 0;
    MPI_Type_commit(&type), MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &lower, &extent), MPI_Type_get_true_extent(type, &true_lower, &true_extent);
    MPI_Pack(values + ROOM / 2, 2, type, packed, ROOM, &len, WORLD);
    printf("%d: %d bytes, %ld + %ld, %ld + %ld, %x\n", seed, bytes, lower, extent, true_lower, true_extent,
           digest(packed, len));
    MPI_Unpack(packed, len, &read, blank + ROOM / 2, 2, type, WORLD);
    MPI_Pack(blank + ROOM / 2, 2, type, again, ROOM, &written, WORLD);
    CHECK(read == len && written == len && !memcmp(packed, again, len));
  }

  // The portable representation is big-endian, and has a long in four bytes.
  MPI_Aint end = 0;
  long double real = -1.5L, back;
  MPI_Pack_external("external32", &(long){-2}, 1, MPI_LONG, packed, ROOM, &end);
  MPI_Pack_external("external32", &real, 1, MPI_LONG_DOUBLE, packed, ROOM, &end);
  CHECK(end == 20 && !memcmp(packed, "\xff\xff\xff\xfe\xbf\xff\x80\0", 8));
  MPI_Unpack_external("external32", packed, end, &(MPI_Aint){4}, &back, 1, MPI_LONG_DOUBLE);
  CHECK(back == real);
  return MPI_Finalize();
}
