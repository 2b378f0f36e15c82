// InverseRopeQuant: undoes the rotation of the end of each head and quantises to FP8, in one pass.
//
// Compiled in, beside the constants of rope.cuh and the parameters of Quantizer, for which a row is a head:
//   HEADS, THREADS
//   GROUP_HEADS  the heads whose values are contiguous; it divides HEADS
//   PACKED       the scales in one element of the result: 4 for packed exponents, or else 1
//   LONG_HEADS   the heads per lane of inverse_rope_quant_long; it divides HEADS
#include "fp8/quant.cuh"
#include "rotary/rope.cuh"

using Quant = Quantizer<Scale, EXACT, COLUMNS, VEC, OUT_VEC>;

struct Params {
  View<const Data, 2> o;   // [token, head]
  View<Fp8, 3> values;     // [token, group, head within it]
  View<Scale, 3> scales;   // [token, head, block / PACKED]
  Rope rope;
  i64 tokens;
  Pdl pdl;
};

constexpr int FIRST_ROTATED = COLUMNS - ROTARY_DIM;
// STEP consecutive elements are either all rotated or all not. That is a whole run, unless the rotation starts in one.
constexpr int STEP = ROTARY_DIM % LANE_RUN == 0 ? LANE_RUN : 2;

// A lane takes the same share of COUNT heads, which share one read of the table.
template <int COUNT> __device__ void quantize_heads(const Params& p) {
  constexpr int GROUPS = greater(HEADS / COUNT, 1), TEAMS = GROUPS * Quant::ROW_BLOCKS;  // per token
  const u64 team = u64(thread_index()) / BLOCK_LANES;
  const bool live = team / TEAMS < p.tokens;
  const u32 token = live ? team / TEAMS : 0, within_token = team % TEAMS;
  const int block = within_token % Quant::ROW_BLOCKS, first_head = within_token / Quant::ROW_BLOCKS * COUNT;
  begin_kernel(p.pdl);

  Position position = p.rope.position(0, token);
  Share<Data> shares[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) shares[i] = Quant::load_share(p.o.row(token, first_head + i), block);
  if (!p.rope.accepts(position, token, live && within_token == 0 && threadIdx.x % BLOCK_LANES == 0)) position = {};

  // Most heads are much longer than their rotated part, and then the compiler drops the first run's rotation.
  const auto rotates = [&](int element) {
    return (element >= LANE_RUN ? PAIRS > 0 : ROTARY_DIM > BLOCK / 2) && column_of(block, element) >= FIRST_ROTATED;
  };
  Angles<STEP / 2> angles[2 * LANE_RUN / STEP];
#pragma unroll
  for (int e = 0; e < 2 * LANE_RUN; e += STEP)
    if (rotates(e)) angles[e / STEP] = p.rope.angles<STEP / 2>(position, (column_of(block, e) - FIRST_ROTATED) / 2);

#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    Share<float> values = widen<float>(shares[i]);
#pragma unroll
    for (int e = 0; e < 2 * LANE_RUN; e += STEP)
      if (rotates(e)) rotate_interleaved(values.element + e, angles[e / STEP]);
    const int head = first_head + i, group = GROUP_HEADS < HEADS ? head / GROUP_HEADS : 0;
    Scale* scale = p.scales.row(token, head, block / PACKED) + block % PACKED;
    Quant::quantize_block(values, live, p.values.row(token, group, head - group * GROUP_HEADS), block, scale);
  }
}

// Two kernels in one module, for the reason given in rotary.cu.
extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    inverse_rope_quant_short(const __grid_constant__ Params p) {
  quantize_heads<1>(p);
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    inverse_rope_quant_long(const __grid_constant__ Params p) {
  quantize_heads<LONG_HEADS>(p);
}
