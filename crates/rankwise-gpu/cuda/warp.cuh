// Votes, shuffles and scans among the lanes of a warp.
#pragma once
#include "base.cuh"

constexpr int WARP = 32;

INLINE int lane() { return threadIdx.x % WARP; }
INLINE int warp_index() { return threadIdx.x / WARP; }

// The first `count` lanes of a warp. All of them must make each call, and no other lane may. Every
// `_sync` intrinsic is here, so that its mask always comes from that count.
struct Lanes {
  int count;

  static INLINE Lanes whole_warp() { return {WARP}; }
  // Those of this warp that exist in a block of `threads`, whose last warp may be partial.
  static INLINE Lanes present(int threads) {
    return {threads % WARP == 0 ? WARP : min(WARP, threads - WARP * warp_index())};
  }

  INLINE u32 mask() const { return ~0u >> (WARP - count); }
  INLINE void sync() const { __syncwarp(mask()); }
  INLINE bool any(bool vote) const { return __any_sync(mask(), vote); }

  // The value of lane `source`, which must be one of these lanes.
  template <class T> INLINE T from(int source, T value) const {
    Words<T> words = recast<Words<T>>(value);
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) words[i] = __shfl_sync(mask(), words[i], source);
    return recast<T>(words);
  }

  // The value `distance` lanes lower in the same segment of WIDTH lanes, or else the lane's own.
  template <int WIDTH = WARP, class T> INLINE T from_below(int distance, T value) const {
    Words<T> words = recast<Words<T>>(value);
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) {
      words[i] = __shfl_up_sync(mask(), words[i], distance, WIDTH);
    }
    return recast<T>(words);
  }

  // An inclusive scan of each segment of WIDTH lanes, which is a power of two.
  template <class Op, int WIDTH = WARP, class T> INLINE T scan(T value) const {
    UNROLL for (int distance = 1; distance < WIDTH; distance *= 2) {
      T below = from_below<WIDTH>(distance, value);
      if (lane() % WIDTH >= distance) value = Op::combine(below, value);
    }
    return value;
  }

  // All lanes get the same bits.
  template <class Op, class T> INLINE T reduce(T value) const {
    return from(count - 1, scan<Op>(value));
  }
};
