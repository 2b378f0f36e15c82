// paged_slots: the position of each query token in its sequence, and the slot of the paged cache that it goes to.
//
// Compiled in, beside the constants of pages.cuh:
//   RATIO     tokens per key of the cache. Only the last of them gets the slot
//   THREADS
#include "attention/pages.cuh"

struct Params {
  Batch<> batch;
  PageTable<> table;
  i64 *positions, *slots;  // [tokens]
  i64 tokens;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) paged_slots(const __grid_constant__ Params p) {
  const i64 token = thread_index();
  begin_kernel(p.pdl);
  p.batch.check();
  if (token >= p.tokens) return;

  const Sequence sequence = p.batch.sequence_of(token);
  const i64 position = sequence.keys - sequence.queries + (QUERY_OFFSETS ? token - sequence.first_query : 0);
  const bool exists = in_range(position, sequence.keys);
  const u32 key = u32(position) / RATIO;
  const i64 page = exists && u32(position + 1) % RATIO == 0 ? p.table.page_of(sequence.index, key) : -1;
  p.positions[token] = exists ? position : 0;
  p.slots[token] = page >= 0 ? page * PAGE + p.table.slot_of(0, key) : -1;
}
