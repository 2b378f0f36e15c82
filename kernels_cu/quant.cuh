// Quantisation of blocks of 128 to FP8, in registers.
//
// Eight lanes share a block, each with one run of 8 elements from either half of it. That makes every access of those
// lanes one contiguous piece, and the search for the largest magnitude three shuffles.
//
// Compiled in:
//   Data       the element type of the input
//   Scale      float, or u8 for an exponent
//   EXACT      whether a scale is amax / 448, or the next power of two
//   COLUMNS    the length of a row
//   VEC, OUT_VEC   elements per load and per store; each divides 8 and COLUMNS
#pragma once
#include "scales.cuh"

constexpr int BLOCK_LANES = 8, RUN = 8;
constexpr int ROW_BLOCKS = ceil_div(COLUMNS, BLOCK);

template <class T> using Share = Vec<T, 2 * RUN>;  // a lane's part of a block

// The column of element i of this lane's share.
__device__ inline int column_of(int block, int i) {
  return block * BLOCK + i / RUN * (BLOCK / 2) + threadIdx.x % BLOCK_LANES * RUN + i % RUN;
}

__device__ inline bool in_row(int column) { return COLUMNS % BLOCK == 0 || column < COLUMNS; }

// Zeros past the end of the row.
__device__ inline Share<Data> load_share(const Data* row, int block) {
  Vec<Vec<Data, VEC>, 2 * RUN / VEC> pieces{};
#pragma unroll
  for (int i = 0; i < 2 * RUN; i += VEC)
    if (in_row(column_of(block, i))) pieces[i / VEC] = load<VEC>(row + column_of(block, i));
  return bit_cast<Share<Data>>(pieces);
}

// The largest finite magnitude. Infinities become NaN, which fmaxf skips and the conversion to FP8 keeps.
__device__ inline float finite_max(Share<float>& values) {
  const auto scan = [&] {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 2 * RUN; ++i) most = fmaxf(most, fabsf(values[i]));
    return most;
  };
  const float most = scan();
  if (most < infinity()) return most;
#pragma unroll
  for (int i = 0; i < 2 * RUN; ++i)
    if (fabsf(values[i]) == infinity()) values[i] = not_a_number();
  return scan();
}

template <int LANES> __device__ float lanes_max(float value) {
  return reduce_lanes<LANES>(value, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float scale_for(float amax) {
  amax = fmaxf(amax, 1e-10f);
  if (EXACT) return __fdiv_rn(amax, FP8_MAX);
  // 448 is 1.75 * 2^8. A mantissa above 1.75 carries into the exponent here, and so rounds the scale up.
  return bit_cast<float>((((bit_cast<u32>(amax) + 0x1fffff) >> 23) - 8) << 23);
}

__device__ inline Scale encode(float scale) { return is_same<Scale, float> ? scale : bit_cast<u32>(scale) >> 23; }

__device__ inline void store_share(Fp8* row, int block, Share<float> values, float scale) {
  // A power of two has an exact reciprocal. Any other scale needs a true division to match NumPy.
  const float reciprocal = bit_cast<float>((254u << 23) - bit_cast<u32>(scale));
#pragma unroll
  for (int i = 0; i < 2 * RUN; ++i) values[i] = EXACT ? __fdiv_rn(values[i], scale) : values[i] * reciprocal;
  const auto pieces = bit_cast<Vec<Vec<Fp8, OUT_VEC>, 2 * RUN / OUT_VEC>>(narrow<Fp8>(values));
  // Kept in the cache, for the einsum that usually follows.
#pragma unroll
  for (int i = 0; i < 2 * RUN; i += OUT_VEC)
    if (in_row(column_of(block, i))) store<OUT_VEC, true>(row + column_of(block, i), pieces[i / OUT_VEC]);
}

// Quantises one (1, 128) block. The whole warp has to call it; lanes that have no block are not `live`.
__device__ inline void quantize_block(Share<float> values, bool live, Fp8* row, int block, Scale* scale_out) {
  const float scale = scale_for(lanes_max<BLOCK_LANES>(finite_max(values)));
  if (!live) return;
  store_share(row, block, values, scale);
  if (threadIdx.x % BLOCK_LANES == 0) *scale_out = encode(scale);
}
