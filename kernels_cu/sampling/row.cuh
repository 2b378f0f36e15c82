// A row of logits, and the team that shares it. Its threads take turns at quads, which are four consecutive tokens.
#pragma once
#include "include/numbers.cuh"
#include "include/radix_select.cuh"

using RowTeam = Team<THREADS, CLUSTER>;
using BlockTeam = Team<THREADS, 1>;
using Quad = Vec<float, 4>;

constexpr int QUADS = ceil_div(VOCABULARY, 4), QUADS_OF_THREAD = ceil_div(QUADS, RowTeam::SIZE);
constexpr float LOWEST_FINITE = -0x1.fffffep127f, LEAST_NORMAL = 0x1p-126f;

__device__ inline float largest_of(const Quad& quad) { return fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3])); }

__device__ inline bool has_nan(const Quad& quad) {
  return (quad[0] != quad[0]) | (quad[1] != quad[1]) | (quad[2] != quad[2]) | (quad[3] != quad[3]);
}

// The least float that compares greater, where subnormals count as zero.
__device__ inline float just_above(float value) {
  return fabsf(value) < LEAST_NORMAL ? LEAST_NORMAL : value_of(key_of(value) + 1);
}

struct Row {
  const Logit* logits;
  float own_largest = infinity();  // of this thread's logits, once it is known

  // Calls `visit(index, quad)` for this thread's quads in order, with up to MOST_LOADS of them in flight.
  template <int MOST_LOADS, class Visit> __device__ void for_each_quad(Visit visit) const {
    for_each_batch<MOST_LOADS>([&](int first, const auto& quads) {
#pragma unroll
      for (int i = 0; i < batch_size(MOST_LOADS); ++i) visit(first + i * RowTeam::SIZE, widen<float>(quads[i]));
    });
  }

  // The same for the quads with a logit of at least `floor`, which is finite. A thread that has none reads nothing.
  template <int MOST_LOADS, class Visit> __device__ void for_each_quad_from(float floor, Visit visit) const {
    if (own_largest < floor) return;
    for_each_quad<MOST_LOADS>([&](int index, const Quad& quad) {
      if (largest_of(quad) >= floor) visit(index, quad);
    });
  }

  // Calls `visit(token, logit)` for each such logit. They are first marked in a word, so that there is one copy of
  // `visit`, which the lanes of a warp run together.
  template <class Visit> __device__ void for_each_token_from(float floor, Visit visit) const {
    if (own_largest < floor) return;
    for_each_batch<8>([&](int first, const auto& quads) {
      u32 marks = 0;
#pragma unroll
      for (int i = 0; i < 4 * batch_size(8); ++i)
        if (widen(quads[i / 4][i % 4]) >= floor) marks |= 1u << i;
      for (; marks; marks &= marks - 1) {
        const u32 i = __ffs(marks) - 1, token = 4 * (first + i / 4 * RowTeam::SIZE) + i % 4;
        visit(token, widen(logits[token]));
      }
    });
  }

 private:
  using Word = Access<WIDTH * sizeof(Logit)>::Type;

  // A quad that takes several loads takes more registers too.
  __device__ static constexpr int batch_size(int most) { return lesser(WIDTH == 4 ? most : most / 2, QUADS_OF_THREAD); }

  template <int MOST_LOADS, class Visit> __device__ void for_each_batch(Visit visit) const {
    static_assert(VOCABULARY % WIDTH == 0);
    constexpr int BATCH = batch_size(MOST_LOADS), PARTS = 4 / WIDTH;
    int first = RowTeam::thread();
    const Word* from = reinterpret_cast<const Word*>(logits) + first * PARTS;
#pragma unroll 1
    for (; first < QUADS; first += BATCH * RowTeam::SIZE, from += BATCH * RowTeam::SIZE * PARTS) {
      Vec<Word, BATCH * PARTS> words;
#pragma unroll
      for (int i = 0; i < BATCH * PARTS; ++i) {
        const int offset = i / PARTS * RowTeam::SIZE * PARTS + i % PARTS;
        words[i] = first * PARTS < VOCABULARY / WIDTH - offset ? from[offset] : past_the_end();
      }
      visit(first, bit_cast<Vec<Vec<Logit, 4>, BATCH>>(words));
    }
  }

  // Logits of -inf.
  __device__ static Word past_the_end() {
    constexpr u32 BITS = is_same<Logit, float> ? 0xff800000 : is_same<Logit, Half> ? 0xfc00fc00 : 0xff80ff80;
    return bit_cast<Vec<Word, 16 / sizeof(Word)>>(uint4{BITS, BITS, BITS, BITS})[0];
  }
};
