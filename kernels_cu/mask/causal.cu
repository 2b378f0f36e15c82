// AttnMaskQ for a causal mask, with or without a window. Once a key knows its sequence, its row has a closed form.
//
// Compiled in, beside the constants of batch.cuh:
//   KEYS   the keys per thread
#include "mask/batch.cuh"

struct Params {
  Batch batch;
  Mask mask;
  i64 window;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    mask_causal(const __grid_constant__ Params p) {
  const u32 first_key = thread_index() / 32 * 32 * KEYS + threadIdx.x % 32;
  prefetch_parameters(p);
  begin_kernel(p.pdl);
  const Batch& batch = p.batch;
  if (batch.check_offsets_if_spare(p.mask.key_blocks)) return;
  const int queries = batch.query_offsets[batch.sequences];
  for_each_key<KEYS>(batch, first_key, [&](int i, const Sequence& sequence) {
    const u32 key = first_key + 32 * i;
    const int first = sequence.causal_first(key);
    if (key < p.mask.keys) p.mask.write(key, first, sequence.window_end(key, first, p.window), queries);
  });
}
