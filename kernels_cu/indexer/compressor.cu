// Compressor: pools the last tokens into one key, for each query that completes a group of RATIO tokens.
//
//   for each such query:
//     key = sum over the window of softmax(gate + bias) * kv, for each column
//     out = rotate(key * rsqrt(mean(key * key) + eps) * weight)
//
// A team takes a *span*: up to RATIO queries of one sequence, of which at most one completes a group. The others get
// zeros. A thread has RUN columns of every SPLITS-th piece of the window, so it needs no other thread for its softmax.
// The order of each sum follows from the constants alone, so a key's bits do not depend on the batch.
//
// Compiled in, beside the constants of pages.cuh and rope.cuh:
//   Kv, Gate, Bias, Weight, Out                     element types
//   KV_WIDTH, GATE_WIDTH, BIAS_WIDTH, WEIGHT_WIDTH  their alignment, in elements
//   KEY_SIZE, RATIO
//   GROUPS             those of a window: 2 where windows overlap, and else 1
//   RUN                the columns of a thread, which hold whole pairs of the rotation
//   HELD               the tokens of a piece, which a thread holds at once
//   SPLITS             the threads of a block that share a run of columns
//   BLOCKS             those that have to fit a multiprocessor
//   SHARED_BYTES
//   THREADS, CLUSTER   the blocks of a cluster share out the columns
#include "attention/pages.cuh"
#include "include/team.cuh"
#include "rotary/rope.cuh"

struct Params {
  Batch<> batch;
  PageTable<> table;
  View<const Kv, 2> kv;  // [page, row]
  View<const Gate, 2> gates;
  View<const Bias, 1> bias;
  const Weight* weight;
  Rope rope;
  View<Out, 1> out;
  float eps;
  Pdl pdl;
};

constexpr int WINDOW = GROUPS * RATIO, LANES = THREADS / SPLITS, UNROTATED = KEY_SIZE - ROTARY_DIM;
constexpr int PAGE_RUN = common_divisor(common_divisor(PAGE_SIZE, RATIO), HELD);  // tokens that share a page for sure
constexpr float LOWEST = -3.402823466e38f;

using Run = Vec<float, RUN>;
using Threads = Team<THREADS, CLUSTER>;

struct Span {
  int sequence, keys;
  int first_query, queries;  // there are none if the span is a spare one
  int position;              // of the first query
};

// The spans of sequence i are numbered from first_query / RATIO + i on, which leaves room for all of them. So the grid
// does not depend on what the arrays hold, and no step has to count them first. The whole warp has to call it.
__device__ inline Span span_of(const Batch<>& batch, i64 number) {
  const auto first_span = [&](u32 i) { return i64(batch.query_offsets[i] / RATIO) + i; };
  const auto ends_later = [&](u32 i) { return first_span(i + 1) > number; };
  const i64 index = QUERY_OFFSETS ? warp_first_true(0, batch.sequences, ends_later) : number;
  if (index >= batch.count) return {};
  const Sequence sequence = batch[index];
  const i64 skipped = QUERY_OFFSETS ? (number - first_span(index)) * RATIO : 0;
  if (!in_range(skipped, sequence.queries)) return {};
  const int left = sequence.queries - skipped, first = QUERY_OFFSETS ? sequence.first_query + skipped : index;
  return {sequence.index, sequence.keys, first, lesser(left, RATIO), sequence.keys - left};
}

// The softmax-weighted sum of some tokens' values in one column. Gates are relative to `top`, which is always finite.
struct Pool {
  float top = LOWEST, weight = 0, sum = 0;

  __device__ float weight_of(float gate) const { return fast_exp2((gate - top) * LOG2_E); }

  __device__ void raise_top(float to) {
    const float old = top;
    top = fmaxf(top, to);
    weight *= weight_of(old);
    sum *= weight_of(old);
  }

  __device__ void add(float gate, float its_weight, float its_sum) {
    weight += weight_of(gate) * its_weight;
    sum += weight_of(gate) * its_sum;
  }
};

