// Device-wide reduce in one launch. Blocks take tiles in turn, and the last block to finish
// reduces the blocks' totals in a fixed order.
#include "block.cuh"
#include "operators.cuh"
#include "scratch.cuh"
#include "vector.cuh"

using Op = OPERATOR<FORMAT, true>;
using Element = Op::Element;
using Partial = Op::Partial;

constexpr int PACK = VECTOR / sizeof(Element);
constexpr int TILE_BYTES = REDUCE_THREADS * REDUCE_VECTORS * VECTOR;

// A thread reduces the same elements in the same order whichever way it loads them, so the result
// doesn't depend on the input's alignment.
template <class Load> INLINE Partial reduce_whole(const Params &params, u64 offset, Load load) {
  Array<Vector, REDUCE_VECTORS> vectors;
  UNROLL for (int row = 0; row < REDUCE_VECTORS; row++) {
    vectors[row] = load(params.input + offset + row * REDUCE_THREADS * VECTOR);
  }
  auto elements = recast<Array<Element, REDUCE_VECTORS * PACK>>(vectors);
  Partial total = Op::neutral();
  UNROLL for (int i = 0; i < REDUCE_VECTORS * PACK; i++) {
    total = Op::combine(total, Op::start(elements[i], params.factor));
  }
  return total;
}

INLINE Partial reduce_ragged(const Params &params, u64 offset) {
  Partial total = Op::neutral();
#pragma unroll(PACK <= 4 ? REDUCE_VECTORS : 1)
  for (int row = 0; row < REDUCE_VECTORS; row++) {
    u64 first = offset / sizeof(Element) + row * REDUCE_THREADS * PACK;
    UNROLL for (int i = 0; i < PACK; i++) {
      // Loading the last element again spares a branch, so that the loads overlap.
      Element x = ((const Element *)params.input)[min(first + i, params.count - 1)];
      if (first + i < params.count) total = Op::combine(total, Op::start(x, params.factor));
    }
  }
  return total;
}

INLINE Partial reduce_own_tiles(const Params &params) {
  u64 bytes = params.count * sizeof(Element), stride = u64(gridDim.x) * TILE_BYTES;
  u64 tile = u64(blockIdx.x) * TILE_BYTES, own = threadIdx.x * VECTOR;
  Partial total = Op::neutral();
  auto whole_tiles = [&](int margin, auto load) {
#pragma unroll 1
    for (; tile + TILE_BYTES + margin <= bytes; tile += stride) {
      total = Op::combine(total, reduce_whole(params, tile + own, load));
    }
  };
  if (misalignment(params.input) == 0) whole_tiles(0, [](auto at) { return load_aligned(at); });
  else whole_tiles(VECTOR, [](auto at) { return load_misaligned(at); });
#pragma unroll 1
  for (; tile < bytes; tile += stride) total = Op::combine(total, reduce_ragged(params, tile + own));
  return total;
}

// Leaves this block's total, and says whether all the others have left theirs.
INLINE bool finishes_last(Scratch *scratch, Partial total) {
  bool last = false;
  if (threadIdx.x == 0) {
    scratch->block_totals[blockIdx.x] = recast<Cell>(total);
    // Publishes that total and acquires the others. The last block wraps the count to zero.
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(&scratch->finished), "r"(gridDim.x - 1) : "memory");
    last = earlier == gridDim.x - 1;
  }
  return __syncthreads_or(last);
}

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS) reduce(const Params params) {
  Partial total = block_scan<Op, REDUCE_THREADS>(reduce_own_tiles(params)).total;
  if (gridDim.x > 1) {
    if (!finishes_last(params.scratch, total)) return;
    total = Op::neutral();
    UNROLL for (u32 first = 0; first < REDUCE_BLOCKS; first += REDUCE_THREADS) {
      u32 block = first + threadIdx.x;
      const Cell &cell = params.scratch->block_totals[block];
      total = Op::combine(total, block < gridDim.x ? recast<Partial>(Cell(cell)) : Op::neutral());
    }
    total = block_scan<Op, REDUCE_THREADS>(total).total;
  }
  if (threadIdx.x == 0) {
    *(Element *)params.output =
        params.count == 0 ? Element(params.identity) : Op::finish(Op::canonical(total), params.count);
  }
}
