// GatedActivation: the step between the two matrix products of a gated MLP.
//
//   for row, column:
//     out = activation(min(gate, limit)) * clamp(up, -limit, limit)
//
// Compiled in, beside the constants of activation.cuh:
//   Data          the element type
//   AXES, WIDTH   the axes before the last, and the length of that in `out`
//   VEC           elements per access, and per thread
#include "include/axes.cuh"
#include "layer/activation.cuh"

struct Params {
  View<const Data, AXES> gate, up;
  View<Data, AXES> out;
  Axes<AXES> axes;
  i64 rows;
  float limit;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) gated_activation(const __grid_constant__ Params p) {
  constexpr int PER_ROW = WIDTH / VEC;
  const u64 thread = thread_index();
  const i64 row = thread / PER_ROW;
  if (row >= p.rows) return;
  const int column = thread % PER_ROW * VEC;
  const Vec<u32, AXES> index = p.axes.index_of(row);
  begin_kernel(p.pdl);

  const Vec<float, VEC> gate = widen<float>(load<VEC>(row_at(p.gate, index) + column));
  const Vec<float, VEC> up = widen<float>(load<VEC>(row_at(p.up, index) + column));
  Vec<float, VEC> result;
#pragma unroll
  for (int i = 0; i < VEC; ++i) result[i] = gated(gate[i], up[i], p.limit);
  store(row_at(p.out, index) + column, narrow<Data>(result));
}
