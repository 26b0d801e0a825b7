// Device-wide scan in a single pass. A block scans one tile, and looks back for the rest.
#include "block.cuh"
#include "look_back.cuh"
#include "operators.cuh"
#include "stage.cuh"

using Op = OPERATOR<FORMAT, true>;
using Element = Op::Element;
using Partial = Op::Partial;

constexpr int PACK = VECTOR / sizeof(Element);
using Pack = Array<Element, PACK>;
using WarpStage = Stage<Element, SCAN_VECTORS>;
constexpr int TILE_BYTES = SCAN_THREADS * SCAN_VECTORS * VECTOR;

// Asks the L2 cache for a tile. A block that waits for its prefix has no loads in flight, and
// this keeps memory busy meanwhile.
INLINE void prefetch(const Params &params, u64 tile) {
#if __CUDA_ARCH__ >= 900
  if ((tile + 1) * TILE_BYTES > params.count * sizeof(Element)) return;
  const u8 *start = params.input - misalignment(params.input) + tile * TILE_BYTES;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(start), "n"(TILE_BYTES));
#endif
}

// The total of all that precedes this tile, earlier launches included. One whole warp calls this.
INLINE Partial tile_prefix(const Params &params, Ticket ticket, Partial total) {
  Partial prefix = look_back<Op>(params.scratch->tree, ticket, total);
  u64 launch = params.preceding * sizeof(Element) / (u64(TILE_BYTES) * SCAN_TILES);
  Cell *carries = params.scratch->carries;
  if (launch > 0) prefix = Op::combine(recast<Partial>(carries[launch % 2]), prefix);
  if (ticket.tile == SCAN_TILES - 1 && lane() == 0) {
    carries[(launch + 1) % 2] = recast<Cell>(Op::combine(prefix, total));
  }
  return prefix;
}

template <bool INCLUSIVE> INLINE void scan(const Params &params) {
  __shared__ __align__(128) WarpStage stages[SCAN_THREADS / WARP];
  __shared__ Ticket drawn;
  __shared__ Partial prefix;

  if (threadIdx.x == 0) {
    if (blockIdx.x < SCAN_AHEAD) prefetch(params, blockIdx.x);
    drawn = draw_ticket(params.scratch);
    prefetch(params, drawn.tile + SCAN_AHEAD);
  }
  __syncthreads();
  Ticket ticket = drawn;
  renew_old_tags(params.scratch, ticket);

  WarpStage &stage = stages[warp_index()];
  i64 offset = i64(ticket.tile) * TILE_BYTES + warp_index() * WarpStage::BYTES;
  i64 available = i64(params.count * sizeof(Element)) - offset;
  // What lies past the end is unspecified, but it affects only what lies further past.
  stage.load(params.input + offset, available);

  Partial own = Op::neutral();
#pragma unroll 4
  for (int vector = 0; vector < SCAN_VECTORS; vector++) {
    Pack pack = recast<Pack>(Vector(stage.in_run(vector)));
    UNROLL for (int i = 0; i < PACK; i++) own = Op::combine(own, Op::start(pack[i], params.factor));
  }
  BlockScan<Partial> block = block_scan<Op, SCAN_THREADS>(own);
  if (warp_index() == 0) {
    Partial found = tile_prefix(params, ticket, block.total);
    if (lane() == 0) prefix = found;
  }
  __syncthreads();

  Partial running = Op::combine(prefix, block.before);
  u64 position = params.preceding + offset / sizeof(Element) + lane() * SCAN_VECTORS * PACK;
#pragma unroll 2
  for (int vector = 0; vector < SCAN_VECTORS; vector++) {
    Pack pack = recast<Pack>(Vector(stage.in_run(vector)));
    UNROLL for (int i = 0; i < PACK; i++, position++) {
      Partial next = Op::combine(running, Op::start(pack[i], params.factor));
      u64 contributions = INCLUSIVE ? position + 1 : max(position, 1ull);
      pack[i] = Op::finish(Op::canonical(INCLUSIVE ? next : running), contributions);
      running = next;
    }
    stage.in_run(vector) = recast<Vector>(pack);
  }
  if (!INCLUSIVE && params.preceding == 0 && offset == 0 && lane() == 0) {
    *(Element *)&stage.in_run(0) = Element(params.identity);
  }
  stage.store(params.output + offset, available);
}

// The blocks that a multiprocessor's shared memory holds. Registers must not allow fewer, though
// wide partials would spill.
constexpr int RESIDENT = __CUDA_ARCH__ < 800 || sizeof(Partial) > 8 ? 2 : 192 * 1024 / TILE_BYTES;

#define SCAN(name, INCLUSIVE)                                                                      \
  extern "C" __global__ void __launch_bounds__(SCAN_THREADS, RESIDENT) name(const Params params) {       \
    scan<INCLUSIVE>(params);                                                                          \
  }

SCAN(scan_inclusive, true)
SCAN(scan_exclusive, false)
