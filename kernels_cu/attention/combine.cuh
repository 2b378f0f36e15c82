// Where results go: straight to `out`, or as pieces of an item to scratch memory, from where they are joined in order.
//
// Compiled in:
//   VALUE_SIZE, Data, Sink
//   SLICE        the elements of a value that one team takes
//   JOIN_WARPS   the warps that join pieces, for each team that makes them
#pragma once
#include "attention/softmax.cuh"
#include "attention/work.cuh"

constexpr u32 SLICES = ceil_div(VALUE_SIZE, SLICE), LANES = KEY_HEADS * SLICES;

// A team's place in the grid. Neighbours take the heads of the same keys, which lie together in memory.
struct Team {
  u32 number;  // among those of its key head and slice
  int head, slice;

  __device__ Team(u32 number, u32 lane) : number(number), head(lane / SLICES), slice(lane % SLICES) {}
};

struct Results {
  View<Data, 3> out;         // [sequence, token, head]
  View<float, 3> lse;        // the same, or null
  View<const Sink, 1> sinks;  // [head], or null
  float empty_lse;           // what stands for an LSE of -inf
  // A team has at most two pieces: one that goes on with an item, and one that is an item's first.
  float* pieces;      // [team, 2, row, SLICE]
  float* piece_lses;  // [team, 2, row]

  __device__ u32 piece_row(const Team& team, u32 number, bool is_first, int row) const {
    return (((number * KEY_HEADS + team.head) * SLICES + team.slice) * 2 + is_first) * ROWS + row;
  }
  __device__ float* piece_values(u32 piece_row) const { return pieces + piece_row * SLICE; }
  __device__ float& piece_lse(u32 piece_row) const { return piece_lses[piece_row]; }

  __device__ float sink(int head) const { return sinks.data ? float(widen(*sinks.row(head))) * LOG2_E : -infinity(); }

  __device__ static void store_values(Data* row, const Team& team, int column, const Vec<float, 4>& values) {
    column += team.slice * SLICE;
    if (VALUE_SIZE % SLICE == 0 || column < VALUE_SIZE) store<4, true>(row + column, narrow<Data>(values));
  }

  __device__ void store_lse(const Item& item, int row, const Team& team, float base_2) const {
    if (lse.data && team.slice == 0)
      *item.row_in(lse, row, team.head) = base_2 == -infinity() ? empty_lse : base_2 * LN_2;
  }
};

// A lane joins so many runs of four sums, from evenly spaced columns of one row, and reads so many pieces at once. With
// fewer it waits longer for memory, and with more, fewer warps have the registers to start under the kernel before.
constexpr u32 JOIN_RUNS = 2, IN_FLIGHT = 4;
using Runs = Vec<Vec<float, 4>, JOIN_RUNS>;

// The weighted mean of pieces, by their LSEs.
struct Joiner {
  float peak = -infinity(), mass = 0;
  Runs sums = {};

  __device__ float& sum(int i) { return sums[i / 4][i % 4]; }

  __device__ void raise_peak(float higher) {
    const float kept = higher == peak ? 1 : fast_exp2(peak - higher);
#pragma unroll
    for (int i = 0; i < 4 * JOIN_RUNS; ++i) sum(i) *= kept;
    mass *= kept, peak = higher;
  }

  template <int N> __device__ void add(const float (&lses)[N], const Runs (&values)[N]) {
    float highest = peak;
#pragma unroll
    for (int n = 0; n < N; ++n) highest = fmaxf(highest, lses[n]);
    raise_peak(highest);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const float weight = lses[n] == -infinity() ? 0 : fast_exp2(lses[n] - peak);
#pragma unroll
      for (int i = 0; i < 4 * JOIN_RUNS; ++i) sum(i) += weight * values[n][i / 4][i % 4];
      mass += weight;
    }
  }

  // With the lanes that are a multiple of `apart` away.
  __device__ void join_lanes(int apart) {
    float highest = peak;
#pragma unroll
    for (int d = 16; d >= 1 && d >= apart; d /= 2) highest = fmaxf(highest, __shfl_xor_sync(FULL_WARP, highest, d));
    raise_peak(highest);
#pragma unroll
    for (int d = 16; d >= 1 && d >= apart; d /= 2) {
#pragma unroll
      for (int i = 0; i < 4 * JOIN_RUNS; ++i) sum(i) += __shfl_xor_sync(FULL_WARP, sum(i), d);
      mass += __shfl_xor_sync(FULL_WARP, mass, d);
    }
  }
};

