// RmsNorm: adds to the residual and normalises, in one pass over memory.
//
//   for row:
//     if there is a residual: x = sum = residual + x
//     out = x * rsqrt(mean(x * x) + eps) * (weight_offset + weight)
//
// A team of threads takes a row, and holds it in registers while they sum its squares. Only a row that is too wide for
// that is read twice. The order of the sum follows from the constants alone, so no row's bits depend on the batch.
//
// Compiled in, beside the constants of row_team.cuh:
//   Data, Weight     element types
//   ADDS, WEIGHTED   whether there is a residual, and a weight
//   COPIES           whether `sum` takes a copy of x, without a residual
//   AXES             the axes before the last
//   WEIGHT_VEC       elements per access
#include "include/axes.cuh"
#include "include/numbers.cuh"
#include "layer/row_team.cuh"

struct Params {
  View<const Data, AXES> x, residual;
  View<Data, AXES> sum, out;  // in place, the sum is the residual
  const Weight* weight;
  Axes<AXES> axes;
  i64 rows;
  float eps, weight_offset;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) rms_norm(const __grid_constant__ Params p) {
  __shared__ float of_warp[1][THREADS / 32];
  const i64 row = block_index() * TEAMS + threadIdx.x / TEAM;
  const bool live = row < p.rows;  // spare threads stay for the shuffles, and touch no memory
  const Vec<u32, AXES> index = p.axes.index_of(live ? row : 0);
  const Data *x = row_at(p.x, index), *residual = row_at(p.residual, index);
  Data *sum = row_at(p.sum, index), *out = row_at(p.out, index);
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
        Vec<float, VEC> added = widen<float>(values[i]);
        for (int j = 0; j < VEC; ++j) added[j] += widen(earlier[i][j]);
        values[i] = narrow<Data>(added);
      }
      if (ADDS || COPIES) store(sum + column, values[i]);
      for (int j = 0; j < VEC; ++j) squares += widen(values[i][j]) * widen(values[i][j]);
    });
  }

  const float scale = rsqrtf(sum_over_threads<TEAM, 1>({squares}, of_warp)[0] * (1.0f / WIDTH) + p.eps);

  for (int start = 0; live && start < WIDTH; start += ROUND) {
    if (!FITS)
      for_each_held(start, [&](int i, int column) {
        values[i] = load<VEC>((ADDS ? sum : x) + column);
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
