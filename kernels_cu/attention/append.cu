// The first half of flash_attn_with_kvcache: stores the new keys and values at the end of their sequences, and on the
// way rotates keys and queries by their places in the cache.
//
// Compiled in, beside the constants of pages.cuh and rope.cuh:
//   QUERY_HEADS   0 if nothing rotates
//   KEY_HEADS, HEAD_SIZE
//   VEC           elements per access
//   THREADS
#include "attention/pages.cuh"
#include "rotary/rope.cuh"

struct Params {
  Batch<> batch;  // with the new keys, of which each sequence has `added`
  View<Data, 3> query, rotated, key, value, key_cache, value_cache;  // [sequence or page, token, head]
  Rope rope;
  PageTable<> table;
  i64 tokens;      // of a sequence: its queries or its new keys, whichever are more
  i64 query_step;  // from one query's position to the next: 0 or 1
  Pdl pdl;
};

constexpr u32 HEADS = QUERY_HEADS + 2 * KEY_HEADS, LANES = HEAD_SIZE / (2 * VEC);

// Each of a head's LANES threads moves two vectors.
__device__ inline void move_head(const Data* from, Data* to, int lane, const Rope* rope, const Position& position) {
  const bool rotates = rope && lane < Rotor<VEC>::PER_HEAD;
  const auto start = [&](int side) { return rotates ? Rotor<VEC>::start(lane, side) : (2 * lane + side) * VEC; };
  Vec<Data, VEC> sides[2] = {load<VEC>(from + start(0)), load<VEC>(from + start(1))};
  if (rotates) Rotor<VEC>(*rope, position, lane).rotate(sides);
  for (int side = 0; side < 2; ++side) store<16, true>(to + start(side), sides[side]);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_to_cache(const __grid_constant__ Params p) {
  const u64 flat_head = thread_index() / LANES;
  const int lane = thread_index() % LANES, head = int(flat_head % HEADS) - QUERY_HEADS;  // negative for a query
  const i64 index = flat_head / HEADS / p.tokens, token = flat_head / HEADS % p.tokens;
  begin_kernel(p.pdl);
  p.batch.check();
  if (index >= p.batch.sequences || token >= (head < 0 ? p.batch.queries : p.batch.added)) return;

  const Sequence sequence = p.batch[index];
  const int keys = sequence.keys - sequence.hidden_keys();
  if (keys < p.batch.added) return;  // its length or its padding is bad
  const i64 place = sequence.first_key + keys - p.batch.added + token * (head < 0 ? p.query_step : 1);
  const Rope* rope = head < KEY_HEADS ? &p.rope : nullptr;
  if (rope && !rope->accepts({place}, index, true)) return;
  if (head < 0) {
    const int own = head + QUERY_HEADS;
    return move_head(p.query.row(index, token, own), p.rotated.row(index, token, own), lane, rope, {place});
  }

  const int page = p.table.page_of(index, place), slot = p.table.slot_of(0, place);
  if (page < 0) return;
  const auto &from = rope ? p.key : p.value, &to = rope ? p.key_cache : p.value_cache;
  move_head(from.row(index, token, head % KEY_HEADS), to.row(page, slot, head % KEY_HEADS), lane, rope, {place});
}
