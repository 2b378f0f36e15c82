// The offsets of a packed batch: where each sequence starts, and where the last one ends.
#pragma once
#include "include/core.cuh"

template <class Values> struct PackedOffsets {
  Values values;
  i64 limit;
  Fault bad_offset;

  // The offset is clamped, so that a bad one cannot cause an access out of bounds.
  __device__ int operator[](u32 i) const {
    const auto value = values(i);
    return value < 0 ? 0 : value < decltype(value)(limit) ? value : limit;
  }

  __device__ void check(i64 i, bool any_start = false) const {
    const i64 value = values(i);
    if (value < (i == 0 ? 0 : values(i - 1)) || value > (i > 0 || any_start ? limit : 0)) bad_offset.report(i, value);
  }
};
