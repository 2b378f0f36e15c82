// GatedActivation: the step between the two matrix products of a gated MLP.
//
//   for row, column:
//     out = activation(min(gate, limit)) * clamp(up, -limit, limit)
//
// Compiled in:
//   Data          the element type
//   KIND          an Activation
//   LIMITED       whether there is a limit
//   AXES, WIDTH   the axes before the last, and the length of that in `out`
//   VEC           elements per access, and per thread
#include "include/axes.cuh"
#include "include/numbers.cuh"

struct Params {
  View<const Data, AXES> gate, up;
  View<Data, AXES> out;
  Axes<AXES> axes;
  i64 rows;
  float limit;
  Pdl pdl;
};

enum Activation { SILU, GELU, GELU_TANH };

constexpr float LOG2_E = 1.44269504f, SQRT_HALF = 0.70710678f, SQRT_2_OVER_PI = 0.79788456f;

__device__ inline float times_sigmoid(float x, float of) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * of)); }

__device__ inline float activation(float x) {
  if (KIND == SILU) return times_sigmoid(x, x);
  if (KIND == GELU) return 0.5f * x * (1 + erff(SQRT_HALF * x));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y, which is cheaper, and does not cancel for a negative y.
  return times_sigmoid(x, 2 * SQRT_2_OVER_PI * x * (1 + 0.044715f * x * x));
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float x, float limit) { return LIMITED && x > limit ? limit : x; }
__device__ inline float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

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
  for (int i = 0; i < VEC; ++i) result[i] = activation(at_most(gate[i], p.limit)) * within(up[i], p.limit);
  store(row_at(p.out, index) + column, narrow<Data>(result));
}
