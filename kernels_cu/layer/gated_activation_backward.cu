// The gradients of GatedActivation, from its inputs alone. Beyond a limit, they are 0.
//
//   for row, column:
//     d_gate = d_out * up * slope(gate),  d_up = d_out * activation(gate)
//
// The constants are those of activation.cuh and elementwise.cuh.
#include "layer/activation.cuh"
#include "layer/elementwise.cuh"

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
  at_own_place(p, [&](const Place& place) {
    const Floats d_out = place.read(p.d_out), gate = place.read(p.gate), up = place.read(p.up);
    Floats d_gate, d_up;
#pragma unroll
    for (int i = 0; i < VEC; ++i) {
      const float x = at_most(gate[i], p.limit);
      d_gate[i] = LIMITED && gate[i] > p.limit ? 0.0f : d_out[i] * within(up[i], p.limit) * slope(x);
      d_up[i] = LIMITED && fabsf(up[i]) > p.limit ? 0.0f : d_out[i] * activation(x);
    }
    place.write(p.d_gate, d_gate);
    place.write(p.d_up, d_up);
  });
}
