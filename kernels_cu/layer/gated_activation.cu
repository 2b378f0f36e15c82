// GatedActivation: the step between the two matrix products of a gated MLP.
//
//   for row, column:
//     out = activation(min(gate, limit)) * clamp(up, -limit, limit)
//
// The constants are those of activation.cuh and elementwise.cuh.
#include "layer/activation.cuh"
#include "layer/elementwise.cuh"

struct Params {
  View<const Data, AXES> gate, up;
  View<Data, AXES> out;
  Axes<AXES> axes;
  i64 rows;
  float limit;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) gated_activation(const __grid_constant__ Params p) {
  at_own_place(p, [&](const Place& place) {
    const Floats gate = place.read(p.gate), up = place.read(p.up);
    Floats result;
#pragma unroll
    for (int i = 0; i < VEC; ++i) result[i] = gated(gate[i], up[i], p.limit);
    place.write(p.out, result);
  });
}
