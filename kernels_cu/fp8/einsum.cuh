// What the Hopper and the portable einsum share: the problem, and the epilogue that stores the tensor cores' sums.
//
//   out[t, g, n] = sum over blocks b of  a_scales[t, g, b] * w_scales[g, n / 128, b] * dot(a[t, g, b], w[g, n, b])
//
// The tensor cores compute each block's dot product. Scaling it and adding it to the total is left to ordinary float
// instructions, since the scales change with every block.
//
// Compiled in:
//   AFormat, WFormat   of the scales; see scales.cuh
//   Out, OUT_WIDTH     the element type of the result, and its alignment in elements
#pragma once
#include "fp8/scales.cuh"

struct Einsum {
  Scales<AFormat, 2> a_scales;  // [group, token]
  Scales<WFormat, 2> w_scales;  // [group, block of columns], or with COLUMN_SCALES [group, column]
  View<Out, 2> out;             // [group, token]
  i64 tokens, groups, columns, k_tiles;  // a K tile is one block of the sum
};

// A fragment is a warp's 16 x 32 piece of the result, of which a lane has FRAGMENT values. For each 8 columns in turn,
// those are column 2 * (lane % 4) and the next, first of row lane / 4 and then of the row 8 below.
constexpr int FRAGMENT = 16;

// total += scale * sums, for N values in that order. A subnormal scale is kept, since its term may be normal.
template <int N> __device__ void add_scaled(float* total, const float* sums, float upper_scale, float lower_scale) {
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] = fma_subnormal(i % 4 < 2 ? upper_scale : lower_scale, sums[i], total[i]);
}

// Word j of lane i becomes word i of lane j, within each four lanes.
__device__ inline void transpose_quad(Vec<u32, 4>& words) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool high = threadIdx.x & bit;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      const u32 received = __shfl_xor_sync(FULL_WARP, high ? words[j] : words[j | bit], bit);
      words[j] = high ? received : words[j];
      words[j | bit] = high ? words[j | bit] : received;
    }
  }
}

// Stores the part of the fragment at (top, left) that lies within the result. The whole warp has to call it.
template <class T = Out>
__device__ void store_fragment(const Einsum& p, int group, u32 top, int left, const float* fragment) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 token = top + 8 * half + lane / 4;
    T* row = p.out.row(group, lesser<u32>(token, p.tokens - 1));
    Vec<Vec<T, 2>, 4> pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = narrow<T>(fragment[4 * j + 2 * half], fragment[4 * j + 2 * half + 1]);

    if constexpr (sizeof(T) == 2) {
      // Pairs of 4 bytes would make poor stores, so lanes trade them until each has 8 columns in a row.
      auto words = bit_cast<Vec<u32, 4>>(pairs);
      transpose_quad(words);
      const int column = left + 8 * (lane % 4);
      if (token < p.tokens && column < p.columns) store<OUT_WIDTH>(row + column, bit_cast<Vec<T, 8>>(words));
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = left + 8 * j + 2 * (lane % 4);
        if (token < p.tokens && column < p.columns) store<OUT_WIDTH>(row + column, pairs[j]);
      }
    }
  }
}
