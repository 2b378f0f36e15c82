// A FlashMask as an input. A key's row (a, b, c, d) hides it from the queries [a, b) and [c, d).
//
// Compiled in:
//   FOUR_COLUMNS   if not, the key is visible to the queries [d, a), and b and c are only checked
#pragma once
#include "include/core.cuh"

struct Row {
  i64 a, b, c, d;

  __device__ bool shows(i64 query) const {
    return FOUR_COLUMNS ? (query < a || b <= query) && (query < c || d <= query) : d <= query && query < a;
  }
};

struct Rows {
  Indices<1> a, b, c, d;  // [keys]; b and c are null in a mask of two columns
  Fault foreign_row;

  __device__ Row operator[](i64 key) const {
    return {a(key), FOUR_COLUMNS ? b(key) : 0, FOUR_COLUMNS ? c(key) : 0, d(key)};
  }

  // b and c can be ignored only if they are as AttnMaskQ writes them.
  __device__ void check(i64 key) const {
    if (FOUR_COLUMNS || !b.bytes.data) return;
    if (b(key) != b(0)) foreign_row.report(key, b(key));
    else if (c(key) != 0) foreign_row.report(key, c(key));
  }
};
