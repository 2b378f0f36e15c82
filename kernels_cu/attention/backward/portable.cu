// Attention's backward pass on mma.sync, for every GPU from sm_75 on. problem.cuh explains the terms.
//
//   for each step:  S^T = K Q^T;  dP^T = V dO^T;  P^T and dS^T to shared memory
//                   dV += P^T dO;  dK += dS^T Q;  dQ = its sums so far + dS K
//
// Both operands of each product come from shared memory. So the warps can divide each result in the way that takes the
// fewest reads, and one loop serves every head size. A block has dQ to itself during its turn, and needs no atomics.
//
// Compiled in, beside the constants of the headers:
//   STAGES             2 if the next queries are fetched during a whole step, or 1 if only during its last product
//   VALUES_IN_SHARED   false if there is no room for them, and the products read them from global memory
//   SHARED_BYTES, THREADS
#include "attention/backward/scores.cuh"
#include "include/mma/panels.cuh"
#include "include/mma/warp.cuh"

struct Params : Backward {
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32;
// These warps each have a duty that takes a trip to memory. All come at the start of a step, so that they overlap.
enum Duty { SCHEDULES, PASSES_TURN, TAKES_TURN };
static_assert(ORDERED && ROUNDS == 1);

// A warp's part of a matrix whose sizes are powers of two. It is about square. A small matrix leaves warps idle.
template <int ALL_ROWS, int ALL_COLUMNS> struct Part {
  static constexpr int AREA = greater(ALL_ROWS * ALL_COLUMNS / WARPS, 256);
  static constexpr int ROWS = greater(lesser(AREA >= 1024 ? 32 : 16, ALL_ROWS), AREA / ALL_COLUMNS);
  static constexpr int COLUMNS = AREA / ROWS, DOWN = ALL_ROWS / ROWS, COUNT = ALL_ROWS * ALL_COLUMNS / AREA;
  using Matrix = Accumulators<ROWS, COLUMNS>;

  __device__ static bool exists(u32 warp) { return COUNT == WARPS || warp < COUNT; }

  // The corner of an idle warp lies below the matrix.
  __device__ static Corner corner(u32 warp) {
    return exists(warp) ? Corner{int(warp % DOWN * ROWS), int(warp / DOWN * COLUMNS)} : Corner{ALL_ROWS, 0};
  }
};
using ScorePart = Part<TILE_KEYS, TILE_QUERIES>;
using KeyPart = Part<TILE_KEYS, KEY_WIDTH>;
using ValuePart = Part<TILE_KEYS, VALUE_WIDTH>;
using QueryPart = Part<TILE_QUERIES, KEY_WIDTH>;

struct Shared {
  Panels<TILE_KEYS, KEY_WIDTH> keys;
  Panels<VALUES_IN_SHARED ? TILE_KEYS : 8, VALUES_IN_SHARED ? VALUE_WIDTH : 8> values;
  Panels<TILE_QUERIES, KEY_WIDTH> queries[STAGES];
  Panels<TILE_QUERIES, VALUE_WIDTH> d_outs[STAGES];
  Panels<TILE_KEYS, 2 * TILE_QUERIES> weights;  // P^T, and beside it dS^T
  Statistics statistics[STAGES];
  Steps<4> steps;
  bool is_first[2];  // whether the block is the first to add to a step's dQ
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Starts to copy the rows from `top` on of a sequence that starts at token `origin`. Those not `wanted` become zeros.
template <int SIZE, int COUNT, int WIDTH>
__device__ __forceinline__ void fetch(Panels<COUNT, WIDTH>& tile, const View<const Data, 3>& array, int sequence,
                                      int origin, int head, int top, Range wanted) {
  const u32 row = fresh_thread() / 8, chunk = fresh_thread() % 8;
  const Data* source = array.row(sequence, u32(origin) + top + row, head) + 8 * chunk;
  if ((COUNT < THREADS / 8 && row >= COUNT) || (WIDTH < 64 && 8 * chunk >= WIDTH)) return;
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS / 8, source += THREADS / 8 * array.stride[1])
#pragma unroll
    for (int left = 0; left < WIDTH; left += 64) {
      const bool exists = wanted.holds(top + first + row) && (left + 64 <= SIZE || left + 8 * chunk < SIZE);
      copy_async<16, false>(&tile.at(left / 64, first, row, chunk), source + left, exists);
    }
}

struct Worker {
  const Params& p;
  Shared& shared;
  const u32 warp;

