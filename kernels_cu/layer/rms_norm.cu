// RmsNorm: adds to the residual and normalises, in one pass over memory.
//
//   for row:
//     if there is a residual: x = residual += x
//     out = x * rsqrt(mean(x * x) + eps) * (weight_offset + weight)
//
// A team of threads takes a row, and holds it in registers while they sum its squares. Only a row that is too wide for
// that is read twice. The order of the sum follows from the constants alone, so no row's bits depend on the batch.
//
// Compiled in:
//   Data, Weight     element types
//   ADDS, WEIGHTED   whether there is a residual, and a weight
//   AXES, WIDTH      the axes before the last, and the length of that
//   VEC, WEIGHT_VEC  elements per access
//   TEAM             threads to a row: a power of two up to 32, or else all THREADS
//   HELD             the vectors that a thread holds at once
#include "include/axes.cuh"
#include "include/numbers.cuh"

struct Params {
  View<const Data, AXES> x;
  View<Data, AXES> residual, out;
  const Weight* weight;
  Axes<AXES> axes;
  i64 rows;
  float eps, weight_offset;
  Pdl pdl;
};

constexpr int ROUND = TEAM * HELD * VEC;  // the elements that a team holds at once
constexpr bool FITS = WIDTH <= ROUND;

// Calls visit(i, column) for each vector that this thread holds of the round from `start` on.
template <class Visit> __device__ void for_each_held(int start, Visit visit) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int column = start + (i * TEAM + threadIdx.x % TEAM) * VEC;
    if (WIDTH % ROUND == 0 || column < WIDTH) visit(i, column);
  }
}

__device__ inline float sum_over_team(float value) {
  const auto add = [](float a, float b) { return a + b; };
  value = reduce_lanes<lesser(TEAM, 32)>(value, add);
  if constexpr (TEAM > 32) {
    __shared__ float of_warp[THREADS / 32];
    const int lane = threadIdx.x % 32;
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = reduce_lanes<32>(lane < TEAM / 32 ? of_warp[lane] : 0.0f, add);
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) rms_norm(const __grid_constant__ Params p) {
  const i64 row = block_index() * (THREADS / TEAM) + threadIdx.x / TEAM;
  const bool live = row < p.rows;  // spare threads stay for the shuffles, and touch no memory
  const Vec<u32, AXES> index = p.axes.index_of(live ? row : 0);
  const Data* x = row_at(p.x, index);
  Data *residual = row_at(p.residual, index), *out = row_at(p.out, index);
  begin_kernel(p.pdl);

  Vec<Data, VEC> values[HELD], earlier[HELD];
  Vec<Weight, VEC> weights[HELD];
  const auto load_weight = [&](int i, int column) {
    if (WEIGHTED) weights[i] = load<VEC, WEIGHT_VEC>(p.weight + column);
  };

  float squares = 0;
  for (int start = 0; live && start < WIDTH; start += ROUND) {
    // Every load goes out before the first store, which the compiler could not move them past.
    for_each_held(start, [&](int i, int column) {
      values[i] = load<VEC>(x + column);
      if (ADDS) earlier[i] = load<VEC>(residual + column);
      if (FITS) load_weight(i, column);
    });
    for_each_held(start, [&](int i, int column) {
      if (ADDS) {
        Vec<float, VEC> sum = widen<float>(values[i]);
        for (int j = 0; j < VEC; ++j) sum[j] += widen(earlier[i][j]);
        store(residual + column, values[i] = narrow<Data>(sum));
      }
      for (int j = 0; j < VEC; ++j) squares += widen(values[i][j]) * widen(values[i][j]);
    });
  }

  const float scale = rsqrtf(sum_over_team(squares) * (1.0f / WIDTH) + p.eps);

  for (int start = 0; live && start < WIDTH; start += ROUND) {
    if (!FITS)
      for_each_held(start, [&](int i, int column) {
        values[i] = load<VEC>((ADDS ? residual : x) + column);
        load_weight(i, column);
      });
    for_each_held(start, [&](int i, int column) {
      Vec<float, VEC> result = widen<float>(values[i]);
      for (int j = 0; j < VEC; ++j)
        result[j] = result[j] * scale * (WEIGHTED ? p.weight_offset + widen(weights[i][j]) : 1.0f);
      store(out + column, narrow<Data>(result));
    });
  }
}
