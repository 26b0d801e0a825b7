// Solves a dense system, whose answer is 1, 2, 3 and so on, on a grid of two columns of ranks.
#include <math.h>
#include <mpi.h>
#include <stdlib.h>

// ScaLAPACK has no header.
void Cblacs_get(int context, int what, int *value);
void Cblacs_gridinit(int *context, const char *order, int rows, int columns);
void Cblacs_gridinfo(int context, int *rows, int *columns, int *row, int *column);
void Cblacs_gridexit(int context);
int numroc_(const int *len, const int *block, const int *place, const int *first, const int *places);
void pdgesv_(const int *order, const int *sides, double *matrix, const int *row, const int *column, const int *layout,
             int *pivots, double *side, const int *side_row, const int *side_column, const int *side_layout, int *code);

static const int ORDER = 300, BLOCK = 16, ZERO = 0, ONE = 1;

// The largest are off the diagonal, so rows must be swapped between ranks.
static double entry(int row, int column) { return sin(row * 7 + column * column) + (row + column == ORDER - 1) * 100; }

static int global(int local, int place, int places) { return (local / BLOCK * places + place) * BLOCK + local % BLOCK; }

int main(int argc, char **argv) {
  int size, context, rows, columns, row, column, code;
  MPI_Init(&argc, &argv), MPI_Comm_size(MPI_COMM_WORLD, &size);
  Cblacs_get(-1, 0, &context), Cblacs_gridinit(&context, "Row", size / 2, 2);
  Cblacs_gridinfo(context, &rows, &columns, &row, &column);
  int height = numroc_(&ORDER, &BLOCK, &row, &ZERO, &rows), width = numroc_(&ORDER, &BLOCK, &column, &ZERO, &columns);
  double *matrix = calloc(height * width, sizeof(double)), *side = calloc(height, sizeof(double));
  for (int i = 0; i < height; i++) {
    for (int j = 0; j < width; j++) matrix[i + j * height] = entry(global(i, row, rows), global(j, column, columns));
    for (int j = 0; j < ORDER; j++) side[i] += entry(global(i, row, rows), j) * (j + 1);
  }
  int layout[] = {1, context, ORDER, ORDER, BLOCK, BLOCK, 0, 0, height}, pivots[height + BLOCK];
  int side_layout[] = {1, context, ORDER, 1, BLOCK, BLOCK, 0, 0, height};
  pdgesv_(&ORDER, &ONE, matrix, &ONE, &ONE, layout, pivots, side, &ONE, &ONE, side_layout, &code);
  for (int i = 0; i < height && column == 0; i++) code |= !(fabs(side[i] - global(i, row, rows) - 1) < 1e-8);
  if (code) MPI_Abort(MPI_COMM_WORLD, 1);
  Cblacs_gridexit(context), free(matrix), free(side);
  return MPI_Finalize();
}
