// The online softmax of a warp's rows, whose scores arrive a tile at a time. Logits are to base 2, for which the GPU
// has an instruction.
//
// Compiled in:
//   SOFTCAP
//   FUSES_SCALE   whether the softmax may scale the scores itself: with no softcap or bias, and one factor for all rows
#pragma once
#include "attention/alibi.cuh"
#include "attention/dropout.cuh"
#include "include/mma/accumulators.cuh"

struct Scoring {
  float scale, cap;
  Alibi alibi;
  Dropout dropout;

  // The factor that is first applied to a product of query and key. `gain` is the product of their scales.
  __device__ float factor(float gain) const { return gain * (SOFTCAP ? scale / cap : scale * LOG2_E); }

  // The product is rounded separately. If it were fused with the later subtraction of a huge row max, the rounding
  // error of that max would remain as a huge difference.
  __device__ float logit(float score, float factor) const {
    return SOFTCAP ? multiply(tanhf(score * factor), cap * LOG2_E) : multiply(score, factor);
  }

  // Turns scores into logits, and has to come before any mask. It may leave a factor to the softmax, which applies it
  // for free, and returns that factor. The factor has to be positive and too large to be flushed to 0, or a masked
  // score would become +inf or NaN.
  template <int ROWS, int KEYS>
  __device__ __forceinline__ float apply(Accumulators<ROWS, KEYS>& scores, const PerRow<ROWS>& factors) const {
    if (FUSES_SCALE && factors[0] > 1e-30f) return factors[0];
    scores.for_each([&](float& score, int r, int) { score = logit(score, factors[r]); });
    return 1;
  }
};

// Probabilities are taken relative to a row max, so that none overflows. Raising the max means rescaling the output, so
// it is raised only when a logit exceeds it by more than SLACK. In the methods, a logit is `factor` times a score.
template <int ROWS> struct OnlineSoftmax {
  static constexpr int LANE_ROWS = ROWS / 8, SLACK = 8;

  PerRow<ROWS> row_max, row_sum = {};  // row_sum is only this lane's part of the sum
  bool settled = false;                // whether each row of the warp has a max, and none that is huge

  __device__ OnlineSoftmax() {
    for (int r = 0; r < LANE_ROWS; ++r) row_max[r] = -infinity();
  }

  // One fma can scale a score and subtract the max, unless that is so large that its rounding error would matter.
  __device__ bool is_moderate(int r) const { return fabsf(row_max[r]) <= 0x1p16f; }

  // Computes the probabilities, and returns this lane's sum for each row.
  template <class T, int KEYS>
  __device__ __forceinline__ PerRow<ROWS> exponentiate(Accumulators<ROWS, KEYS>& scores, const PerRow<ROWS>& factors,
                                                       LeftOperand<ROWS, KEYS>& probabilities) const {
    PerRow<ROWS> sums;
#pragma unroll
    for (int i = 0; i < KEYS / 4; i += 2)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const float base = row_max[r] == -infinity() ? 0 : row_max[r];
        const float low = fast_exp2(fmaf(scores.at(r, i), factors[r], -base));
        const float high = fast_exp2(fmaf(scores.at(r, i + 1), factors[r], -base));
        sums[r] = i == 0 ? low + high : sums[r] + (low + high);
        probabilities.pair(r, i) = bit_cast<u32>(narrow<T>(low, high));
      }
    return sums;
  }

  // The first half of a step, with a `factor` above 0. Returns what the output so far has to be multiplied by.
  template <int KEYS>
  __device__ __forceinline__ PerRow<ROWS> raise_max(Accumulators<ROWS, KEYS>& scores, float factor) {
    PerRow<ROWS> largest, kept;
    scores.for_each([&](float score, int r, int i) { largest[r] = i == 0 ? score : fmaxf(largest[r], score); });
    bool moderate = true;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float logit = row_maximum(largest[r] * factor);
      const bool rises = logit - row_max[r] > SLACK;  // row_max + SLACK could round up
      kept[r] = rises ? fast_exp2(row_max[r] - logit) : 1;
      row_max[r] = rises ? logit : row_max[r], row_sum[r] *= kept[r];
      moderate &= is_moderate(r);
    }
    settled = !__ballot_sync(FULL_WARP, !moderate);
    return kept;
  }

  // The second half of a step: computes the probabilities, and adds them to the row sums.
  template <class T, int KEYS>
  __device__ __forceinline__ void add(Accumulators<ROWS, KEYS>& scores, float factor,
                                      LeftOperand<ROWS, KEYS>& probabilities) {
    PerRow<ROWS> factors;
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) factors[r] = is_moderate(r) ? factor : 1;
    if (FUSES_SCALE && !settled)
      scores.for_each([&](float& score, int r, int) { score = multiply(score, is_moderate(r) ? 1 : factor); });
    add_sums(exponentiate<T>(scores, factors, probabilities));
  }

  // After a work tile's first step, a row max hardly ever rises, so this does a whole step without looking for a new
  // one. If the probabilities come out so large that a max may have to rise, it returns false, and has changed only
  // them.
  template <class T, int KEYS>
  __device__ __forceinline__ bool add_under_old_max(Accumulators<ROWS, KEYS>& scores, float factor,
                                                    LeftOperand<ROWS, KEYS>& probabilities) {
    static_assert(LANE_ROWS == 2);
    if (!settled) return false;
    const PerRow<ROWS> sums = exponentiate<T>(scores, {factor, factor}, probabilities);
    if (__ballot_sync(FULL_WARP, fmaxf(sums[0], sums[1]) > 0.98f * (1 << SLACK))) return false;
    return add_sums(sums), true;
  }

  __device__ void add_sums(const PerRow<ROWS>& sums) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) row_sum[r] += sums[r];
  }
};
