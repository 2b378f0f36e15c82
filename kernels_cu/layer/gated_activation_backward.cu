// The gradients of GatedActivation, from its inputs alone. Beyond a limit, they are 0.
//
//   for row, column:
//     d_gate = d_out * up * slope(gate),  d_up = d_out * activation(gate)
//
// The constants are those of gated_activation.cu.
#include "include/axes.cuh"
#include "layer/activation.cuh"

struct Params {
  View<const Data, AXES> d_out, gate, up;
  View<Data, AXES> d_gate, d_up;
  Axes<AXES> axes;
  i64 rows;
  float limit;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK)
    gated_activation_backward(const __grid_constant__ Params p) {
  constexpr int PER_ROW = WIDTH / VEC;
  const u64 thread = thread_index();
  const i64 row = thread / PER_ROW;
  if (row >= p.rows) return;
  const int column = thread % PER_ROW * VEC;
  const Vec<u32, AXES> index = p.axes.index_of(row);
  begin_kernel(p.pdl);

  const auto read = [&](const auto& array) { return widen<float>(load<VEC>(row_at(array, index) + column)); };
  const Vec<float, VEC> d_out = read(p.d_out), gate = read(p.gate), up = read(p.up);
  Vec<float, VEC> d_gate, d_up;
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    const float x = at_most(gate[i], p.limit);
    d_gate[i] = LIMITED && gate[i] > p.limit ? 0.0f : d_out[i] * within(up[i], p.limit) * slope(x);
    d_up[i] = LIMITED && fabsf(up[i]) > p.limit ? 0.0f : d_out[i] * activation(x);
  }
  store(row_at(p.d_gate, index) + column, narrow<Data>(d_gate));
  store(row_at(p.d_up, index) + column, narrow<Data>(d_up));
}