  KeyPart::Matrix d_key;
  ValuePart::Matrix d_value;

  __device__ __forceinline__ void fetch_keys(const Step& step) {
    if (step.flags & FINISHED) return;
    const Task task = step.task;
    const Range seen = p.seen_keys(task.sequence);
    const int index = task.sequence.index, origin = task.sequence.first_key, head = task.key_head();
    fetch<HEAD_SIZE>(shared.keys, p.key, index, origin, head, task.first_key, seen);
    if (VALUES_IN_SHARED) fetch<VALUE_SIZE>(shared.values, p.value, index, origin, head, task.first_key, seen);
  }

  __device__ __forceinline__ void fetch_queries(u32 n) {
    const Step step = shared.steps[n];
    if (step.flags & FINISHED) return;
    const Range seeing = p.seeing_queries(step.task.sequence);
    const int index = step.task.sequence.index, origin = step.task.sequence.first_query;
    fetch<HEAD_SIZE>(shared.queries[n % STAGES], p.query, index, origin, step.head, step.first_query, seeing);
    fetch<VALUE_SIZE>(shared.d_outs[n % STAGES], p.d_out, index, origin, step.head, step.first_query, seeing);
    shared.statistics[n % STAGES].fetch<THREADS>(p, step);
  }

  // Reads blocks of the values from global memory, in the form that `blocks_of` gives.
  __device__ auto distant_values(const Task& task, int first) const {
    return [&, first](int top, int depth) {
      Words words;
      for (int i = 0; i < 4; ++i) {
        const int key = task.first_key + first + top + row_of_lane(i % 2);
        const int element = depth + i / 2 * 8 + threadIdx.x % 4 * 2;
        const Data* row = p.value.row(task.sequence.index, u32(task.sequence.first_key) + key, task.key_head());
        const bool exists = p.seen_keys(task.sequence).holds(key) && element < VALUE_SIZE;
        words[i] = exists ? *reinterpret_cast<const u32*>(row + element) : 0;
      }
      return words;
    };
  }

  __device__ __forceinline__ void find_weights(u32 n, u32 flags) {
    const Step& step = shared.steps[n];
    const Corner corner = ScorePart::corner(warp);
    const Statistics& statistics = shared.statistics[n % STAGES];
    ScorePart::Matrix scores, d_probabilities;
    PerColumn<ScorePart::COLUMNS> lse, minus_delta;
    LeftOperand<ScorePart::ROWS, ScorePart::COLUMNS> rounded;
    const StepOptions options(p.scoring, step, corner);

    add_product_of_blocks<Data, KEY_SUMS>(scores, blocks_of<true, ALONG_ROWS>(shared.keys, corner.top),
                                          blocks_of<false, ALONG_ROWS>(shared.queries[n % STAGES], corner.left));
    lse.read(statistics.lse + corner.left);
    if (flags & MASKED) {
      HiddenQueries<ScorePart::ROWS, ScorePart::COLUMNS> hidden;
      hidden.find(p, step, flags, corner);
      find_probabilities(p.scoring, options, scores, lse, hidden, rounded);
    } else {
      find_probabilities(p.scoring, options, scores, lse, NoneHidden(), rounded);
    }
    store_operand(shared.weights, corner.top, corner.left, rounded);

    if (!DROPOUT) minus_delta.read(statistics.minus_delta + corner.left), minus_delta.fill(d_probabilities);
    const auto d_outs = blocks_of<false, ALONG_ROWS>(shared.d_outs[n % STAGES], corner.left);
    const auto add = [&](auto values) { add_product_of_blocks<Data, VALUE_SUMS>(d_probabilities, values, d_outs); };
    if (VALUES_IN_SHARED) add(blocks_of<true, ALONG_ROWS>(shared.values, corner.top));
    else add(distant_values(step.task, corner.top));
    find_d_scores(p.scoring.dropout, scores, d_probabilities, statistics.minus_delta + corner.left, rounded);
    store_operand(shared.weights, corner.top, TILE_QUERIES + corner.left, rounded);
  }

