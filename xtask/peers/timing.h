// How every contender is timed: the slowest rank's mean per call, in the median of five batches.
// ../contender/src/timing.rs is the same in Rust; change the two together.
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BATCHES = 5, FEWEST_CALLS = 2, MOST_CALLS = 20000 };
static const double BATCH_SECONDS = 0.01;

typedef struct {
  void (*call)(size_t count);
  size_t count;
  float *input;
  // If set, it is copied over the input before each call, as an application would write new data.
  const float *refill;
} Trial;

// The including probe defines these two.
static void barrier(void);
static double slowest(double seconds);

// Element i of a rank's input. Small whole numbers sum exactly in any order.
static float value(int of_rank, size_t i) { return (float)((of_rank * 7 + i) % 101); }

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

// Seconds a call, the same number on every rank.
static double batch(const Trial *trial, int calls) {
  double spent = 0;
  barrier();
  if (trial->refill) {
    for (int i = 0; i < calls; i++) {
      memcpy(trial->input, trial->refill, trial->count * sizeof(float));
      barrier();
      double start = now();
      trial->call(trial->count);
      spent += now() - start;
    }
  } else {
    double start = now();
    for (int i = 0; i < calls; i++) trial->call(trial->count);
    spent = now() - start;
  }
  return slowest(spent / calls);
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

static double microseconds_per_call(const Trial *trial) {
  batch(trial, FEWEST_CALLS); // warms up
  double fit = BATCH_SECONDS / batch(trial, FEWEST_CALLS), times[BATCHES];
  int calls = fit < FEWEST_CALLS ? FEWEST_CALLS : fit > MOST_CALLS ? MOST_CALLS : (int)fit;
  for (int i = 0; i < BATCHES; i++) times[i] = batch(trial, calls);
  qsort(times, BATCHES, sizeof *times, ascending);
  return times[BATCHES / 2] * 1e6;
}
