// Dropout. Whether a probability is kept is a function of the seed, the sequence, the head, the query and the key. So
// every tile shape draws the same mask, and the backward pass draws it again.
//
// Running Philox for each probability would take longer than the matrix products. So Philox only seeds two counters for
// each head, of which one advances with the query and one with the key. Two multiplications mix them into a word, as in
// wyhash. That word serves the keys j and j + 8, which one lane holds in the forward pass and also, transposed, in the
// backward pass.
//
// Compiled in:
//   DROPOUT
#pragma once
#include "include/philox.cuh"

// The two counters at one query and key.
struct Draw {
  u32 of_query, of_key;

  // Bit 3 of `keys` has to be clear.
  __device__ Draw moved(u32 queries, u32 keys) const {
    return {of_query + queries * 0x9E3779B9, of_key + keys * 0xBB67AE85};
  }

  __device__ static u32 mix(u32 a, u32 b) {
    const u64 product = u64(a) * b;
    return u32(product >> 32) ^ u32(product);
  }

  __device__ u32 word() const { return mix(mix(of_query, of_key), 0xD2511F53); }
};

struct Dropout {
  const i64* seed_array;  // or null
  i64 seed;
  float chance, gain;  // the chance of being dropped, and the factor for what is kept

  // Returns the counters at a sequence's first query and key.
  __device__ Draw of(u32 sequence, u32 head) const {
    if (!DROPOUT) return {};
    const u64 own = seed_array ? *seed_array : seed;
    const Words words = philox({u32(own), u32(own >> 32), sequence, head});
    return {words[0], words[1]};
  }

  // Whether the probability `queries` and `keys` further on than `draw` is kept. The key of `draw` needs bit 3 clear.
  __device__ bool keeps(Draw draw, u32 queries, u32 keys) const {
    const u32 word = draw.moved(queries, keys & ~8).word();
    return !DROPOUT || (keys & 8 ? word : word << 16) >= u32(chance * 0x1p32f);
  }

  __device__ float scaled(float number) const { return DROPOUT ? number * gain : number; }
};
