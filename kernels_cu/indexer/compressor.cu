// Compressor: pools the last tokens into one key, for each query that completes a group of RATIO tokens.
//
//   for each such query:
//     key = sum over the window of softmax(gate + bias) * kv, for each column
//     out = rotate(key * rsqrt(mean(key * key) + eps) * weight)
//
// A team takes a *span*: up to RATIO queries of one sequence, of which at most one completes a group. The others get
// zeros. A thread has VEC columns of every SPLITS-th piece of the window, so it needs no other thread for its softmax.
// The order of each sum follows from the constants alone, so a key's bits do not depend on the batch.
//
// Compiled in, beside the constants of pages.cuh, rope.cuh and row_team.cuh, whose rows are keys:
//   Kv, Gate, Bias, Weight, Out              element types
//   KV_VEC, GATE_VEC, BIAS_VEC, WEIGHT_VEC   elements per access
//   RATIO
//   GROUPS     the groups of a window: 2 where windows overlap, and else 1
//   PIECE      the tokens that a thread holds at once
//   SPLITS     the threads that share a column
//   RESIDENT   the threads that have to fit a multiprocessor
#include "attention/pages.cuh"
#include "layer/row_team.cuh"
#include "rotary/rope.cuh"

struct Params {
  Batch<> batch;
  PageTable<> table;
  View<const Kv, 2> kv;  // [page, row]
  View<const Gate, 2> gates;
  View<const Bias, 1> bias;
  const Weight* weight;
  Rope rope;
  Out* out;
  float eps;
  Pdl pdl;
};

constexpr int WINDOW = GROUPS * RATIO, LANES = TEAM / SPLITS, UNROTATED = WIDTH - ROTARY_DIM;
constexpr int PAGE_RUN = common_divisor(common_divisor(PAGE_SIZE, RATIO), PIECE);  // tokens that always share a page
constexpr float LOWEST = -3.402823466e38f;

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

// Adds the PIECE tokens from `first` on, of the window whose last group starts at position `start`.
__device__ inline void pool_piece(const Params& p, Vec<Pool, VEC>& pools, int sequence, int start, int first,
                                  int column) {
  const auto is_earlier = [&](int i) { return GROUPS == 2 && first + i < RATIO; };
  const auto in_window = [&](int i) { return WINDOW % PIECE == 0 || first + i < WINDOW; };
  const auto exists = [&](int i) { return (start > 0 || !is_earlier(i)) && in_window(i); };
  const auto position = [&](int i) { return exists(i) ? start - (WINDOW - RATIO) + first + i : 0; };
  const auto half = [&](int i) { return GROUPS == 2 && !is_earlier(i) ? WIDTH : 0; };

  Page pages[PIECE / PAGE_RUN];
#pragma unroll
  for (int i = 0; i < PIECE; i += PAGE_RUN) pages[i / PAGE_RUN] = p.table.entry_of(sequence, position(i), exists(i));
#pragma unroll
  for (int i = 0; i < PIECE; i += PAGE_RUN)
    pages[i / PAGE_RUN] = p.table.checked(pages[i / PAGE_RUN], sequence, position(i), exists(i));
  if (p.table.pages == 0) return;

  // A token without a page reads page 0, since behind a branch each load would wait for the one before.
  Vec<Kv, VEC> values[PIECE];
  Vec<Gate, VEC> gates[PIECE];
  Vec<Bias, VEC> biases[PIECE];
#pragma unroll
  for (int run = 0; run < PIECE; run += PAGE_RUN) {
    const u32 page = greater<int>(pages[run / PAGE_RUN], 0), row = p.table.slot_of(0, position(run));
    const Gate* gate = p.gates.row(page, row) + column + half(run);
    const Kv* value = p.kv.row(page, row) + column + half(run);
    const Bias* bias = p.bias.row(u32(first + run) % RATIO) + column + half(run);
#pragma unroll
    for (int i = 0; i < PAGE_RUN; ++i) {
      gates[run + i] = load<VEC, GATE_VEC>(gate + i * p.gates.stride[1]);
      values[run + i] = load<VEC, KV_VEC>(value + i * p.kv.stride[1]);
      biases[run + i] = load<VEC, BIAS_VEC>(bias + i * p.bias.stride[0]);
    }
  }

#pragma unroll
  for (int j = 0; j < VEC; ++j) {
    float biased[PIECE], top = LOWEST;
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const float sum = float(widen(gates[i][j])) + float(widen(biases[i][j]));
      top = fmaxf(top, biased[i] = exists(i) ? sum : -infinity());
    }
    pools[j].raise_top(top);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) pools[j].add(biased[i], 1, exists(i) ? widen(values[i][j]) : 0);
  }
}

