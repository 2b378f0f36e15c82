// What the two loops over separate keys and values share. Those in latent/ read both from one row.
#pragma once
#include "attention/flashmask.cuh"
#include "attention/keys.cuh"
#include "attention/rows.cuh"

struct KeyValueProblem : Problem {
  Keys keys;
  FlashMask flashmask;

  __device__ void prepare() const {
    if (MASK_COLUMNS) flashmask.summarize(thread_index() / 32, work.batch.keys);
  }
};

// FP8 widens to float16, which holds it exactly and takes one instruction for two elements.
template <class Stored> struct OperandOf { using Type = Data; };
template <> struct OperandOf<Fp8> { using Type = Half; };
using SumOperand = OperandOf<ValueStored>::Type;
using Sums = Accumulators<SLICE>;

__device__ inline HiddenBits hidden_bits(const FlashMask& mask, const Item& item, int head, int first_key) {
  return HiddenBits(mask, item.sequence, head, first_key, item.query_of(top_row()));
}

__device__ inline void apply_mask(const HiddenBits& bits, const Item& item, Scores& scores) {
#pragma unroll
  for (int i = 0; i < Scores::LANE_COLUMNS; ++i) {
    const u32 hidden = bits.of_key(i / 2 * 8, Scores::column(i % 2));
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
      if (hidden & 1u << (item.query_of(own_row(r)) - item.query_of(top_row()))) scores.at(r, i) = -infinity();
  }
}
