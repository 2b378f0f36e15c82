// Quantisation to FP8 by a scale that the caller gives.
#pragma once
#include "include/numbers.cuh"

__device__ inline bool is_usable(float scale) { return fabsf(scale) >= 0x1p-126f && fabsf(scale) < infinity(); }

struct StaticScale {
  View<const float, 1> in_memory;  // [head], or null
  float by_value;
  Fault bad_scale;

  __device__ float checked(int head) const {
    const float scale = in_memory.data ? *in_memory.row(head) : by_value;
    if (!is_usable(scale) && threadIdx.x % 32 == 0)
      bad_scale.report(in_memory.stride[0] ? head : 0, bit_cast<u32>(scale));
    return scale;
  }
};

template <class T, int N> __device__ Vec<Fp8, N> quantize(const Vec<T, N>& values, float scale) {
  Vec<float, N> scaled = widen<float>(values);
#pragma unroll
  for (int i = 0; i < N; ++i) scaled[i] = __fdiv_rn(scaled[i], scale);
  return narrow<Fp8>(scaled);
}
