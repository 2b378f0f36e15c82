// Quantisation of blocks of 128 to FP8, in registers.
//
// Eight lanes share a block, each with one run of 8 elements from either half of it. That makes every access of those
// lanes one contiguous piece, and the search for the largest magnitude three shuffles.
#pragma once
#include "fp8/scales.cuh"

constexpr int BLOCK_LANES = 8, LANE_RUN = 8;

template <class T> using Share = Vec<T, 2 * LANE_RUN>;  // a lane's part of a block

// The column of element i of this lane's share.
__device__ inline int column_of(int block, int i) {
  return block * BLOCK + i / LANE_RUN * (BLOCK / 2) + threadIdx.x % BLOCK_LANES * LANE_RUN + i % LANE_RUN;
}

// The largest finite magnitude. Infinities become NaN, which fmaxf skips and the conversion to FP8 keeps.
template <int N> __device__ float finite_max(Vec<float, N>& values) {
  const auto scan = [&] {
    float most = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) most = fmaxf(most, fabsf(values[i]));
    return most;
  };
  const float most = scan();
  if (most < infinity()) return most;
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (fabsf(values[i]) == infinity()) values[i] = not_a_number();
  return scan();
}

__device__ inline float reciprocal_of_power(float of_two) {
  return bit_cast<float>((254u << 23) - bit_cast<u32>(of_two));
}

template <int LANES> __device__ float lanes_max(float value) {
  return reduce_lanes<LANES>(value, [](float a, float b) { return fmaxf(a, b); });
}

// For rows of COLUMNS elements, read VEC and written OUT_VEC at a time; both divide 8 and COLUMNS. A scale is
// amax / 448 if EXACT, or else the next power of two, and is stored as a float or, for Scale = u8, as its exponent.
template <class Scale, bool EXACT, int COLUMNS, int VEC, int OUT_VEC> struct Quantizer {
  static constexpr int ROW_BLOCKS = ceil_div(COLUMNS, BLOCK);

  __device__ static bool in_row(int column) { return COLUMNS % BLOCK == 0 || column < COLUMNS; }

  // Zeros past the end of the row.
  template <class T> __device__ static Share<T> load_share(const T* row, int block) {
    Vec<Vec<T, VEC>, 2 * LANE_RUN / VEC> pieces{};
#pragma unroll
    for (int i = 0; i < 2 * LANE_RUN; i += VEC)
      if (in_row(column_of(block, i))) pieces[i / VEC] = load<VEC>(row + column_of(block, i));
    return bit_cast<Share<T>>(pieces);
  }

  __device__ static float scale_for(float amax) {
    amax = fmaxf(amax, 1e-10f);
    if (EXACT) return __fdiv_rn(amax, FP8_MAX);
    // 448 is 1.75 * 2^8. A mantissa above 1.75 carries into the exponent here, and so rounds the scale up.
    return bit_cast<float>((((bit_cast<u32>(amax) + 0x1fffff) >> 23) - 8) << 23);
  }

  __device__ static Scale encode(float scale) { return is_same<Scale, float> ? scale : bit_cast<u32>(scale) >> 23; }

  __device__ static void store_share(Fp8* row, int block, Share<float> values, float scale) {
    // A power of two has an exact reciprocal. Any other scale needs a true division to match NumPy.
    const float reciprocal = reciprocal_of_power(scale);
#pragma unroll
    for (int i = 0; i < 2 * LANE_RUN; ++i) values[i] = EXACT ? __fdiv_rn(values[i], scale) : values[i] * reciprocal;
    const auto pieces = bit_cast<Vec<Vec<Fp8, OUT_VEC>, 2 * LANE_RUN / OUT_VEC>>(narrow<Fp8>(values));
    // Kept in the L2 cache, for the einsum that usually follows.
#pragma unroll
    for (int i = 0; i < 2 * LANE_RUN; i += OUT_VEC)
      if (in_row(column_of(block, i))) store<OUT_VEC, true>(row + column_of(block, i), pieces[i / OUT_VEC]);
  }

  // Quantises one (1, 128) block. The whole warp has to call it; lanes that have no block are not `live`.
  __device__ static void quantize_block(Share<float> values, bool live, Fp8* row, int block, Scale* scale_out) {
    const float scale = scale_for(lanes_max<BLOCK_LANES>(finite_max(values)));
    if (!live) return;
    store_share(row, block, values, scale);
    if (threadIdx.x % BLOCK_LANES == 0) *scale_out = encode(scale);
  }
};
