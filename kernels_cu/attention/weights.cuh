// From a warp's 16 rows of scores to the weights that multiply the values, in as few instructions as can be.
#pragma once
#include "attention/rows.cuh"

using Weights = Words[TILE / 16];
using Softmax = RunningSoftmax[LANE_ROWS];

// One fma can scale a score and subtract the peak, unless that is so large that its rounding error would matter.
__device__ inline bool is_plain(const RunningSoftmax& row) { return fabsf(row.peak) <= 0x1p16f; }
__device__ inline bool are_settled(const Softmax& softmax) {
  return !__ballot_sync(FULL_WARP, !is_plain(softmax[0]) || !is_plain(softmax[1]));
}

// Makes the weights of scores times factors, and returns this lane's sums of them.
template <class Operand>
__device__ __forceinline__ PerRow make_weights(const Softmax& softmax, Scores& scores, PerRow factors,
                                               Weights& weights) {
  PerRow mass;
#pragma unroll
  for (int word = 0; word < TILE / 4; ++word) {
    const int r = word % 2, i = word / 2 * 2;
    const float low = fast_exp2(fmaf(scores.at(r, i), factors[r], -softmax[r].base()));
    const float high = fast_exp2(fmaf(scores.at(r, i + 1), factors[r], -softmax[r].base()));
    mass[r] = i == 0 ? low + high : mass[r] + (low + high);
    weights[word / 4][word % 4] = bit_cast<u32>(narrow<Operand>(low, high));
  }
  return mass;
}

__device__ inline void add_mass(Softmax& softmax, PerRow mass) {
  softmax[0].own_mass += mass[0], softmax[1].own_mass += mass[1];
}

// After an item's first tile, a peak hardly ever moves, so this spares settled rows the search for their largest score.
// It returns false, and has changed only the weights, if those come out so large that a peak may have to move.
template <class Operand>
__device__ __forceinline__ bool weigh_by_old_peaks(Softmax& softmax, Scores& scores, float factor, Weights& weights) {
  constexpr float MOST_MASS = 0.98f * (1 << int(RunningSoftmax::SLACK));
  const PerRow mass = make_weights<Operand>(softmax, scores, {factor, factor}, weights);
  if (__ballot_sync(FULL_WARP, fmaxf(mass[0], mass[1]) > MOST_MASS)) return false;
  return add_mass(softmax, mass), true;
}
