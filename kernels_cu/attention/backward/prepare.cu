// The kernel before the main one of a backward pass. Its blocks have three jobs:
//
//   The first            writes the list of tasks.
//   Then `key_blocks`    zero the gradients of keys that belong to no sequence.
//   The others           each take a tile of queries of one head, write its statistics, and set its first turn.
//
// Compiled in, beside the constants of the headers:
//   COPIES_D_OUT   whether the main kernel cannot read d_out as it was given, and so reads a copy
#include "attention/backward/tasks.cuh"
#include "attention/backward/turns.cuh"

struct Params : Backward {
  View<const Data, 4> given_d_out;  // [sequence, token, head, element]
  View<const Data, 3> out;
  View<const float, 3> lse, d_lse;  // d_lse may be null
  View<float, 3> delta;             // for a caller who wants it, or null
  Division division;
  int key_blocks, query_tiles;
  Pdl pdl;
};

__device__ inline void clear_padding(const Params& p, u32 block) {
  const u32 each = ceil_div<u32>(p.batch.keys, TILE_KEYS);
  const int index = block / each, first = block % each * TILE_KEYS;
  const auto& offsets = p.batch.key_offsets;
  const Sequence sequence =
      KEY_OFFSETS ? Sequence{0, 0, 0, offsets[0], offsets[p.batch.sequences] - offsets[0]} : p.batch[index];
  const Range own{first, lesser(first + TILE_KEYS, p.batch.keys)};
  for (int head = 0; head < KEY_HEADS; ++head) {
    p.clear_keys<THREADS>(index, own.common({0, sequence.first_key}), head);
    p.clear_keys<THREADS>(index, own.common({sequence.first_key + sequence.keys, NEVER}), head);
  }
}

__device__ inline Vec<Data, 8> d_out_at(const Params& p, int sequence, int token, int head, int element) {
  Vec<Data, 8> chunk;
  if (!COPIES_D_OUT) chunk = load<8>(p.d_out.row(sequence, token, head) + element);
  for (int i = 0; COPIES_D_OUT && i < 8; ++i) chunk[i] = *p.given_d_out.row(sequence, token, head, element + i);
  return chunk;
}

// Computes the dot product of out and d_out for each of the `rows` rows from `token` on.
__device__ inline void find_dot_products(const Params& p, int sequence, int token, int head, int rows, float* dots) {
  constexpr int LANES = VALUE_SIZE > 128 ? 32 : VALUE_SIZE > 64 ? 16 : 8, AT_ONCE = THREADS / LANES;
  constexpr int PASSES = ceil_div(TILE_QUERIES, AT_ONCE);
  float sums[PASSES] = {};
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass)
#pragma unroll
    for (int first = 0; first < VALUE_SIZE; first += 8 * LANES) {
      // Threads with nothing to read repeat another's load, since a branch would keep the loads from overlapping.
      const int row = pass * AT_ONCE + threadIdx.x / LANES, element = first + threadIdx.x % LANES * 8;
      const int own = token + lesser(row, rows - 1), own_element = lesser(element, VALUE_SIZE - 8);
      const Vec<Data, 8> d_out = d_out_at(p, sequence, own, head, own_element);
      const Vec<Data, 8> out = load<8>(p.out.row(sequence, own, head) + own_element);
      if (COPIES_D_OUT && row < rows && element < VALUE_SIZE)
        store<8, true>(const_cast<Data*>(p.d_out.row(sequence, own, head)) + element, d_out);
      for (int i = 0; i < 8; ++i) sums[pass] += element < VALUE_SIZE ? widen(d_out[i]) * widen(out[i]) : 0;
    }
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const float dot = reduce_lanes<LANES>(sums[pass], [](float a, float b) { return a + b; });
    if (const int row = pass * AT_ONCE + threadIdx.x / LANES; threadIdx.x % LANES == 0 && row < rows) dots[row] = dot;
  }
}

__device__ inline void prepare_queries(const Params& p, u32 tile, int head) {
  __shared__ float dots[TILE_QUERIES];
  const auto starts_later = [&](u32 i) { return p.first_tile_of(i, p.batch.query_offsets[i]) > tile; };
  const u32 sequences = p.batch.sequences, later = QUERY_OFFSETS ? warp_first_true(0, sequences + 1, starts_later) : 0;
  if (QUERY_OFFSETS && !ANY_START && later == 0) return;  // the first offset is bad
  const Sequence sequence = p.batch[!QUERY_OFFSETS ? tile / p.first_tile_of(1, 0) : later ? later - 1 : sequences + 1];
  const u32 number = tile - p.first_tile_of(sequence.index, sequence.first_query);
  if (number >= ceil_div<u32>(sequence.queries, TILE_QUERIES)) return;
  const Range queries = query_tile(sequence, number * TILE_QUERIES);
  const int token = sequence.first_query + queries.first, rows = queries.end - queries.first;

  const int own = token + lesser<int>(threadIdx.x, rows - 1);
  const float lse = threadIdx.x < rows ? *p.lse.row(sequence.index, own, head) : 0;
  const float d_lse = threadIdx.x < rows && p.d_lse.data ? *p.d_lse.row(sequence.index, own, head) : 0;
  find_dot_products(p, sequence.index, token, head, rows, dots);
  __syncthreads();
  if (threadIdx.x < rows) {
    const bool has_weights = fabsf(lse) != infinity() && sequence.index < p.batch.sequences;
    const u32 place = p.token_of(sequence, queries.first + threadIdx.x);
    p.statistics.row(0, head)[place] = has_weights ? lse * LOG2_E : infinity();
    p.statistics.row(1, head)[place] = has_weights ? d_lse - dots[threadIdx.x] : 0;
    if (p.delta.data) *p.delta.row(sequence.index, own, head) = has_weights ? dots[threadIdx.x] - d_lse : 0;
  }

  const int first = p.next_key_tile(sequence, head, queries, 0);
  if (first < 0) p.clear_rows<THREADS, HEAD_SIZE>(p.d_query, sequence.index, {token, token + rows}, head);
  else if (threadIdx.x < ROUNDS) p.turns_of(sequence, head, queries.first)[threadIdx.x] = Turn::start_at(first);
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Params p) {
  begin_kernel(p.pdl);
  p.batch.check();
  const i64 block = block_index() - 1, query_block = block - p.key_blocks;
  if (block < 0) write_tasks(p, p.division);
  else if (query_block < 0) clear_padding(p, block);
  else if (query_block / HEADS < p.query_tiles) prepare_queries(p, query_block / HEADS, query_block % HEADS);
}
