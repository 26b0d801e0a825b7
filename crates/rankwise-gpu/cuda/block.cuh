// A scan across the threads of a block.
#pragma once
#include "warp.cuh"

template <class T> struct BlockScan {
  // Of the threads before this one, and of all threads.
  T before, total;
};

// All THREADS threads call this, and the last warp may be partial. A barrier must come between
// two calls.
template <class Op, int THREADS, class T> INLINE BlockScan<T> block_scan(T value) {
  constexpr int WARPS = (THREADS + WARP - 1) / WARP;
  constexpr int WIDTH = WARPS <= 4 ? 4 : WARPS <= 8 ? 8 : WARPS <= 16 ? 16 : 32;
  __shared__ T warp_totals[WARPS];

  Lanes lanes = Lanes::present(THREADS);
  T inclusive = lanes.scan<Op>(value);
  T within_warp = lanes.from_below(1, inclusive);
  if (lane() == 0) within_warp = Op::neutral();
  if (lane() == lanes.count - 1) warp_totals[warp_index()] = inclusive;
  __syncthreads();

  if (lanes.count < WARPS) {
    // Too few lanes to take a warp's total each.
    T earlier = Op::neutral();
    for (int warp = 0; warp < WARPS - 1; warp++) earlier = Op::combine(earlier, warp_totals[warp]);
    return {Op::combine(earlier, within_warp), Op::combine(earlier, warp_totals[WARPS - 1])};
  }
  // Each warp scans the totals for itself, which saves a second barrier.
  T totals = lanes.scan<Op, WIDTH>(lane() < WARPS ? warp_totals[lane()] : Op::neutral());
  T earlier = lanes.from(max(warp_index() - 1, 0), totals);
  if (warp_index() == 0) earlier = Op::neutral();
  return {Op::combine(earlier, within_warp), lanes.from(WARPS - 1, totals)};
}
