// How a tile of a scan learns the total of all tiles before it.
//
// The tiles are the leaves of a fixed tree with 32 children to a node. A tile posts its total, and
// the last tile under a node posts the node's. What precedes a tile is then its elder siblings and
// those of its ancestors: one read for each lane at each level. No tile waits for another's
// prefix, and which values are combined in which order never depends on timing.
#pragma once
#include "scratch.cuh"

struct Ticket {
  u32 tile;
  // Marks what this launch posts, so that the tree needs no clearing.
  u32 tag;
};

// Tiles go to blocks in the order in which these start, so a tile waits only for running ones.
// One thread of each block calls this.
INLINE Ticket draw_ticket(Scratch *scratch) {
  u64 drawn = atomicAdd(&scratch->tickets, 1ull);
  Ticket ticket = {u32(drawn), u32(drawn >> 32) + 1};
  if (ticket.tile == gridDim.x - 1) store_relaxed(&scratch->tickets, u64(ticket.tag) << 32);
  return ticket;
}

// Tags wrap, so a few times in their cycle a block marks all old words as the previous launch's.
INLINE void renew_old_tags(Scratch *scratch, Ticket ticket) {
  if (ticket.tile != 0 || ticket.tag % (1u << 30) != 0) return;
#pragma unroll 1
  for (int i = threadIdx.x; i < TREE_WORDS; i += blockDim.x) {
    u64 *word = &scratch->tree[i], seen = load_relaxed(word);
    if (seen >> 32 != ticket.tag) atomicCAS(word, seen, u64(ticket.tag - 1) << 32);
  }
}

// A posted value. Each 32 bits of it travel with the tag in one word, so no fence is needed.
template <class T> struct Tagged {
  Array<u64, WORDS_OF<T>> words;

  static INLINE Tagged of(T value, u32 tag) {
    Words<T> pieces = recast<Words<T>>(value);
    Tagged post;
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) post.words[i] = u64(tag) << 32 | pieces[i];
    return post;
  }
  INLINE void write(u64 *node) const {
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) store_relaxed(node + i, words[i]);
  }
  INLINE void read(const u64 *node) {
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) words[i] = load_relaxed(node + i);
  }
  INLINE bool has(u32 tag) const {
    bool all = true;
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) all &= words[i] >> 32 == tag;
    return all;
  }
  INLINE T value() const {
    Words<T> pieces;
    UNROLL for (int i = 0; i < WORDS_OF<T>; i++) pieces[i] = u32(words[i]);
    return recast<T>(pieces);
  }
};

// Posts a tile's total, and returns that of the tiles before it. One whole warp calls this.
template <class Op, class T> INLINE T look_back(u64 *tree, Ticket ticket, T total) {
  Lanes warp = Lanes::whole_warp();
  auto elders = [&](int level) { return int(ticket.tile >> 5 * level) % WARP; };
  auto sibling = [&](int level, int index) {
    int first = level == 0 ? 0 : level == 1 ? SCAN_TILES : SCAN_TILES + SCAN_TILES / WARP;
    return tree + (first + int(ticket.tile >> 5 * level) - elders(level) + index) * NODE_WORDS;
  };

  // A lane with no elder to wait for starts with its answer.
  Array<Tagged<T>, LEVELS> posts;
  UNROLL for (int level = 0; level < LEVELS; level++) {
    posts[level] = Tagged<T>::of(Op::neutral(), lane() < elders(level) ? ~ticket.tag : ticket.tag);
  }

  T before = Op::neutral();
  bool completes_node = true;
  UNROLL for (int level = 0; level < LEVELS; level++) {
    if (completes_node && lane() == 0) {
      Tagged<T>::of(Op::combine(before, total), ticket.tag).write(sibling(level, elders(level)));
    }
    completes_node &= elders(level) == WARP - 1;
    while (warp.any(!posts[level].has(ticket.tag))) {
      // The higher levels are asked in the same round trip.
      UNROLL for (int asked = level; asked < LEVELS; asked++) {
        if (!posts[asked].has(ticket.tag)) posts[asked].read(sibling(asked, lane()));
      }
    }
    before = Op::combine(warp.reduce<Op>(posts[level].value()), before);
  }
  return before;
}
