// Philox4x32-10 (Salmon et al., 2011), a counter-based generator: its random words are a function of a counter, so any
// thread can compute any of them. The key is 0, which makes the keys of the rounds constants.
#pragma once
#include "include/core.cuh"

using Words = Vec<u32, 4>;

__device__ inline Words philox(Words words) {
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    const u64 first = u64(words[0]) * 0xD2511F53, second = u64(words[2]) * 0xCD9E8D57;
    words = {u32(second >> 32) ^ words[1] ^ round * 0x9E3779B9, u32(second),
             u32(first >> 32) ^ words[3] ^ round * 0xBB67AE85, u32(first)};
  }
  return words;
}

// The random words of one seed and position. They are mixed into three words of a counter; an index is the fourth.
struct RandomStream {
  Words start;

  __device__ RandomStream(u64 seed, u64 position)
      : start(philox({u32(seed), u32(seed >> 32), u32(position), u32(position >> 32)})) {}

  __device__ Words operator[](u32 index) const { return philox({index, start[1], start[2], start[3]}); }
};
