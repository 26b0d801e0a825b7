// The memory through which the blocks of one launch talk. It starts as zeros, and each launch
// leaves it ready for the next, so a call needs no second launch and a graph can be replayed.
#pragma once
#include "warp.cuh"

// Holds any partial.
using Cell = Array<u64, 2>;

// The scan's tree: each level has a node for every 32 of the level below.
constexpr int LEVELS = 3;
constexpr int NODES = SCAN_TILES + SCAN_TILES / WARP + SCAN_TILES / WARP / WARP;
// Each node has a 32-byte sector to itself. Sharing one slows the posts behind others' polls.
constexpr int NODE_WORDS = WORDS_OF<Cell>;
constexpr int TREE_WORDS = NODES * NODE_WORDS;
static_assert(SCAN_TILES == WARP * WARP * WARP);

struct Scratch {
  // The high half counts the scans so far, and the low half the tiles that this one has begun.
  u64 tickets;
  // How many blocks of this reduce are done.
  u32 finished;
  // What a launch of a long scan hands to the next, in turns.
  alignas(128) Cell carries[2];
  alignas(128) Cell block_totals[REDUCE_BLOCKS];
  alignas(128) u64 tree[TREE_WORDS];
};
static_assert(sizeof(Scratch) <= SCRATCH_BYTES);

// The parameter of a reduce or a scan.
struct Params {
  const u8 *input;
  u8 *output;
  // The elements of this launch, and of the same call's launches before it.
  u64 count, preceding;
  Scratch *scratch;
  double factor;
  u64 identity;
};

// These see and are seen by all blocks.
INLINE u64 load_relaxed(const u64 *address) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

INLINE void store_relaxed(u64 *address, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(address), "l"(word) : "memory");
}
