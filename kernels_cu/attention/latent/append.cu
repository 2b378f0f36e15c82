// LatentAppend: stores each token's row in its slot of a latent cache, in any of the formats.
//
// Eight lanes take 128 elements of a row, as in quant.cuh. Each lane has 8 elements of the first 64 and 8 of the last.
//
// Compiled in, beside the constants of format.cuh:
//   VEC, OUT_VEC   the elements per load from the new rows, and per store to the cache
//   GIVEN_SIZE     the elements of a new row. Zeros follow them, up to HEAD_SIZE
//   VLLM_SCALES    a scale for 128 elements is at least 2^-13, as in vLLM
//   PAGE_SIZE, THREADS
#include "attention/latent/format.cuh"
#include "cache/slots.cuh"
#include "fp8/quant.cuh"

struct Params {
  Pair<1> rows;
  View<u8, 2> first, second;  // [page, row]
  Slots slots;
  StaticScale scale;
  Pdl pdl;
};

using Run = Vec<Data, LANE_RUN>;
using Blocks = Quantizer<float, false, HEAD_SIZE, VEC, OUT_VEC>;

// The scales of a lane's two runs. The whole warp has to call it.
__device__ inline Vec<float, 2> scales_of(Vec<float, LANE_RUN> (&values)[2]) {
  const float low = finite_max(values[0]), high = finite_max(values[1]);
  if (SCALE_BLOCK == 64)
    return {Blocks::scale_for(lanes_max<BLOCK_LANES>(low)), Blocks::scale_for(lanes_max<BLOCK_LANES>(high))};
  const float scale = Blocks::scale_for(lanes_max<BLOCK_LANES>(fmaxf(low, high)));
  const float floored = VLLM_SCALES ? fmaxf(scale, 0x1p-13f) : scale;
  return {floored, floored};
}

__device__ inline void store_scaled(u8* first, u8* second, int block, const Run (&runs)[2], bool stores) {
  Vec<float, LANE_RUN> values[2] = {widen<float>(runs[0]), widen<float>(runs[1])};
  const Vec<float, 2> scales = scales_of(values);
  if (!stores) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = column_of(block, half * LANE_RUN);
    for (int i = 0; i < LANE_RUN; ++i) values[half][i] *= reciprocal_of_power(scales[half]);
    if (column < CODES) store<8, true>(reinterpret_cast<Fp8*>(first) + column, narrow<Fp8>(values[half]));
    else if (column < HEAD_SIZE)
      store<8, true>(reinterpret_cast<Data*>(first + TAIL_OFFSET) + (column - CODES), runs[half]);
  }
  if (threadIdx.x % BLOCK_LANES > 0 || block * BLOCK >= CODES) return;
  const auto exponent = [&](int half) {
    return block * BLOCK + half * 64 < CODES ? bit_cast<u32>(scales[half]) >> 23 : 0;
  };
  if (SCALE_BLOCK == 64) reinterpret_cast<u16*>(second)[block] = exponent(0) | exponent(1) << 8;
  else reinterpret_cast<float*>(second)[block] = scales[0];
}

__device__ inline void store_unscaled(u8* row, int block, const Run (&runs)[2], float scale) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (const int column = column_of(block, half * LANE_RUN); column < HEAD_SIZE) {
      if constexpr (IS_PLAIN) store<OUT_VEC, true>(reinterpret_cast<Data*>(row) + column, runs[half]);
      else store<OUT_VEC, true>(reinterpret_cast<Fp8*>(row) + column, quantize(runs[half], scale));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) latent_append(const __grid_constant__ Params p) {
  const u64 index = u64(thread_index()) / BLOCK_LANES;
  const i64 token = index / Blocks::ROW_BLOCKS;
  const int block = index % Blocks::ROW_BLOCKS;
  begin_kernel(p.pdl);

  // The data does not depend on the slot, so all loads go out together.
  const i64 slot = p.slots.of(token);
  const PairRow row{p.rows.latent.row(token), p.rows.rotary.row(token)};
  Run runs[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half)
    if (const int column = column_of(block, half * LANE_RUN); token < p.slots.count && column < GIVEN_SIZE)
      runs[half] = load<LANE_RUN, VEC>(row.at(column));
  const float scale = IS_PLAIN || SCALE_BLOCK ? 1 : p.scale.checked(0);

  const bool stores = p.slots.accepts(slot, token, column_of(block, 0) == 0) && slot >= 0 && is_usable(scale);
  const u64 page = stores ? u64(slot) / PAGE_SIZE : 0, place = u64(slot) % PAGE_SIZE;
  u8* first = p.first.row(page, place);
  if constexpr (SCALE_BLOCK > 0) store_scaled(first, p.second.row(page, place), block, runs, stores);
  else if (stores) store_unscaled(first, block, runs, scale);
}
