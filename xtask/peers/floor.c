// What the machine allows a two-process f32 all-reduce, with no library around it. As in rankwise,
// no rank writes to another's buffer. Needs x86-64 with AVX.
//
// Usage:  floor METHOD BYTES[,...] [fresh]
// Prints: all_reduce,2,bytes,microseconds
//
//   line:   payload and flag share one cache line (up to 56 bytes)
//   staged: private buffers, exchanged in chunks through a small shared ring
//   stream: the same, written with non-temporal stores
//   cma:    private buffers; each rank reduces half, then fetches the other half, by process_vm_readv
//   halves: both ranks' buffers are mapped by both; each reduces half, then copies the other half
//   whole:  the same buffers; each rank reduces all of both inputs
#define _GNU_SOURCE
#include <err.h>
#include <immintrin.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "timing.h"

enum { LINE = 14, SLOTS = 4, CHUNK = 16384, TILE = 4 * CHUNK }; // LINE, CHUNK and TILE count floats

// Two lines apart, because the prefetcher fetches them in pairs.
typedef struct {
  _Alignas(128) atomic_ulong seq;
  float data[LINE];
} Line;

// What one rank writes and the other reads.
typedef struct {
  Line line[2], ready[SLOTS];
  _Alignas(128) pid_t pid;
  float *in, *out;
  _Alignas(128) double seconds;
  _Alignas(4096) float slot[SLOTS][CHUNK];
} Side;

static int rank;
static Side *me, *peer;
static float *in, *out;

static void await(atomic_ulong *seq, unsigned long least) {
  while (atomic_load_explicit(seq, memory_order_acquire) < least) _mm_pause();
}

static void add(float *restrict to, const float *a, const float *b, size_t n) {
  for (size_t i = 0; i < n; i++) to[i] = a[i] + b[i];
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void line(size_t n) {
  static unsigned long sent;
  int turn = ++sent & 1;
  memcpy(me->line[turn].data, in, n * sizeof *in);
  atomic_store_explicit(&me->line[turn].seq, sent, memory_order_release);
  await(&peer->line[turn].seq, sent);
  add(out, in, peer->line[turn].data, n);
}

static void barrier(void) { line(0); }

static double slowest(double seconds) {
  me->seconds = seconds;
  barrier();
  if (peer->seconds > seconds) seconds = peer->seconds;
  barrier();
  return seconds;
}

static void copy_past_cache(float *to, const float *from, size_t n) {
  size_t i = 0;
  for (; i + 8 <= n; i += 8) _mm256_stream_ps(to + i, _mm256_loadu_ps(from + i));
  for (; i < n; i++) to[i] = from[i];
  _mm_sfence();
}

static void exchange(size_t n, int streaming) {
  static unsigned long sent;
  for (size_t at = 0; at < n; at += CHUNK) {
    size_t count = smaller(n - at, CHUNK), slot = ++sent % SLOTS;
    if (streaming) copy_past_cache(me->slot[slot], in + at, count);
    else memcpy(me->slot[slot], in + at, count * sizeof *in);
    atomic_store_explicit(&me->ready[slot].seq, sent, memory_order_release);
    await(&peer->ready[slot].seq, sent);
    add(out + at, in + at, peer->slot[slot], count);
  }
}

static void staged(size_t n) { exchange(n, 0); }
static void stream(size_t n) { exchange(n, 1); }

typedef struct { size_t at, count; } Half;
static Half half(int of_rank, size_t n) { return of_rank ? (Half){n / 2, n - n / 2} : (Half){0, n / 2}; }

static void pull(float *to, float *from, size_t n) {
  struct iovec here = {to, n * sizeof *to}, there = {from, n * sizeof *to};
  if (process_vm_readv(peer->pid, &here, 1, &there, 1, 0) < 0) err(1, "process_vm_readv");
}

static void cma(size_t n) {
  static float tile[TILE];
  Half mine = half(rank, n), theirs = half(!rank, n);
  barrier();
  for (size_t at = mine.at, end = at + mine.count; at < end; at += TILE) {
    size_t count = smaller(end - at, TILE);
    pull(tile, peer->in + at, count);
    add(out + at, in + at, tile, count);
  }
  barrier();
  pull(out + theirs.at, peer->out + theirs.at, theirs.count);
  barrier();
}

static void halves(size_t n) {
  Half mine = half(rank, n), theirs = half(!rank, n);
  barrier();
  add(out + mine.at, in + mine.at, peer->in + mine.at, mine.count);
  barrier();
  memcpy(out + theirs.at, peer->out + theirs.at, theirs.count * sizeof *out);
  barrier();
}

static void whole(size_t n) {
  barrier();
  add(out, in, peer->in, n);
  barrier();
}

typedef struct {
  const char *name;
  void (*call)(size_t n);
  int sharing;
} Method;

static const Method methods[] = {
    {"line", line, MAP_PRIVATE}, {"staged", staged, MAP_PRIVATE}, {"stream", stream, MAP_PRIVATE},
    {"cma", cma, MAP_PRIVATE},   {"halves", halves, MAP_SHARED},  {"whole", whole, MAP_SHARED},
};

static void *map(size_t bytes, int sharing) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) err(1, "mapping %zu bytes", bytes);
  return memory;
}

