// Quantisation of blocks of 128 to FP8, in registers.
//
// A few lanes share a block, and take its runs of 8 elements in turn. That makes every access of those lanes one
// contiguous piece, and the search for the largest magnitude two or three shuffles.
//
// Compiled in:
//   BLOCK_LANES   4 or 8
#pragma once
#include "fp8/scales.cuh"

constexpr int LANE_RUN = 8, SHARE = BLOCK / BLOCK_LANES;

template <class T> using Share = Vec<T, SHARE>;  // a lane's part of a block
using Codes = Vec<u32, SHARE / 4>;  // the same in FP8. As bytes, the compiler would take it apart and join it again

// The column of element i of this lane's share.
__device__ inline int column_of(int block, int i) {
  return block * BLOCK + (i / LANE_RUN * BLOCK_LANES + threadIdx.x % BLOCK_LANES) * LANE_RUN + i % LANE_RUN;
}

// The largest finite magnitude. Infinities become NaN, which fmaxf skips and the conversion to FP8 keeps.
template <int N> __device__ float finite_max(Vec<float, N>& values) {
  const auto scan = [&] {
    float most[2] = {};  // two chains, so that neither instruction waits for the one before
#pragma unroll
    for (int i = 0; i < N; ++i) most[i % 2] = fmaxf(most[i % 2], fabsf(values[i]));
    return fmaxf(most[0], most[1]);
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
    Vec<Vec<T, VEC>, SHARE / VEC> pieces{};
#pragma unroll
    for (int i = 0; i < SHARE; i += VEC)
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

  __device__ static Codes codes_of(Share<float> values, float scale) {
    // A power of two has an exact reciprocal. Any other scale needs a true division to match NumPy.
    const float reciprocal = reciprocal_of_power(scale);
#pragma unroll
    for (int i = 0; i < SHARE; ++i) values[i] = EXACT ? __fdiv_rn(values[i], scale) : values[i] * reciprocal;
    const auto pair = [&](int i) -> u32 { return floats_to_fp8x2(values[i], values[i + 1]); };
    Codes codes;
#pragma unroll
    for (int i = 0; i < SHARE / 4; ++i) codes[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    return codes;
  }

  __device__ static void store_share(Fp8* row, int block, const Share<float>& values, float scale) {
    const auto pieces = bit_cast<Vec<Vec<Fp8, OUT_VEC>, SHARE / OUT_VEC>>(codes_of(values, scale));
    // Kept in the L2 cache, for the einsum that usually follows.
#pragma unroll
    for (int i = 0; i < SHARE; i += OUT_VEC)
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
