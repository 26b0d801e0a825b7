// Transforms one plane wave, whose spectrum is a single peak.
#include <complex.h>
#include <fftw3-mpi.h>
#include <math.h>

enum { ROWS = 90, COLUMNS = 64, ROW_WAVES = 71, COLUMN_WAVES = 5 };

int main(int argc, char **argv) {
  ptrdiff_t rows, first;
  MPI_Init(&argc, &argv), fftw_mpi_init();
  fftw_complex *own = fftw_alloc_complex(fftw_mpi_local_size_2d(ROWS, COLUMNS, MPI_COMM_WORLD, &rows, &first));
  // Measuring tries each of FFTW's ways to transpose.
  fftw_plan plan = fftw_mpi_plan_dft_2d(ROWS, COLUMNS, own, own, MPI_COMM_WORLD, FFTW_FORWARD, FFTW_MEASURE);
  for (int i = 0; i < rows * COLUMNS; i++) {
    double turns = (double)(first + i / COLUMNS) * ROW_WAVES / ROWS + (double)(i % COLUMNS) * COLUMN_WAVES / COLUMNS;
    own[i] = cexp(2 * M_PI * I * turns);
  }
  fftw_execute(plan);
  for (int i = 0; i < rows * COLUMNS; i++) {
    int is_peak = first + i / COLUMNS == ROW_WAVES && i % COLUMNS == COLUMN_WAVES;
    if (!(cabs(own[i] - is_peak * ROWS * COLUMNS) < 1e-8)) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  fftw_destroy_plan(plan), fftw_free(own);
  return MPI_Finalize();
}
