// Attention on mma.sync, for every GPU from sm_75 on.
//
//   for each tile of keys:  scores = Q K^T;  weights = running softmax of the visible scores;  sums += weights V
//
// A warp owns WARP_ROWS rows of an item (see work.cuh), and keeps their scores and sums in registers: mma leaves scores
// in just the layout in which it takes weights. The warps of a team share a ring of STAGES tiles in shared memory,
// which they fill by asynchronous copies while they work on the oldest. The plan gives this one loop two shapes:
//
//   Prefill   The team is the block, with 128 rows or so. Many rows share each key, and the tensor cores are the limit.
//   Decode    The team is one warp, with 16 rows. Memory is the limit, and no warp ever waits for another.
//
// Compiled in, beside the constants of the headers:
//   STAGES, THREADS
//   PREFETCH             the keys that a warp asks for while the previous kernel still runs
//   QUERIES_IN_SHARED    where a warp keeps its queries, if registers are too few
//   SHARED_BYTES, BLOCKS the shared memory of a block, and how many blocks a multiprocessor is to hold
#include "attention/portable/formats.cuh"

struct Params : KeyValueProblem {
  View<const Data, 3> query;  // [sequence, token, head]
  Pdl pdl;
};

#include "attention/companions.cuh"

constexpr int TEAMS = THREADS / TEAM_THREADS;
static_assert(ROWS == TEAM_WARPS * WARP_ROWS);

struct Shared {
  Stage rings[TEAMS][STAGES];
};
using QueryWords = Words[SLABS][DEPTH / 16];
constexpr int QUERY_BYTES = QUERIES_IN_SHARED ? THREADS * sizeof(QueryWords) : 0;
static_assert(sizeof(Shared) + QUERY_BYTES <= SHARED_BYTES);

__device__ inline void sync_team() { TEAM_WARPS == 1 ? __syncwarp() : __syncthreads(); }

// A warp's queries as operands of mma. In shared memory too, each lane reads only what it wrote.
struct Queries {
  QueryWords in_registers;
  float factors[LANE_ROWS];

  __device__ static Words* in_shared(int slab, int step) {
    return reinterpret_cast<Words*>(&dynamic_shared<Shared>() + 1) + (slab * (DEPTH / 16) + step) * THREADS +
           threadIdx.x;
  }

  __device__ Words operand(int slab, int step) const {
    return QUERIES_IN_SHARED ? load<4>(in_shared(slab, step)->element) : in_registers[slab][step];
  }

  __device__ void read(const Params& p, const Item& item, int head, QueryPart (&parts)[2 * SLABS]) {
#pragma unroll
    for (int r = 0; r < 2 * SLABS; ++r)
      parts[r].read(item.row_in(p.query, own_row(r), head), r < LANE_ROWS && own_row(r) < item.rows);
  }

  __device__ void arrange(const Scoring& scoring, float key_scale, QueryPart (&parts)[2 * SLABS]) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      parts[r].to_operand();
      factors[r] = scoring.factor(key_scale * parts[r].gain);
    }
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
      for (int step = 0; step < DEPTH / 16; ++step) {
        const Words &upper = parts[2 * slab].words[step / 2], &lower = parts[2 * slab + 1].words[step / 2];
        const int i = step % 2 * 2;
        const Words operand{upper[i], lower[i], upper[i + 1], lower[i + 1]};
        if (QUERIES_IN_SHARED) *reinterpret_cast<uint4*>(in_shared(slab, step)) = bit_cast<uint4>(operand);
        else in_registers[slab][step] = operand;
      }
  }
};

__device__ inline void multiply_keys(const Queries& queries, Stage& stage, Scores& scores) {
#pragma unroll
  for (int j = 0; j < DEPTH / 32; ++j) {
    Words keys[TILE / 8];
#pragma unroll
    for (int n = 0; n < TILE / 8; ++n) keys[n] = key_operands(stage, 8 * n, 32 * j);
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      const int slab = i % SLABS, half = i / SLABS;
      const Words query = queries.operand(slab, 2 * j + half);
#pragma unroll
      for (int n = 0; n < TILE / 8; ++n)
        multiply_add<ScoreOperand>(scores.slabs[slab][n], query, keys[n][2 * half], keys[n][2 * half + 1]);
    }
  }
}

__device__ inline void multiply_values(Scores& weights, Stage& stage, Sums& sums) {
#pragma unroll
  for (int step = 0; step < TILE / 16; ++step) {
    Words operands[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) operands[slab] = weights.as_operand<SumOperand>(slab, step);
#pragma unroll
    for (int column = 0; column < SLICE; column += VALUE_STEP) {
      const auto values = value_operands(stage, 16 * step, column);
#pragma unroll
      for (int n = 0; n < VALUE_STEP / 8; ++n)
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
          multiply_add<SumOperand>(sums.slabs[slab][column / 8 + n], operands[slab], values[2 * n], values[2 * n + 1]);
    }
  }
}

