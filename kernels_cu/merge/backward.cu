// The gradients of MergeStates, from the sides alone. Those of an empty side are 0.
//
//   weight[i] = exp(lse[i]) / sum(exp(lse))        dot[i] = d_value . value[i]
//   d_value[i] = weight[i] * d_value               d_lse[i] = weight[i] * (dot[i] - sum(weight * dot) + d_lse)
//
// To base 2, the dots get a factor of ln 2. The sides lie in two stacks: one in each, or all in the first.
//
// Compiled in, beside the constants of lse.cuh:
//   Data, LseA, LseB   element types
//   HEADS, HEAD_SIZE
//   VEC, LANES         elements per access, and threads per head: a power of two, at most 32
#include "include/numbers.cuh"
#include "merge/lse.cuh"

using Real = Arithmetic<Data>::Type;

template <class Lse> struct Stack {
  i64 sides;
  View<const Data, 3> values;  // [side, token, head]
  View<const Lse, 3> lses;
  View<Data, 3> d_values;
  View<float, 3> d_lses;
};

struct Params {
  Stack<LseA> a;
  Stack<LseB> b;
  View<const Data, 2> d_value;
  View<const float, 2> d_lse;  // its data is null if it is zero
  i64 tokens;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) merge_backward(const __grid_constant__ Params p) {
  const u64 flat_head = u64(thread_index()) / LANES;
  const i64 token = flat_head / greater(HEADS, 1);
  const int head = flat_head % greater(HEADS, 1), lane = threadIdx.x % LANES;
  const bool live = token < p.tokens;  // spare threads stay for the shuffles, and touch no memory
  begin_kernel(p.pdl);

  // Calls visit(stack, side, lse, empty).
  const auto for_each_side = [&](auto visit) {
    const auto in_stack = [&](const auto& stack) {
      for (int side = 0; side < stack.sides; ++side) {
        const float lse = live ? widen(*stack.lses.row(side, token, head)) : infinity();
        visit(stack, side, Real(lse), fabsf(lse) == infinity());
      }
    };
    in_stack(p.a), in_stack(p.b);
  };
  Real peak = -infinity(), mass = 0, mean = 0;
  for_each_side([&](const auto&, int, Real lse, bool empty) { peak = !empty && lse > peak ? lse : peak; });
  for_each_side([&](const auto&, int, Real lse, bool empty) { mass += empty ? 0 : power(lse - peak); });

  // A side's dot waits in its d_lse until the mean of them all is known.
  for_each_side([&](const auto& stack, int side, Real lse, bool empty) {
    const Real weight = empty ? 0 : power(lse - peak) / mass;
    Real dot = 0;
    for (int element = lane * VEC; live && element < HEAD_SIZE; element += LANES * VEC) {
      Vec<Real, VEC> gradient = widen<Real>(load<VEC>(p.d_value.row(token, head) + element));
      const Vec<Real, VEC> value = widen<Real>(load<VEC>(stack.values.row(side, token, head) + element));
      for (int i = 0; i < VEC; ++i) dot += gradient[i] * value[i], gradient[i] = empty ? 0 : gradient[i] * weight;
      store(stack.d_values.row(side, token, head) + element, narrow<Data>(gradient));
    }
    dot = reduce_lanes<LANES>(empty ? 0 : dot, [](Real a, Real b) { return a + b; });
    const float total = BASE_2 ? dot * LN_2 : dot;
    mean += weight * total;
    if (live && lane == 0) *stack.d_lses.row(side, token, head) = total;
  });

  if (!live || lane != 0) return;
  const float d_lse = p.d_lse.data ? *p.d_lse.row(token, head) : 0.0f;
  for_each_side([&](const auto& stack, int side, Real lse, bool empty) {
    float& result = *stack.d_lses.row(side, token, head);
    result = empty ? 0 : power(lse - peak) / mass * (result - mean + d_lse);
  });
}
