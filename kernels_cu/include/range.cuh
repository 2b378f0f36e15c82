// The integers from `first` up to `end`.
#pragma once
#include "include/core.cuh"

struct Range {
  int first, end;

  __device__ bool is_empty() const { return end <= first; }
  __device__ bool holds(int i) const { return first <= i && i < end; }
  __device__ bool holds(Range other) const { return first <= other.first && other.end <= end; }
  __device__ Range common(Range other) const { return {greater(first, other.first), lesser(end, other.end)}; }
  __device__ Range around(Range other) const { return {lesser(first, other.first), greater(end, other.end)}; }
};

// A bit for each of the 32 integers from `origin` on that is in the range.
__device__ inline u32 bits_of(Range range, int origin) {
  const auto before = [&](int i) { return u32((1ull << lesser(greater(i - origin, 0), 32)) - 1); };
  return before(range.end) & ~before(range.first);
}