struct Shared {
  Threads::Mailboxes mailboxes;
  Pool pools[SPLITS > 1 ? RUN : 1][SPLITS][LANES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Adds the HELD tokens from `first` on, of the window whose last group starts at position `start`.
__device__ inline void pool_piece(const Params& p, Vec<Pool, RUN>& pools, int sequence, int start, int first,
                                  int column) {
  const auto is_earlier = [&](int i) { return GROUPS == 2 && first + i < RATIO; };
  const auto exists = [&](int i) { return (start > 0 || !is_earlier(i)) && (WINDOW % HELD == 0 || first + i < WINDOW); };
  const auto position = [&](int i) { return exists(i) ? start - (WINDOW - RATIO) + first + i : 0; };
  const auto half = [&](int i) { return GROUPS == 2 && !is_earlier(i) ? KEY_SIZE : 0; };

  Page pages[HELD / PAGE_RUN];
#pragma unroll
  for (int i = 0; i < HELD; i += PAGE_RUN) pages[i / PAGE_RUN] = p.table.entry_of(sequence, position(i), exists(i));
#pragma unroll
  for (int i = 0; i < HELD; i += PAGE_RUN)
    pages[i / PAGE_RUN] = p.table.checked(pages[i / PAGE_RUN], sequence, position(i), exists(i));
  if (p.table.pages == 0) return;

  // A token without a page reads page 0, since behind a branch each load would wait for the one before.
  Vec<Kv, RUN> values[HELD];
  Vec<Gate, RUN> gates[HELD];
  Vec<Bias, RUN> biases[HELD];
#pragma unroll
  for (int run = 0; run < HELD; run += PAGE_RUN) {
    const u32 page = greater<int>(pages[run / PAGE_RUN], 0), row = p.table.slot_of(0, position(run));
    const Gate* gate = p.gates.row(page, row) + column + half(run);
    const Kv* value = p.kv.row(page, row) + column + half(run);
    const Bias* bias = p.bias.row(u32(first + run) % RATIO) + column + half(run);
#pragma unroll
    for (int i = 0; i < PAGE_RUN; ++i) {
      gates[run + i] = load<RUN, GATE_WIDTH>(gate + i * p.gates.stride[1]);
      values[run + i] = load<RUN, KV_WIDTH>(value + i * p.kv.stride[1]);
      biases[run + i] = load<RUN, BIAS_WIDTH>(bias + i * p.bias.stride[0]);
    }
  }

#pragma unroll
  for (int j = 0; j < RUN; ++j) {
    float biased[HELD], top = LOWEST;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float sum = float(widen(gates[i][j])) + float(widen(biases[i][j]));
      top = fmaxf(top, biased[i] = exists(i) ? sum : -infinity());
    }
    pools[j].raise_top(top);
#pragma unroll
    for (int i = 0; i < HELD; ++i) pools[j].add(biased[i], 1, exists(i) ? widen(values[i][j]) : 0);
  }
}

// Afterwards, the threads of split 0 have the pools of the whole window.
__device__ inline void merge_splits(Vec<Pool, RUN>& pools, int split, int lane) {
  auto& posted = dynamic_shared<Shared>().pools;
#pragma unroll
  for (int j = 0; j < RUN; ++j) posted[j][split][lane] = pools[j];
  __syncthreads();
  for (int other = 1; split == 0 && other < SPLITS; ++other)
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      const Pool pool = posted[j][other][lane];
      pools[j].raise_top(pool.top);
      pools[j].add(pool.top, pool.weight, pool.sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) compress(const __grid_constant__ Params p) {
  const int split = SPLITS > 1 ? threadIdx.x / LANES : 0, lane = threadIdx.x % LANES;
  const int column = (Threads::rank() * LANES + lane) * RUN;
  const bool has_columns = CLUSTER * LANES * RUN == KEY_SIZE || column < KEY_SIZE;  // spare lanes stay for the sum
  Threads::assemble();
  begin_kernel(p.pdl);

  const Span span = span_of(p.batch, block_index() / CLUSTER);
  const int start = greater(span.position, 0) / RATIO * RATIO, last = start + RATIO - 1 - span.position;
  const bool completes = last < span.queries, has_angles = PAIRS == 0 || start < p.rope.rows;
#pragma unroll 1
  for (int query = split; has_columns && query < span.queries; query += SPLITS)
    if (query != last) store<RUN>(p.out.row(span.first_query + query) + column, Vec<Out, RUN>{});

  if (completes && has_angles) {
    const bool finishes = has_columns && split == 0, rotates = finishes && column >= UNROTATED;
    Vec<Weight, RUN> weight = {};
    Angles<RUN / 2> angles = {};
    if (finishes) weight = load<RUN, WEIGHT_WIDTH>(p.weight + column);
    if (rotates) angles = p.rope.angles<RUN / 2>({start}, (column - UNROTATED) / 2);

    Vec<Pool, RUN> pools;
#pragma unroll 1
    for (int first = split * HELD; has_columns && first < WINDOW; first += SPLITS * HELD)
      pool_piece(p, pools, span.sequence, start, first, column);
    if constexpr (SPLITS > 1) merge_splits(pools, split, lane);

    Run key;
    float squares = 0;
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      key[j] = finishes ? __fdividef(pools[j].sum, pools[j].weight) : 0;
      squares += key[j] * key[j];
    }
    squares = Threads{dynamic_shared<Shared>().mailboxes}.reduce(squares, [](float a, float b) { return a + b; });
    const float gain = rsqrtf(squares * (1.0f / KEY_SIZE) + p.eps);
#pragma unroll
    for (int j = 0; j < RUN; ++j) key[j] = key[j] * gain * float(widen(weight[j]));
    if (rotates) rotate_interleaved(key.element, angles);
    if (finishes) store<RUN, true>(p.out.row(span.first_query + last) + column, narrow<Out>(key));
  } else if (completes && Threads::thread() == 0) {
    p.rope.bad_position.report(span.sequence, span.keys);
  }
  p.batch.check();
}
