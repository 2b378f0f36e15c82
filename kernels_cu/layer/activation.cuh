// The gated activation of one element.
//
// Compiled in:
//   KIND      an Activation
//   LIMITED   whether there is a limit
#pragma once
#include "include/numbers.cuh"

enum Activation { SILU, GELU, GELU_TANH };

constexpr float SQRT_HALF = 0.70710678f, SQRT_2_OVER_PI = 0.79788456f;

__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * of)); }

__device__ inline float activation(float x) {
  if (KIND == SILU) return times_sigmoid(x, x);
  if (KIND == GELU) return 0.5f * x * (1 + erff(SQRT_HALF * x));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y, which is cheaper, and does not cancel for a negative y.
  return times_sigmoid(x, 2 * SQRT_2_OVER_PI * x * (1 + 0.044715f * x * x));
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float x, float limit) { return LIMITED && x > limit ? limit : x; }
__device__ inline float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

__device__ inline float gated(float gate, float up, float limit) {
  return activation(at_most(gate, limit)) * within(up, limit);
}
