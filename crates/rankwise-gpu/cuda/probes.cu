// For the tests: kernels that run one primitive each, and some that make the classic mistakes.
#include "block.cuh"
#include "look_back.cuh"
#include "stage.cuh"

struct Probe {
  const u64 *input;
  u64 *output;
  u64 argument;
};

// Composes maps x -> ax + b, with a in the high half. It is associative but not commutative, so a
// value that is missed, repeated or out of order shows.
struct Compose {
  static INLINE u64 neutral() { return 1ull << 32; }
  static INLINE u64 combine(u64 first, u64 then) {
    u32 a = then >> 32;
    return u64(a * u32(first >> 32)) << 32 | (a * u32(first) + u32(then));
  }
};

#define PROBE(name) extern "C" __global__ void name(const Probe probe)

constexpr int LANE_OUTPUTS = 10;

INLINE void try_lanes(const Probe &probe, Lanes lanes) {
  u64 value = probe.input[threadIdx.x], *output = probe.output + threadIdx.x * LANE_OUTPUTS;
  output[0] = lanes.mask();
  // synccheck examines the mask of a barrier, but not that of a shuffle.
  lanes.sync();
  output[1] = lanes.any(value % 16 == 0);
  output[2] = lanes.from(lanes.count - 1 - lane(), value);
  output[3] = lanes.reduce<Compose>(value);
  output[4] = lanes.scan<Compose, 1>(value);
  output[5] = lanes.scan<Compose, 2>(value);
  output[6] = lanes.scan<Compose, 4>(value);
  output[7] = lanes.scan<Compose, 8>(value);
  output[8] = lanes.scan<Compose, 16>(value);
  output[9] = lanes.scan<Compose, 32>(value);
}

PROBE(present_lanes) { try_lanes(probe, Lanes::present(blockDim.x)); }

// The other lanes wait at the barrier, so a mask that named them would never be met.
PROBE(first_lanes) {
  if (lane() < probe.argument) try_lanes(probe, Lanes{int(probe.argument)});
  __syncthreads();
}

// The mistake: the mask leaves out a lane that calls.
PROBE(wrong_mask) {
  __shared__ u64 values[WARP];
  values[lane()] = probe.input[lane()];
  Lanes{int(probe.argument)}.sync();
  probe.output[lane()] = values[WARP - 1 - lane()];
}

template <int... THREADS> INLINE void try_block_scan(const Probe &probe) {
  BlockScan<u64> scan = {};
  u64 value = probe.input[threadIdx.x];
  ((blockDim.x == THREADS ? scan = block_scan<Compose, THREADS>(value) : scan), ...);
  probe.output[2 * threadIdx.x] = scan.before;
  probe.output[2 * threadIdx.x + 1] = scan.total;
}

extern "C" __global__ void __launch_bounds__(1024) block_scans(const Probe probe) {
  try_block_scan<1, 31, 32, 33, 100, 161, 256, 512, 1000, 1024>(probe);
}

// A block of one warp for each tile. The argument is the scratch.
PROBE(look_backs) {
  Scratch *scratch = (Scratch *)probe.argument;
  Ticket ticket = Lanes::whole_warp().from(0, lane() == 0 ? draw_ticket(scratch) : Ticket{});
  u64 before = look_back<Compose>(scratch->tree, ticket, probe.input[ticket.tile]);
  if (lane() == ticket.tile % WARP) probe.output[ticket.tile] = before;
}

// Copies a row. The argument's two low bytes are the offsets of the input and the output.
PROBE(misaligned_row) {
  Vector own = load_misaligned((const u8 *)probe.input + u8(probe.argument) + lane() * VECTOR);
  store_misaligned_row<1>((u8 *)probe.output + u8(probe.argument >> 8), {own});
}

struct Unpadded {
  static constexpr int SLOTS = WARP * SCAN_VECTORS;
  static INLINE int slot(u32 vector) { return vector; }
};

// The mistake: the textbook's padding, of one item in 32, suits words but not vectors.
struct PaddedLikeWords {
  static constexpr int SLOTS = (WARP + 1) * SCAN_VECTORS;
  static INLINE int slot(u32 vector) { return vector + vector / WARP; }
};

// Passes data through a stage, and has each lane stamp its run. Then lists the slots of the
// accesses to rows and to runs.
template <class Layout> INLINE void try_stage(const Probe &probe) {
  using Tried = Stage<u8, SCAN_VECTORS, Layout>;
  __shared__ __align__(128) Tried stage;
  u64 *slots = probe.output + Tried::BYTES / sizeof(u64);
  stage.load((const u8 *)probe.input, Tried::BYTES);
  UNROLL for (int i = 0; i < SCAN_VECTORS; i++) {
    Vector v = stage.in_run(i);
    stage.in_run(i) = {v.x ^ lane(), v.y ^ i, ~v.z, ~v.w};
    slots[i * WARP + lane()] = &stage.in_row(i) - stage.slots;
    slots[(SCAN_VECTORS + i) * WARP + lane()] = &stage.in_run(i) - stage.slots;
  }
  stage.store((u8 *)probe.output, Tried::BYTES);
}

PROBE(stage_swizzled) { try_stage<Swizzled<SCAN_VECTORS>>(probe); }
PROBE(stage_unpadded) { try_stage<Unpadded>(probe); }
PROBE(stage_padded_like_words) { try_stage<PaddedLikeWords>(probe); }
