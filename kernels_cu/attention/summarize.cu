// Writes one level of a FlashMask's summaries, with a warp for each. flashmask.cuh explains them.
//
// Compiled in, beside the constants of flashmask.cuh:
//   THREADS
#include "attention/flashmask.cuh"

struct Params {
  FlashMask mask;
  int sequences, heads, keys, level;
  Pdl pdl;
};

__device__ inline Summary summary_of_key(const FlashMask& mask, int sequence, int head, int key) {
  Vec<Range, 2> ranges = mask.hidden_from(sequence, head, key);
  // Two ranges that touch are merged, so that a work tile that spans both is known to see nothing.
  const Range seam = ranges[0].common(ranges[1]);
  if (seam.first <= seam.end) ranges[0] = ranges[1] = ranges[0].around(ranges[1]);
  const auto any = [&](int i) { return ranges[i].is_empty() ? Range{NEVER, 0} : ranges[i]; };
  return {{ranges[0], ranges[1]}, {any(0), any(1)}};
}

__device__ inline void include(Summary& sum, const Summary& part) {
  for (int i = 0; i < 2; ++i)
    sum.every[i] = sum.every[i].common(part.every[i]), sum.any[i] = sum.any[i].around(part.any[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS) summarize(const __grid_constant__ Params p) {
  const FlashMask& mask = p.mask;
  const int count = mask.summaries_of(p.level), lane = threadIdx.x % 32;
  const i64 warp = thread_index() / 32, sequence = warp / count / p.heads;
  const int index = warp % count, head = warp / count % p.heads;
  begin_kernel(p.pdl);
  if (sequence >= p.sequences) return;

  Summary sum{{{0, NEVER}, {0, NEVER}}, {{NEVER, 0}, {NEVER, 0}}};
  if (p.level == 0)
    for (int key = index * TILE_KEYS + lane; key < lesser((index + 1) * TILE_KEYS, p.keys); key += 32)
      include(sum, summary_of_key(mask, sequence, head, key));
  else if (32 * index + lane < mask.summaries_of(p.level - 1))
    sum = mask.summary(sequence, head, p.level - 1, 32 * index + lane);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) include(sum, shuffle(sum, lane ^ distance));
  if (lane == 0) mask.summary(sequence, head, p.level, index) = sum;
}
