// A warp's part of a tile, held in shared memory. It comes and goes in rows, in which neighbouring
// lanes touch neighbouring vectors. In between, each lane works on a run of vectors of its own.
#pragma once
#include "vector.cuh"

// Shared memory serves 16-byte accesses eight lanes at a time, from eight groups of four banks.
// Eight runs would all start in the same group, so each permutes its vectors in a way of its own.
// Padding would part them too, but it splits the 128-byte lines that asynchronous copies write.
template <int RUN> struct Swizzled {
  static_assert(RUN % 8 == 0, "the permutation must stay within a run");
  static constexpr int SLOTS = WARP * RUN;
  static INLINE int slot(u32 vector) { return vector ^ (vector / RUN % 8); }
};

// Copies without passing through registers, where the GPU can.
INLINE void begin_copy(Vector *shared, const u8 *global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               : : "r"(u32(__cvta_generic_to_shared(shared))), "l"(global) : "memory");
#else
  *shared = load_aligned(global);
#endif
}

INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" : : : "memory");
#endif
}

template <class Element, int RUN, class Layout = Swizzled<RUN>> struct Stage {
  static constexpr int BYTES = RUN * ROW<1>;
  Vector slots[Layout::SLOTS];

  INLINE Vector &in_run(int index) { return slots[Layout::slot(lane() * RUN + index)]; }
  INLINE Vector &in_row(int row) { return slots[Layout::slot(row * WARP + lane())]; }

  // `available` bytes from `from` may be read. If they are too few, the rest is unspecified.
  // Afterwards a lane may touch only its own run.
  INLINE void load(const u8 *from, i64 available) {
    int offset = misalignment(from);
    // Misaligned rows are read as the aligned vectors that they overlap.
    int rows = whole_rows(offset == 0 ? available : available - VECTOR);
    const u8 *own = from + lane() * VECTOR;
    if (offset == 0 || rows == RUN) {
      UNROLL for (int row = 0; row < RUN; row++) {
        if (row < rows) begin_copy(&in_row(row), own - offset + row * ROW<1>);
      }
    } else {
#pragma unroll 1
      for (int row = 0; row < rows; row++) in_row(row) = load_misaligned(own + row * ROW<1>);
    }
    each_element_after(rows, available, [&](Element &staged, int index) {
      staged = ((const Element *)from)[index];
    });
    bool must_shift = offset != 0 && rows == RUN;
    Vector beyond = must_shift ? load_aligned(from - offset + BYTES) : Vector{};
    await_copies();
    Lanes::whole_warp().sync();
    if (must_shift) shift_down(offset, beyond);
  }

  INLINE void store(u8 *to, i64 available) {
    Lanes::whole_warp().sync();
    int rows = whole_rows(available);
    if (misalignment(to) == 0) {
      UNROLL for (int row = 0; row < RUN; row++) {
        if (row < rows) store_aligned_row<1, true>(to + row * ROW<1>, {in_row(row)});
      }
    } else {
#pragma unroll 2
      for (int row = 0; row < rows; row++) {
        store_misaligned_row<1, true>(to + row * ROW<1>, {in_row(row)});
      }
    }
    each_element_after(rows, available, [&](Element &staged, int index) {
      ((Element *)to)[index] = staged;
    });
  }

private:
  // Drops the first `offset` bytes, and fills up from the vector `beyond` the stage.
  INLINE void shift_down(int offset, Vector beyond) {
    Vector low = in_run(0), above = Lanes::whole_warp().from((lane() + 1) % WARP, low);
    if (lane() == WARP - 1) above = beyond;
    UNROLL for (int i = 0; i < RUN; i++) {
      Vector high = i + 1 < RUN ? in_run(i + 1) : above;
      in_run(i) = window(low, high, offset);
      low = high;
    }
  }

  static INLINE int clamped(i64 bytes) { return max(0ll, min(bytes, i64(BYTES))); }
  static INLINE int whole_rows(i64 bytes) { return clamped(bytes) / ROW<1>; }

  template <class Visit> INLINE void each_element_after(int rows, i64 available, Visit visit) {
    constexpr int PACK = VECTOR / sizeof(Element);
    int end = clamped(available) / sizeof(Element);
#pragma unroll 4
    for (int index = rows * WARP * PACK + lane(); index < end; index += WARP) {
      visit(((Element *)&slots[Layout::slot(index / PACK)])[index % PACK], index);
    }
  }
};
