// A row of a latent cache: a key, whose first VALUE_SIZE elements are also its value.
//
//             CODES   SCALE_BLOCK   first part of a row                          second part
//   plain     0       0             HEAD_SIZE 16-bit elements, or FIRST_SIZE     none, or the other elements
//   FP8       all     0             the codes                                    none
//   V3.2      512     128           the codes, the second part, and 64 bfloat16  four float scales
//   V4        448     64            the codes, and 64 bfloat16                   seven exponents and a zero
//
// Compiled in, beside the constants in the table:
//   Data         the type of queries, and of the elements that are not FP8
//   QUERY_SPLIT  where the second array starts, if a query or a new row comes as a pair
#pragma once
#include "fp8/scales.cuh"
#include "fp8/static_scale.cuh"

constexpr bool IS_PLAIN = CODES == 0;
// In a row with scales: where the bfloat16 start, and the size of the first part.
constexpr int TAIL_OFFSET = SCALE_BLOCK == 128 ? CODES + 16 : CODES, SCALED_ROW_BYTES = TAIL_OFFSET + 128;

// Rows of HEAD_SIZE elements in one array or two. A chunk of 8 elements lies in one of them.
template <int AXES> struct Pair {
  View<const Data, AXES> latent, rotary;
};

struct PairRow {
  const Data *latent, *rotary;

  __device__ const Data* at(u32 element) const {
    return QUERY_SPLIT == HEAD_SIZE || element < QUERY_SPLIT ? latent + element : rotary + (element - QUERY_SPLIT);
  }
};