// A piece keeps its sinks for the join, since they count once.
__device__ inline void store_rows(const Params& p, const Team& team, const Item& item, bool whole, bool opens,
                                  const RunningSoftmax (&softmax)[LANE_ROWS], Sums& sums) {
  const Results& results = p.results;
  const float value_scale = p.keys.values.scale(team.head);
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int row = own_row(r);
    const bool exists = row < item.rows;
    const float sink = whole ? results.sink(item.head_of(row, team.head)) : -infinity();
    const Normalization last(softmax[r].peak, softmax[r].mass(), sink);
    if (last.factor == 0)  // a row that sees no key is 0, even if its sums have met 0 * NaN
#pragma unroll
      for (int i = 0; i < Sums::LANE_COLUMNS; ++i) sums.at(r, i) = 0;
    Vec<float, 4> values[SLICE / 16];
    int column;
#pragma unroll
    for (int j = 0; j < SLICE / 16; ++j)
      values[j] = last.apply(gather_columns(&sums.at(r, 4 * j), &sums.at(r, 4 * j + 2), column), value_scale);

    if (exists && whole) {
      Data* out = item.row_in(results.out, row, team.head);
#pragma unroll
      for (int j = 0; j < SLICE / 16; ++j) results.store_values(out, team, column + 16 * j, values[j]);
      if (column == 0) results.store_lse(item, row, team, last.lse);
    } else if (exists) {
      const u32 piece = results.piece_row(team, team.number, opens, row);
#pragma unroll
      for (int j = 0; j < SLICE / 16; ++j) store<4, true>(results.piece_values(piece) + column + 16 * j, values[j]);
      if (column == 0) results.piece_lse(piece) = last.lse;
    }
  }
}

// Tiles [first, end) of an item, counted from the one with its first key.
__device__ inline void attend_to_tiles(const Params& p, const Team& team, u32 warp, const Item& item, u32 first,
                                       u32 end, bool whole) {
  Stage (&ring)[STAGES] = dynamic_shared<Shared>().rings[TEAMS > 1 ? warp : 0];
  const Mask& mask = p.work.mask;
  const Range unmasked = mask.keys_of_all(item.sequence, item.query_of(0), item.query_of(ROWS));
  const Range wanted = p.work.keys_of(item, first, end);
  Tiles tiles(p.flashmask, item, team.head, wanted), to_copy = tiles;
  const bool has_rows = TEAM_WARPS == 1 || warp * WARP_ROWS < item.rows;

  // The loads of pages, queries and the first tiles all go out before anything waits for the queries.
  Loader loader(p.keys, item.sequence, team.head, team.slice, wanted);
  Queries queries;
  QueryPart parts[2 * SLABS];
  queries.read(p, item, team.head, parts);
  sync_team();  // the previous item is done with the ring
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) {
    if (to_copy.more()) loader.copy_next(ring[stage], to_copy);
    commit_copies();
  }
  queries.arrange(p.scoring, p.keys.keys.scale(team.head), parts);

  RunningSoftmax softmax[LANE_ROWS];
  Sums sums;
#pragma unroll 1
  for (int stage = 0, free = STAGES - 1; tiles.more();
       tiles.advance(), free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    // Past this barrier, this tile has landed for all threads, and all are done with the stage of the one before.
    wait_for_copies<STAGES - 2>();
    sync_team();
    if (to_copy.more()) loader.copy_next(ring[free], to_copy);
    commit_copies();
    if (!has_rows) continue;

    Scores scores;
    multiply_keys(queries, ring[stage], scores);
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < Scores::LANE_COLUMNS; ++i)
        scores.at(r, i) = p.scoring.logit(scores.at(r, i), queries.factors[r]);
    const int first_key = tiles.first_key();
    if (!unmasked.holds({first_key, first_key + TILE})) apply_mask(mask, item, first_key, scores);
    if (tiles.is_partly_hidden()) apply_mask(hidden_bits(p.flashmask, item, team.head, first_key), item, scores);
    rescale(sums, raise_peaks(softmax, scores));
#pragma unroll
    for (int i = 0; i < Scores::LANE_COLUMNS; ++i)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) scores.at(r, i) = softmax[r].weigh(scores.at(r, i));
    multiply_values(scores, ring[stage], sums);
  }
  if (has_rows) store_rows(p, team, item, whole, first == 0, softmax, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attend(const __grid_constant__ Params p) {
  const u32 warp = uniform_warp();
  const u64 index = block_index() * TEAMS + warp / TEAM_WARPS;
  const Team team(index / LANES, index % LANES);
  prefetch_parameters(p);
  if (PREFETCH > 0 && p.pdl.may_start_early() && team.number < p.work.teams)
    prefetch_keys<PREFETCH>(p.work, p.keys, team.number, team.head);
  p.pdl.wait_and_release();  // only now, which join_pieces counts on
  if (team.number < p.work.teams && p.work.is_chosen())
    p.work.for_each_piece(team.number, [&](const Item& item, u32 first, u32 end, bool whole) {
      attend_to_tiles(p, team, warp, item, first, end, whole);
    });
  p.work.batch.check();
}
