// Converts stored queries, keys and values to the operands of mma. See mma_16x8x16 for their layout.
//
// A dot product does not care about the order of its terms. So instead of gathering the elements that mma's layout
// names, a lane takes 8 consecutive ones of each 32, from a query and from a key alike, and makes two mma of them.
//
// FP8 keys widen to float16. The query then has to be float16 as well, whatever its type is.
//
// Compiled in:
//   Data   the type of the queries and of the result
#pragma once
#include "attention/portable/loader.cuh"

using KeyOperand = OperandOf<KeyStored>;

// A lane's part of one query.
struct QueryPart {
  Words words[DEPTH / 32];
  float gain = 1;  // the factor that undoes the scaling in to_operand

  __device__ void read(const Data* query, bool exists) {
#pragma unroll
    for (int j = 0; j < DEPTH / 32; ++j) {
      const int element = 32 * j + threadIdx.x % 4 * 8;
      const bool inside = exists && (32 * j + 32 <= HEAD_SIZE || element < HEAD_SIZE);
      words[j] = inside ? load<4>(reinterpret_cast<const u32*>(query + element)) : Words{};
    }
  }

  // Scales a bfloat16 query so that its largest element is near 2^14, and converts it to float16. That is exact for
  // elements down to 2^-31 of the largest.
  __device__ void to_operand() {
    if constexpr (!is_same<Data, KeyOperand>) {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < DEPTH / 8; ++i)
        largest = greater(largest, greater(words[i / 4][i % 4] & 0x7f800000, words[i / 4][i % 4] << 16 & 0x7f800000));
      largest = greater(reduce_lanes<4>(largest, [](u32 a, u32 b) { return greater(a, b); }), 15u << 23);
      gain = bit_cast<float>(largest - (14 << 23));
      const float inverse = bit_cast<float>((268u << 23) - largest);
#pragma unroll
      for (int i = 0; i < DEPTH / 8; ++i) {
        u32& pair = words[i / 4][i % 4];
        pair = floats_to_half2(bit_cast<float>(pair << 16) * inverse, bit_cast<float>(pair & 0xffff0000) * inverse);
      }
    }
  }
};

// A lane's 8 elements of the 32 from `first` on, of key `top + lane / 4`.
template <class Stored = KeyStored> __device__ Words key_operands(Stage& stage, int top, int first) {
  const u32 lane = threadIdx.x % 32;
  const u8* address = stage.keys.at(top, lane / 4, first * sizeof(Stored), lane % 4 * 8 * sizeof(Stored));
  if constexpr (is_same<Stored, Fp8>) {
    const uint2 codes = *reinterpret_cast<const uint2*>(address);
    const uint2 low = fp8x4_to_half4(codes.x), high = fp8x4_to_half4(codes.y);
    return {low.x, low.y, high.x, high.y};
  } else {
    return load<4>(reinterpret_cast<const u32*>(address));
  }
}

constexpr int VALUE_STEP = 32 / sizeof(ValueStored);  // the elements of a value that one ldmatrix reads

// The operands of the VALUE_STEP columns from `first` on, for the 16 values from `top` on: two words for each 8
// columns. ldmatrix transposes pairs of bytes, so of 16 FP8 columns, the even ones make one operand and the odd ones
// the next.
__device__ inline Vec<u32, VALUE_STEP / 4> value_operands(Stage& stage, int top, int first) {
  const u32 lane = threadIdx.x % 32;
  Words stored;
  load_transposed(stored.element, stage.values.at(top, lane % 16, first * sizeof(ValueStored), lane / 16 * 16));
  Vec<u32, VALUE_STEP / 4> operands;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (is_same<ValueStored, Fp8>) {
      const uint2 halves = fp8x4_to_half4(__byte_perm(stored[i], 0, 0x3120));
      operands[i / 2 * 4 + i % 2] = halves.x, operands[(i / 2 * 4 + i % 2 + 2) % (VALUE_STEP / 4)] = halves.y;
    } else {
      operands[i] = stored[i];
    }
  }
  return operands;
}

// Undoes the column order that value_operands gives FP8. Of each 16 columns, a lane holds four consecutive ones before
// this, and afterwards two of the first 8 and two of the last 8.
__device__ __forceinline__ void sort_columns(Output& output) {
  const u32 lane = threadIdx.x % 32, from = lane / 4 * 4 + lane % 4 / 2;
#pragma unroll
  for (int r = 0; is_same<ValueStored, Fp8> && r < LANE_ROWS; ++r)
#pragma unroll
    for (int i = 0; i < Output::LANE_COLUMNS; i += 4) {
      // Lanes 0 and 1 send their first pair and then their second, and lanes 2 and 3 the other way round.
      float a[2], b[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float first = output.at(r, i + 2 * j), second = output.at(r, i + 2 * j + 1);
        a[j] = __shfl_sync(FULL_WARP, lane & 2 ? second : first, from + lane % 2 * 2);
        b[j] = __shfl_sync(FULL_WARP, lane & 2 ? first : second, from + 2 - lane % 2 * 2);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float even = a[j], odd = b[j];
        output.at(r, i + j) = lane % 2 ? odd : even, output.at(r, i + 2 + j) = lane % 2 ? even : odd;
      }
    }
}