// Afterwards, the threads of split 0 have the pools of the whole window.
__device__ inline void merge_splits(Vec<Pool, VEC>& pools, int split, int lane) {
  __shared__ Vec<float, 3> posted[VEC][greater(SPLITS - 1, 1)][LANES];
#pragma unroll
  for (int j = 0; j < VEC; ++j)
    if (split > 0) posted[j][split - 1][lane] = bit_cast<Vec<float, 3>>(pools[j]);
  __syncthreads();
  for (int other = 0; split == 0 && other < SPLITS - 1; ++other)
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      const Pool pool = bit_cast<Pool>(posted[j][other][lane]);
      pools[j].raise_top(pool.top);
      pools[j].add(pool.top, pool.weight, pool.sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT / THREADS) compress(const __grid_constant__ Params p) {
  __shared__ float of_warp[1][THREADS / 32];
  const int split = SPLITS > 1 ? threadIdx.x / LANES : 0, lane = threadIdx.x % LANES, column = lane * VEC;
  const bool has_columns = LANES * VEC == WIDTH || column < WIDTH;  // spare lanes stay for the sum of squares
  const bool finishes = has_columns && split == 0, rotates = finishes && column >= UNROTATED;
  begin_kernel(p.pdl);

  const Span span = span_of(p.batch, block_index() * TEAMS + (TEAMS > 1 ? uniform_warp() : 0));
  const int start = greater(span.position, 0) / RATIO * RATIO, last = start + RATIO - 1 - span.position;
  const bool completes = last < span.queries, has_key = completes && (PAIRS == 0 || start < p.rope.rows);
  Out* const out = p.out + i64(span.first_query) * WIDTH + column;

  // Calls visit(first) for each of this thread's pieces. Between them go the zeros, so that writes overlap reads.
  const auto for_each_piece = [&](auto visit) {
#pragma unroll 1
    for (int first = split * PIECE; has_columns && first < WINDOW; first += SPLITS * PIECE) {
      visit(first);
#pragma unroll
      for (int i = 0; i < lesser(PIECE, RATIO); ++i)
        if (first + i < span.queries && first + i != last) store(out + (first + i) * WIDTH, Vec<Out, VEC>{});
    }
  };

  if (has_key) {
    Vec<Weight, VEC> weight = {};
    Angles<VEC / 2> angles = {};
    const auto load_factors = [&] {
      if (finishes) weight = load<VEC, WEIGHT_VEC>(p.weight + column);
      if (rotates) angles = p.rope.angles<VEC / 2>({start}, (column - UNROTATED) / 2);
    };

    // A short window cannot afford another trip to memory, nor a long one the registers.
    Vec<Pool, VEC> pools;
    if (SPLITS == 1) load_factors();
    for_each_piece([&](int first) { pool_piece(p, pools, span.sequence, start, first, column); });
    if constexpr (SPLITS > 1) {
      load_factors();
      merge_splits(pools, split, lane);
    }

    Vec<float, VEC> key;
    float squares = 0;
#pragma unroll
    for (int j = 0; j < VEC; ++j) {
      key[j] = finishes ? __fdividef(pools[j].sum, pools[j].weight) : 0;
      squares += key[j] * key[j];
    }
    const float gain = rsqrtf(sum_over_threads<TEAM, 1>({squares}, of_warp)[0] * (1.0f / WIDTH) + p.eps);
#pragma unroll
    for (int j = 0; j < VEC; ++j) key[j] = key[j] * gain * float(widen(weight[j]));
    if (rotates) rotate_interleaved(key.element, angles);
    if (finishes) store<VEC, true>(out + last * WIDTH, narrow<Out>(key));
  } else {
    if (completes && threadIdx.x % TEAM == 0) p.rope.bad_position.report(span.sequence, span.keys);
    for_each_piece([](int) {});
  }
  p.batch.check();
}