// An item that is cut: its pieces are those of the teams from `first` to `first + cuts`.
struct CutItem {
  Item item;
  u32 first, cuts;
};

// The item that the start of this team's share cuts through, if any. The whole warp has to call it.
__device__ inline CutItem item_cut_by(const Work<>& work, u32 team) {
  if (!work.is_chosen()) return {};
  u32 size;
  const Share share = work.equal_share(team, size);
  if (share.tiles == 0 || share.first == 0) return {};
  const u32 start = team * size - share.first, first = start / size;
  const u32 last = lesser<u32>((start + work.tiles_per_item(share.sequence) - 1) / size, work.teams - 1);
  return {Item(share.sequence, share.item), first, last - first};
}

// Each cut has JOIN_WARPS warps, and those of all the cuts in an item join it together. So however the lengths fall,
// each has about two pieces' worth to read.
__device__ inline void join_pieces(const Work<>& work, const Results& results, const Pdl& pdl) {
  constexpr u32 SPACING = SLICE / JOIN_RUNS, ROW_VECTORS = SPACING / 4;
  constexpr u32 BLOCKS_PER_CUT = ceil_div(32 * JOIN_WARPS * LANES, u32(THREADS));
  const u32 warp = blockIdx.x % BLOCKS_PER_CUT * (THREADS / 32) + uniform_warp(), lane = threadIdx.x % 32;
  const Team team(1 + blockIdx.x / BLOCKS_PER_CUT, warp / JOIN_WARPS);

  // The kernel before this one let it start only after its own wait, so the lengths can be read while that still runs.
  // One warp does it, to leave the multiprocessor to that kernel.
  __shared__ CutItem found;
  if (uniform_warp() == blockIdx.x % (THREADS / 32)) {
    const CutItem own = item_cut_by(work, team.number);
    if (lane == 0) found = own;
  }
  __syncthreads();
  const Item item = found.item;
  const u32 first = found.first, cuts = found.cuts;

  // If there are lanes to spare, several take turns at the pieces of one vector of runs.
  const u32 warps = cuts * JOIN_WARPS, vectors = cuts && team.head < KEY_HEADS ? item.rows * ROW_VECTORS : 0;
  u32 width = 32, turns = 1;
  while (vectors && width > 1 && warps * (width / 2) >= vectors) width /= 2, turns *= 2;
  const u32 rank = (team.number - first - 1) * JOIN_WARPS + warp % JOIN_WARPS, turn = lane * turns / 32;
  pdl.wait_and_release();

  for (u32 base = rank * width; base < vectors; base += warps * width) {
    const u32 vector = lesser(base + (lane & (width - 1)), vectors - 1);
    const u32 row = vector / ROW_VECTORS, column = vector % ROW_VECTORS * 4;
    Joiner joiner;
#pragma unroll 1
    for (u32 batch = turn; batch <= cuts; batch += IN_FLIGHT * turns) {
      float lses[IN_FLIGHT];
      Runs values[IN_FLIGHT];
#pragma unroll
      for (u32 n = 0; n < IN_FLIGHT; ++n) {
        const u32 piece = batch + n * turns, from = results.piece_row(team, first + piece, piece == 0, row);
        lses[n] = piece <= cuts ? results.piece_lse(from) : -infinity();
#pragma unroll
        for (u32 run = 0; run < JOIN_RUNS; ++run)
          values[n][run] =
              piece <= cuts ? load<4>(results.piece_values(from) + column + run * SPACING) : Vec<float, 4>{};
      }
      joiner.add(lses, values);
    }
    joiner.join_lanes(width);
    if (turn > 0 || base + lane >= vectors) continue;
    const Normalization last(joiner.peak, joiner.mass, results.sink(item.head_of(row, team.head)));
    Data* out = item.row_in(results.out, row, team.head);
#pragma unroll
    for (u32 run = 0; run < JOIN_RUNS; ++run)
      results.store_values(out, team, column + run * SPACING, last.apply(joiner.sums[run]));
    if (column == 0) results.store_lse(item, row, team, last.lse);
  }
}
