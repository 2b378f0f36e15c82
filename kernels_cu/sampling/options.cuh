// The sampler's options, each a number for all rows or an array with one for each row.
#pragma once
#include "include/numbers.cuh"

struct FloatOption {
  View<const float, 1> by_row;  // or null
  float for_all;
  Fault bad;

  __device__ float of(i64 row) const { return by_row.data ? *by_row.row(row) : for_all; }

  __device__ bool accepts(i64 row, float value, float most) const {
    const bool fits = 0 <= value && value <= most;
    if (!fits && threadIdx.x == 0) bad.report(row, bit_cast<u32>(value));
    return fits;
  }
};

struct CountOption {
  Indices<1> by_row;  // or null
  i64 for_all;
  Fault bad;

  __device__ i64 of(i64 row) const { return by_row.bytes.data ? by_row(row) : for_all; }

  __device__ bool accepts(i64 row, i64 value) const {
    if (value < 0 && threadIdx.x == 0) bad.report(row, value);
    return value >= 0;
  }
};

// The options of one row.
struct Settings {
  float temperature;
  int top_k;  // 0 if it keeps all
  float top_p, min_p;
  bool are_valid;
};

struct Options {
  FloatOption temperature;
  CountOption top_k;
  FloatOption top_p, min_p;

  // Reports a value that is out of range.
  __device__ Settings of(i64 row) const {
    const float t = temperature.of(row), p = top_p.of(row), least = min_p.of(row);
    const i64 k = top_k.of(row);
    const bool are_valid = temperature.accepts(row, t, 3.4e38f) && top_k.accepts(row, k) &&
                           top_p.accepts(row, p, 1) && min_p.accepts(row, least, 1);
    return {t, k < VOCABULARY ? int(k) : 0, p, least, are_valid};
  }
};
