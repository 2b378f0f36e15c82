// Attention on mma.sync, for every GPU from sm_75 on.
//
//   for each tile of keys:  scores = Q K^T;  P = online softmax of the visible scores;  output += P V
//
// A warp owns WARP_ROWS rows of a work tile (see scheduler.cuh), and keeps their scores and output in registers. The
// warps of a worker share a ring of STAGES tiles in shared memory, which they fill with asynchronous copies while they
// work on the oldest tile. The planner gives this loop one of two kinds of shape:
//
//   Wide   The worker is the block. Many rows share each key, and the tensor cores are the limit.
//   Thin   The worker is one warp, with up to 32 rows. Memory is the limit, and no warp ever waits for another.
//
// Compiled in, beside the constants of the headers:
//   STAGES, THREADS
//   PREFETCH             the keys that a warp prefetches while the previous kernel still runs
//   QUERIES_IN_SHARED    whether a warp keeps its queries in shared memory, for lack of registers
//   SHARED_BYTES, BLOCKS the shared memory of a block, and how many blocks a multiprocessor is to hold
#include "attention/portable/formats.cuh"
#include "include/mma/warp.cuh"

struct Params : KeyValueProblem {
  Pdl pdl;
};

constexpr int SLABS = Scores::SLABS;
static_assert(TILE_ROWS == ROW_WARPS * WARP_ROWS && THREADS == WORKERS * ROW_THREADS);
static_assert(WORKERS == 1 || ROW_WARPS == 1);

struct Shared {
  Stage rings[WORKERS][STAGES];
};
using QueryWords = Words[SLABS][DEPTH / 16];
constexpr int QUERY_BYTES = QUERIES_IN_SHARED ? THREADS * sizeof(QueryWords) : 0;
static_assert(sizeof(Shared) + QUERY_BYTES <= SHARED_BYTES && TEAM_BYTES <= SHARED_BYTES);

__device__ inline void sync_worker() { ROW_WARPS == 1 ? __syncwarp() : __syncthreads(); }

// A warp's queries as operands of mma. If they are in shared memory, each lane reads back only what it wrote.
struct Queries {
  QueryWords in_registers;
  PerRow<WARP_ROWS> factors;

  __device__ static Words* in_shared(int slab, int step) {
    return reinterpret_cast<Words*>(&dynamic_shared<Shared>() + 1) + (slab * (DEPTH / 16) + step) * THREADS +
           threadIdx.x;
  }

  __device__ Words operand(int slab, int step) const {
    return QUERIES_IN_SHARED ? load<4>(in_shared(slab, step)->element) : in_registers[slab][step];
  }

  __device__ void read(const Params& p, const WorkTile& tile, QueryPart (&parts)[2 * SLABS]) {
#pragma unroll
    for (int r = 0; r < 2 * SLABS; ++r)
      parts[r].read(tile.row_in(p.query, own_row(r)), r < LANE_ROWS && own_row(r) < tile.rows);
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

// Returns the ticket for the worker's next job, in its first thread.
__device__ __forceinline__ u32 attend_to(const Params& p, const WorkTile& tile, u32 warp) {
  Stage (&ring)[STAGES] = dynamic_shared<Shared>().rings[WORKERS > 1 ? warp : 0];
  const Range unmasked = tile.unmasked_keys(p.schedule.mask);
  const bool has_rows = ROW_WARPS == 1 || warp * WARP_ROWS < tile.rows;

  // The loads of pages, queries and the first tiles all go out before anything waits for the queries.
  KeyTiles tiles = p.key_tiles(tile, tile.queries());
  Loader loader(p, tile, tiles);
  Queries queries;
  QueryPart parts[2 * SLABS];
  queries.read(p, tile, parts);
  sync_worker();  // the previous work tile is done with the ring
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) loader.copy_next(ring[stage]);
  queries.arrange(p.scoring, p.keys.scale(tile.head()), parts);

  RowOptions options;
  options.open(p.scoring, tile);
  const Parked<WorkTile> parked = tile;
  Softmax softmax;
  Output output;
#pragma unroll 1
  for (int stage = 0, free = STAGES - 1; tiles.more();
       tiles.advance(), free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    // After this barrier, the current tile has arrived for all threads, and all are done with the previous tile's
    // stage.
    wait_for_copies<STAGES - 2>();
    sync_worker();
    loader.copy_next(ring[free]);
    if (!has_rows) continue;

    Scores scores;
    add_product_of_rows<KeyOperand, DEPTH>(
        scores, [&](int slab, int first) { return queries.operand(slab, first / 16); },
        [&](int top, int first) { return key_operands(ring[stage], top, first); });
    const float factor = p.scoring.apply(scores, queries.factors);
    const int first_key = tiles.first_key();
    options.add_bias(scores, first_key);
    if (!unmasked.holds({first_key, first_key + TILE_KEYS})) apply_mask(p.schedule.mask, *parked, first_key, scores);
    if (tiles.is_partly_hidden()) {
      const WorkTile tile = *parked;
      HiddenBits bits;
      bits.read(tile.query_of(top_row()), [&](int i) { return p.hidden_from(tile, first_key + i); });
      apply_mask(bits, tile, scores);
    }

    Probabilities probabilities;
    output.scale_rows(softmax.raise_max(scores, factor));
    softmax.add<ValueOperand>(scores, factor, probabilities);
    options.drop(p.scoring.dropout, probabilities, first_key);
    add_product<ValueOperand>(output, probabilities,
                              [&](int top, int first) { return value_operands(ring[stage], top, first); });
  }
  const u32 ticket = p.schedule.draw(threadIdx.x % ROW_THREADS == 0);
  if (p.schedule.has_teams()) __syncthreads();  // the partials overwrite the rings
  if (has_rows) {
    const WorkTile tile = *parked;
    sort_columns(output);
    store_output(p, tile, softmax, output, p.value_scale(tile));
  }
  if (p.schedule.has_teams()) join_team(p.schedule, p.results, *parked);
  return ticket;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attend(const __grid_constant__ Params p) {
  const u32 warp = uniform_warp(), worker = blockIdx.x * WORKERS + warp / ROW_WARPS;
  prefetch_parameters(p);
  if (PREFETCH > 0 && p.pdl.may_start_early() && (p.schedule.shares || p.schedule.has_teams()))
    prefetch_keys<PREFETCH>(p, worker, p.pdl.release == Pdl::BEFORE_WAIT);
  p.pdl.wait_and_release();  // combine.cu relies on the release coming after the wait

  Scheduler scheduler(p.schedule, worker);
  for (u32 ticket = 0;;) {
    const WorkTile tile = scheduler.next(p.schedule, ticket);
    if (tile.rows == 0) break;
    ticket = attend_to(p, tile, warp);
    if (ROW_WARPS > 1 && p.schedule.list.memory) ticket = share_ticket(ticket, dynamic_shared<u32>());
  }
  p.schedule.batch.check();
}