static void bind_to_own_core(void) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) errx(1, "needs two cores");
  for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &cores) && seen++ != rank) CPU_CLR(core, &cores);
  if (sched_setaffinity(0, sizeof cores, &cores)) err(1, "sched_setaffinity");
}

static void run_rank(const Method *method, size_t bytes, int fresh) {
  prctl(PR_SET_PDEATHSIG, SIGKILL); // a rank without its peer would spin for ever
  prctl(PR_SET_PTRACER, getppid()); // Yama otherwise refuses process_vm_readv between siblings
  bind_to_own_core();
  me->pid = getpid(), in = me->in, out = me->out;

  size_t n = bytes / sizeof(float);
  float *master = map(bytes, MAP_PRIVATE);
  for (size_t i = 0; i < n; i++) master[i] = in[i] = value(rank, i), out[i] = -1;
  method->call(n);
  for (size_t i = 0; i < n; i++)
    if (out[i] != value(0, i) + value(1, i)) errx(1, "%s: wrong result at %zu bytes", method->name, bytes);
  double time = microseconds_per_call(&(Trial){method->call, n, in, fresh ? master : NULL});
  if (rank == 0) printf("all_reduce,2,%zu,%.3f\n", bytes, time);
}

static void measure(const Method *method, size_t bytes, int fresh) {
  if (method->call == line && bytes > LINE * sizeof(float)) errx(1, "%zu bytes don't fit a line", bytes);
  Side *sides = map(2 * sizeof *sides, MAP_SHARED);
  for (int r = 0; r < 2; r++) sides[r].in = map(bytes, method->sharing), sides[r].out = map(bytes, method->sharing);
  for (rank = 0; rank < 2; rank++) {
    me = sides + rank, peer = sides + !rank;
    pid_t child = fork();
    if (child < 0) err(1, "fork");
    if (child == 0) run_rank(method, bytes, fresh), exit(0);
  }
  for (int status; wait(&status) > 0;)
    if (status) errx(1, "a rank failed");
  for (int r = 0; r < 2; r++) munmap(sides[r].in, bytes), munmap(sides[r].out, bytes);
  munmap(sides, 2 * sizeof *sides);
}

int main(int argc, char **argv) {
  int fresh = argc == 4 && !strcmp(argv[3], "fresh");
  if (argc != 3 + fresh) errx(2, "usage: floor METHOD BYTES[,...] [fresh]");
  if (argv[2][strspn(argv[2], "0123456789,")]) errx(2, "not a list of byte counts: %s", argv[2]);
  const Method *method = methods, *end = methods + sizeof methods / sizeof *methods;
  while (method < end && strcmp(method->name, argv[1])) method++;
  if (method == end) errx(2, "unknown method: %s", argv[1]);
  for (char *size = argv[2]; *size; size += *size == ',') measure(method, strtoull(size, &size, 10), fresh);
}
