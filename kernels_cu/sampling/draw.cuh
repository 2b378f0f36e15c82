// Draws a token by the Gumbel-max trick: each adds noise to its scaled logit, and the largest sum wins.
//
// That needs no softmax and no running sum. A token's noise follows from the seed, the position and the token, so the
// winner among a set of tokens is the same however threads share them.
#pragma once
#include "include/philox.cuh"
#include "sampling/row.cuh"

// A token with a score. The higher score is the greater, and of equal ones the earlier token.
struct Entry {
  u64 bits;

  __device__ static Entry of(int key, int token) { return {u64(u32(key) ^ 0x80000000) << 32 | ~u32(token)}; }
  __device__ int key() const { return u32(bits >> 32) ^ 0x80000000; }
  __device__ int token() const { return ~u32(bits); }
};

template <class Team> __device__ Entry best_of(Team& team, Entry own) {
  return team.reduce(own, [](Entry a, Entry b) { return a.bits < b.bits ? b : a; });
}

// The best of a thread's tokens, which it offers in order.
struct Leader {
  float score = -infinity();
  int token = 0;

  __device__ void offer(float new_score, int new_token) {
    if (new_score > score) score = new_score, token = new_token;
  }

  __device__ Entry entry() const { return Entry::of(key_of(score), token); }
};

// A probability, up to a factor. Sums of integers do not depend on their order.
using Mass = u64;

// The largest logit's mass. It leaves room for the sum of a whole row.
__device__ constexpr float full_mass() {
  float mass = 0x1p62f;
  for (int tokens = 1; tokens < VOCABULARY; tokens *= 2) mass /= 2;
  return mass;
}

// Whether top-p keeps a token, given the mass of those with greater logits.
__device__ inline bool is_in_nucleus(Mass above, Mass total, float top_p) {
  return above == 0 || top_p == 1 || float(above) < top_p * float(total);
}

// The softmax of a row at a temperature, and the row's noise.
struct Draw {
  float largest, scale;
  RandomStream random;

  __device__ float log2_weight(float logit) const { return multiply(logit - largest, scale); }

  __device__ Mass mass(float logit) const {
    constexpr float FULL = full_mass();
    return Mass(fast_exp2(log2_weight(logit)) * FULL);
  }

  // The noise is -log2(-ln(1 - u)), for a uniform u. An unlikely token wins by a small u, where floats are dense but
  // 1 - u would round. There, a series takes the place of the inner logarithm.
  __device__ float score(float logit, u32 random_word) const {
    const float u = fminf(fmaf(float(random_word), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
    const float series = u * fmaf(u, fmaf(u, fmaf(u, 1.0f / 4, 1.0f / 3), 1.0f / 2), 1);
    const float logarithm = -LN_2 * __log2f(1 - u);
    return log2_weight(logit) - __log2f(u < 1.0f / 16 ? series : logarithm);
  }

  // The winner among the tokens with a logit of at least `floor`.
  __device__ int winner_from(float floor, const Row& row, RowTeam& team) const {
    Leader leader;
    row.for_each_quad_from<4>(floor, [&](int index, const Quad& quad) {
      const Words words = random[index];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float own = score(quad[i], words[i]);
        leader.offer(quad[i] >= floor ? own : -infinity(), 4 * index + i);
      }
    });
    return best_of(team, leader.entry()).token();
  }
};
