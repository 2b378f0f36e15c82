// The gradients of RmsNorm, in one pass over memory. The scale is computed anew, since the row is at hand.
//
//   for row:
//     scale = rsqrt(mean(x * x) + eps),  weighted = d_out * (weight_offset + weight)
//     d_x = scale * (weighted - x * scale^2 * mean(weighted * x)) + d_sum
//     d_weight += d_out * x * scale
//
// For d_weight, a block walks many rows and leaves its sum in a row of `partials`, which sum_partials.cu adds up.
// No addition is atomic, so the bits are the same on every run.
//
// Compiled in, beside the constants of row_team.cuh:
//   Data, Weight     element types
//   ADDS, WEIGHTED   whether there is a d_sum, and a weight
//   SUMS             whether d_weight is wanted
//   AXES             the axes before the last
//   WEIGHT_VEC       elements per access
//   BLOCKS           how many blocks have to fit a multiprocessor
#include "include/axes.cuh"
#include "include/numbers.cuh"
#include "layer/row_team.cuh"

struct Params {
  View<const Data, AXES> d_out, x, d_sum;
  View<Data, AXES> d_x;
  const Weight* weight;
  float* partials;  // [block, WIDTH]
  Axes<AXES> axes;
  i64 rows, blocks;
  float eps, weight_offset;
  Pdl pdl;
};

using Sums = Vec<float, VEC>[HELD];

// The most floats of one access to `partials`, whose rows are as aligned as WIDTH is.
constexpr int SUM_VEC = lesser(VEC, 4);

// A block that walks many rows has no loads in flight while it sums up. So it fetches its next row into the L2 cache.
__device__ inline void prefetch_row(const Params& p, i64 row) {
  if (row >= p.rows || threadIdx.x % TEAM * VEC * sizeof(Data) % 128) return;
  const Vec<u32, AXES> index = p.axes.index_of(row);
  for_each_held(0, [&](int, int column) {
    prefetch(row_at(p.d_out, index) + column), prefetch(row_at(p.x, index) + column);
    if (ADDS) prefetch(row_at(p.d_sum, index) + column);
  });
}

// Computes one row of d_x. Its share of d_weight goes to `sums`, or if that does not fit the registers, to `partial`.
__device__ inline void differentiate(const Params& p, i64 row, float (&of_warp)[2][THREADS / 32], Sums& sums,
                                     float* partial) {
  const bool live = row < p.rows;  // spare threads stay for the shuffles, and touch no memory
  const Vec<u32, AXES> index = p.axes.index_of(live ? row : 0);
  Vec<Data, VEC> d_out[HELD], x[HELD], d_sum[HELD];
  const auto load_round = [&](int start, bool with_d_sum) {
    for_each_held(start, [&](int i, int column) {
      d_out[i] = load<VEC>(row_at(p.d_out, index) + column);
      x[i] = load<VEC>(row_at(p.x, index) + column);
      if (ADDS && with_d_sum) d_sum[i] = load<VEC>(row_at(p.d_sum, index) + column);
    });
  };
  const auto weighted = [&](int i, int column) {
    Vec<float, VEC> product = widen<float>(d_out[i]);
    if (WEIGHTED) {
      const Vec<float, VEC> weight = widen<float>(load<VEC, WEIGHT_VEC>(p.weight + column));
      for (int j = 0; j < VEC; ++j) product[j] *= p.weight_offset + weight[j];
    }
    return product;
  };

  Vec<float, 2> totals = {};  // of x * x, and of weighted * x
  for (int start = 0; live && start < WIDTH; start += ROUND) {
    load_round(start, FITS);
    for_each_held(start, [&](int i, int column) {
      const Vec<float, VEC> value = widen<float>(x[i]), product = weighted(i, column);
      for (int j = 0; j < VEC; ++j) totals[0] += value[j] * value[j], totals[1] += product[j] * value[j];
    });
  }
  if (SUMS && FITS) prefetch_row(p, row + p.blocks * TEAMS);
  totals = sum_over_threads<TEAM>(totals, of_warp);
  const float scale = rsqrtf(totals[0] * (1.0f / WIDTH) + p.eps), along_x = totals[1] * (1.0f / WIDTH) * scale;

  for (int start = 0; live && start < WIDTH; start += ROUND) {
    if (!FITS) load_round(start, true);
    for_each_held(start, [&](int i, int column) {
      if (SUMS && !FITS) sums[i] = row < p.blocks ? Vec<float, VEC>{} : load<VEC, SUM_VEC>(partial + column);
      Vec<float, VEC> result = weighted(i, column);
      for (int j = 0; j < VEC; ++j) {
        const float normed = widen(x[i][j]) * scale;
        result[j] = scale * (result[j] - normed * along_x) + (ADDS ? widen(d_sum[i][j]) : 0.0f);
        if (SUMS) sums[i][j] += widen(d_out[i][j]) * normed;
      }
      store(row_at(p.d_x, index) + column, narrow<Data>(result));
      if (SUMS && !FITS) store<SUM_VEC, true>(partial + column, sums[i]);
    });
  }
}

__device__ inline void store_partial(float* partial, const Sums& sums) {
  if constexpr (TEAMS == 1) {
    for_each_held(0, [&](int i, int column) { store<SUM_VEC, true>(partial + column, sums[i]); });
  } else {
    __shared__ float of_team[TEAMS][WIDTH];
    for_each_held(0, [&](int i, int column) {
      for (int j = 0; j < VEC; ++j) of_team[threadIdx.x / TEAM][column + j] = sums[i][j];
    });
    __syncthreads();
    for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
      float sum = 0;
      for (int team = 0; team < TEAMS; ++team) sum += of_team[team][column];
      partial[column] = sum;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) rms_norm_backward(const __grid_constant__ Params p) {
  __shared__ float of_warp[2][2][THREADS / 32];  // rows take turns, so that one barrier for each is enough
  const i64 block = block_index();
  Sums sums = {};
  if constexpr (SUMS) {
    p.pdl.wait_and_release();
    float* partial = p.partials + block * WIDTH;
    int turn = 0;
    for (i64 first = block * TEAMS; first < p.rows; first += p.blocks * TEAMS, turn ^= 1)
      differentiate(p, first + threadIdx.x / TEAM, of_warp[turn], sums, partial);
    if (FITS) store_partial(partial, sums);
  } else {
    begin_kernel(p.pdl);
    differentiate(p, block * TEAMS + threadIdx.x / TEAM, of_warp[0], sums, nullptr);
  }
}
