// The gated activation of one element.
//
// Compiled in:
//   KIND      an Activation
//   LIMITED   whether there is a limit
#pragma once
#include "include/numbers.cuh"

enum Activation { SILU, GELU, GELU_TANH };

constexpr float SQRT_HALF = 0.70710678f, SQRT_2_OVER_PI = 0.79788456f, CUBIC = 0.044715f;

__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * of)); }
__device__ inline float normal_cdf(float x) { return 0.5f * (1 + erff(SQRT_HALF * x)); }

// (1 + tanh(y)) / 2 is the sigmoid of 2y, which is cheaper, and does not cancel for a negative y.
__device__ inline float sigmoid_argument(float x) {
  return KIND == SILU ? x : 2 * SQRT_2_OVER_PI * x * (1 + CUBIC * x * x);
}

__device__ inline float activation(float x) {
  return KIND == GELU ? x * normal_cdf(x) : times_sigmoid(x, sigmoid_argument(x));
}

__device__ inline float slope(float x) {
  if (KIND == GELU) return normal_cdf(x) + x * fast_exp2(-0.5f * LOG2_E * x * x) * (0.5f * SQRT_2_OVER_PI);
  const float sigmoid = times_sigmoid(1, sigmoid_argument(x)), spread = sigmoid * (1 - sigmoid);
  const float inner = KIND == SILU ? 1 : 2 * SQRT_2_OVER_PI * (1 + 3 * CUBIC * x * x);
  return sigmoid + (spread == 0 ? 0 : spread * x * inner);  // `inner` may have overflowed
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float x, float limit) { return LIMITED && x > limit ? limit : x; }
__device__ inline float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

__device__ inline float gated(float gate, float up, float limit) {
  return activation(at_most(gate, limit)) * within(up, limit);
}
