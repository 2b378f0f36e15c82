// Joins the partials of each work tile that was cut, in a fixed order. scheduler.cuh explains the terms.
//
// Each cut has some warps for each head slice, and the warps of all cuts in a work tile join that tile together. So
// whatever the lengths are, the warps of a cut read about two partials.
//
// Compiled in, beside the constants of results.cuh:
//   THREADS
#include "attention/results.cuh"

struct Params {
  Schedule<> schedule;
  Results results;
  int cut_warps;
  Pdl pdl;
};

// A lane joins RUNS runs of four elements, from evenly spaced columns of one row, and reads IN_FLIGHT partials at once.
// With fewer, it waits longer for memory. With more, it needs more registers, and fewer warps can start while the main
// loop still runs.
constexpr u32 RUNS = 2, IN_FLIGHT = 4, SPACING = SLICE / RUNS, ROW_VECTORS = SPACING / 4;
using Runs = Vec<Vec<float, 4>, RUNS>;

// An online softmax whose logits are the LSEs of partials.
struct WeightedMean {
  float row_max = -infinity(), row_sum = 0;
  Runs sums = {};

  __device__ float& sum(int i) { return sums[i / 4][i % 4]; }

  __device__ void raise_max(float higher) {
    const float kept = higher == row_max ? 1 : fast_exp2(row_max - higher);
#pragma unroll
    for (int i = 0; i < 4 * RUNS; ++i) sum(i) *= kept;
    row_sum *= kept, row_max = higher;
  }

  __device__ void add(const float (&lses)[IN_FLIGHT], const Runs (&values)[IN_FLIGHT]) {
    float highest = row_max;
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) highest = fmaxf(highest, lses[n]);
    raise_max(highest);
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      const float weight = lses[n] == -infinity() ? 0 : fast_exp2(lses[n] - row_max);
#pragma unroll
      for (int i = 0; i < 4 * RUNS; ++i) sum(i) += weight * values[n][i / 4][i % 4];
      row_sum += weight;
    }
  }

  // Merges this lane's mean with those of the lanes that are a multiple of `apart` away.
  __device__ void join_lanes(int apart) {
    float highest = row_max;
#pragma unroll
    for (int d = 16; d >= 1 && d >= apart; d /= 2) highest = fmaxf(highest, __shfl_xor_sync(FULL_WARP, highest, d));
    raise_max(highest);
#pragma unroll
    for (int d = 16; d >= 1 && d >= apart; d /= 2) {
#pragma unroll
      for (int i = 0; i < 4 * RUNS; ++i) sum(i) += __shfl_xor_sync(FULL_WARP, sum(i), d);
      row_sum += __shfl_xor_sync(FULL_WARP, row_sum, d);
    }
  }
};

struct CutTile {
  WorkTile tile;
  u32 first_cut, cuts;
};

// The work tile that this cut goes through, if any. The whole warp has to call it.
__device__ inline CutTile tile_with(const Schedule<>& schedule, u32 cut, u32 most_cuts) {
  const Job job = schedule.job_after(cut);
  if (job.steps == 0 || job.first == 0) return {};
  const u32 earlier = lesser((job.first - 1) / job.between_cuts, cut);
  const u32 later = lesser((schedule.steps_of(job.sequence) - job.first - 1) / job.between_cuts, most_cuts - 1 - cut);
  return {schedule.first_tile(job), cut - earlier, earlier + 1 + later};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) combine(const __grid_constant__ Params p) {
  const u32 cut_warps = p.cut_warps, cut_blocks = ceil_div(32 * cut_warps * HEAD_SLICES, u32(THREADS));
  const u32 cut = blockIdx.x / cut_blocks, lane = threadIdx.x % 32;
  const Results& results = p.results;
  const u32 warp = blockIdx.x % cut_blocks * (THREADS / 32) + uniform_warp(), head_slice = warp / cut_warps;
  p.pdl.release_before_wait();
  prefetch_parameters(p);

  // The main loop releases this kernel only after its own PDL wait, so the schedule can be read while that loop still
  // runs. Only one warp reads it, which leaves the multiprocessor to the main loop.
  __shared__ CutTile found;
  if (uniform_warp() == blockIdx.x % (THREADS / 32)) {
    const CutTile own = tile_with(p.schedule, cut, gridDim.x / cut_blocks);
    if (lane == 0) found = own;
  }
  __syncthreads();
  // After the shuffle, the compiler keeps this in uniform registers, which leaves the others to the partials.
  auto [tile, first_cut, cuts] = shuffle(found, 0);
  tile.head_slice = head_slice;
  // Idle blocks exit to make room. One block has to wait for the main loop, or the call could end too soon.
  if (cuts == 0 && blockIdx.x > 0) return;

  // If there are lanes to spare, several take turns at the partials of one vector of runs.
  const u32 warps = cuts * cut_warps, vectors = head_slice < HEAD_SLICES ? tile.rows * ROW_VECTORS : 0;
  u32 width = 32, turns = 1;
  while (vectors && width > 1 && warps * (width / 2) >= vectors) width /= 2, turns *= 2;
  const u32 rank = (cut - first_cut) * cut_warps + warp % cut_warps, turn = lane * turns / 32;
  p.pdl.wait_and_release();

  for (u32 base = rank * width; base < vectors; base += warps * width) {
    const u32 vector = lesser(base + (lane & (width - 1)), vectors - 1);
    const u32 row = vector / ROW_VECTORS, column = vector % ROW_VECTORS * 4;
    WeightedMean mean;
#pragma unroll 1
    for (u32 first = 0; first <= cuts; first += IN_FLIGHT * turns) {
      float lses[IN_FLIGHT];
      Runs values[IN_FLIGHT];
#pragma unroll
      for (u32 n = 0; n < IN_FLIGHT; ++n) {
        const u32 split = first + n * turns + turn;
        const Partial partial = results.partial(partial_at(first_cut + split - (split > 0), split > 0, head_slice));
        lses[n] = split <= cuts ? partial.lses[row] : -infinity();
#pragma unroll
        for (u32 run = 0; run < RUNS; ++run)
          values[n][run] = split <= cuts ? load<4>(partial.row(row) + column + run * SPACING) : Vec<float, 4>{};
      }
      __syncwarp();  // keeps the compiler from waiting for some loads before it has started the others
      mean.add(lses, values);
    }
    mean.join_lanes(width);
    if (turn > 0 || base + lane >= vectors) continue;
    const Normalization last(mean.row_max, mean.row_sum, results.sink(tile.head_of(row)));
    for (int i = 0; i < 4 * RUNS; ++i) mean.sum(i) *= last.factor;
#pragma unroll
    for (u32 run = 0, own = column; run < RUNS; ++run, own += SPACING)
      if (VALUE_SIZE % SLICE == 0 || tile.first_column() + own < VALUE_SIZE)
        store<4, true>(results.row_of(tile, row) + own, narrow<Data>(mean.sums[run]));
    if (column == 0) results.store_lse(tile, row, last.lse);
  }
}
