// The softmax of a row of scores that arrive a tile at a time. Logits are to base 2, for which the GPU has an
// instruction.
//
// Compiled in:
//   SOFTCAP
//   SINK_IN_LSE   false for FlashMLA's LSE, which is that of the keys alone
#pragma once
#include "include/numbers.cuh"

constexpr float LOG2_E = 1.442695041f, LN_2 = 0.693147181f;

struct Scoring {
  float scale, cap;

  // What a product of query and key is multiplied by first, given the gains of the two.
  __device__ float factor(float gain) const { return gain * (SOFTCAP ? scale / cap : scale * LOG2_E); }

  // The product is rounded on its own. Fused into the later subtraction of a huge peak, it would leave a huge rest.
  __device__ float logit(float product, float factor) const {
    return SOFTCAP ? multiply(tanhf(product * factor), cap * LOG2_E) : multiply(product, factor);
  }
};

// The four lanes that share a row each have some of its logits. Weights are taken relative to a peak, so that none
// overflows. Moving the peak means scaling all sums so far, so it stays until a logit is well above it.
struct RunningSoftmax {
  static constexpr float SLACK = 8;

  float peak = -infinity(), own_mass = 0;

  // Takes the largest of this lane's new logits, and returns the factor for the sums so far.
  __device__ float meet(float own_largest) {
    const float largest = reduce_lanes<4>(own_largest, [](float a, float b) { return fmaxf(a, b); });
    const bool moves = largest - peak > SLACK;  // peak + SLACK could round up
    const float kept = moves ? fast_exp2(peak - largest) : 1;
    peak = moves ? largest : peak;
    own_mass *= kept;
    return kept;
  }

  __device__ float base() const { return peak == -infinity() ? 0 : peak; }

  __device__ float weigh(float logit) {
    const float weight = fast_exp2(logit - base());
    own_mass += weight;
    return weight;
  }

  __device__ float mass() const {
    return reduce_lanes<4>(own_mass, [](float a, float b) { return a + b; });
  }
};

// What is left to do for a row whose weights add up to `mass`, relative to `peak`.
struct Normalization {
  float factor, lse;  // for its weighted sum of values, and to base 2

  __device__ Normalization(float peak, float mass, float sink = -infinity()) {
    const float top = fmaxf(peak, sink);
    const float kept = peak == top ? 1 : fast_exp2(peak - top), sunk = sink == top ? 1 : fast_exp2(sink - top);
    const float total = mass * kept + sunk;  // with no key and no sink, 1 relative to a top of -inf
    factor = mass == 0 ? 0 : __fdividef(kept, total);
    lse = SINK_IN_LSE ? top + __log2f(total) : peak + __log2f(mass);
  }

  template <int N> __device__ Vec<float, N> apply(Vec<float, N> sums, float gain = 1) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] *= factor * gain;
    return sums;
  }
};