  // matrix += the weights from column `first` on, times the tile.
  template <class Part, class Tile>
  __device__ __forceinline__ void add_weighted(typename Part::Matrix& matrix, int first, Tile& tile) {
    if (!Part::exists(warp)) return;
    const Corner corner = Part::corner(warp);
    add_product_of_blocks<Data, TILE_QUERIES>(matrix, blocks_of<true, ALONG_ROWS>(shared.weights, corner.top, first),
                                              blocks_of<false, ACROSS_ROWS>(tile, corner.left));
  }

  __device__ Sums<KEY_WIDTH> sums_of(const Step& step) const {
    const int rows = __shfl_sync(FULL_WARP, step.query_rows(), 0);
    return {p.sums_of(step.task.sequence, step.head, step.first_query), rows, KEY_SUMS};
  }

  __device__ __forceinline__ void find_gradients(u32 n, u32 flags) {
    const Step& step = shared.steps[n];
    QueryPart::Matrix d_query;
    if (!__shfl_sync(FULL_WARP, shared.is_first[n % 2], 0)) sums_of(step).load_into(d_query, QueryPart::corner(warp));
    add_weighted<ValuePart>(d_value, 0, shared.d_outs[n % STAGES]);
    add_weighted<KeyPart>(d_key, TILE_QUERIES, shared.queries[n % STAGES]);
    if (STAGES == 1) __syncthreads(), fetch_queries(n + 1);

    if (!QueryPart::exists(warp)) return;
    const Corner corner = QueryPart::corner(warp);
    const auto d_scores = blocks_of<true, ACROSS_ROWS>(shared.weights, TILE_QUERIES + corner.top);
    add_product_of_blocks<Data, TILE_KEYS>(d_query, d_scores, blocks_of<false, ACROSS_ROWS>(shared.keys, corner.left));
    if (flags & COMPLETES) store_d_query(p, step, d_query, corner);
    else sums_of(step).store_from(d_query, corner);
  }

  __device__ bool has_duty(Duty duty) const { return warp == duty && fresh_thread() % 32 == 0; }

  __device__ void take_turn(u32 n) {
    Turn turn(p, shared.steps[n]);
    turn.take();
    shared.is_first[n % 2] = turn.is_first;
  }

  __device__ void pass_turn(u32 n) const {
    Turn turn(p, shared.steps[n]);
    turn.is_first = shared.is_first[n % 2];
    if (!turn.is_last) turn.pass();
  }

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (u32 n = 0; n < 2 && warp == SCHEDULES; ++n) shared.steps.find(p, n);
    __syncthreads();
    fetch_keys(shared.steps[0]), fetch_queries(0);

#pragma unroll 1
    for (u32 n = 0;; ++n) {
      commit_copies(), wait_for_copies<0>();
      __syncthreads();  // the step's tiles have landed, and the previous one's sums are written
      const u32 flags = __shfl_sync(FULL_WARP, shared.steps[n].flags, 0);
      if (n > 0 && has_duty(PASSES_TURN)) pass_turn(n - 1);
      if (flags & FINISHED) return;
      if (has_duty(TAKES_TURN)) take_turn(n);
      if (STAGES == 2) fetch_queries(n + 1);
      if (warp == SCHEDULES) shared.steps.find(p, n + 2);
      __syncwarp();

      if (ScorePart::exists(warp)) find_weights(n, flags);
      __syncthreads();  // the weights are written, and it is this block's turn
      find_gradients(n, flags);

      if (flags & CLOSES) {
        __syncthreads();  // the keys are free
        fetch_keys(shared.steps[n + 1]);
        finish_task<WARPS>(p, shared.steps[n].task, d_key, KeyPart::corner(warp), d_value, ValuePart::corner(warp));
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) differentiate(const __grid_constant__ Params p) {
  const u32 warp = uniform_warp();
  p.pdl.wait_and_release();
  Worker{p, dynamic_shared<Shared>(), warp}.run();
}
