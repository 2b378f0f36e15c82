// MergeStates: the attention over a union of key sets, from the attention over each and its log-sum-exp (LSE).
//
//   value = sum(exp(lse[i]) * value[i]) / sum(exp(lse[i]))        lse = log(sum(exp(lse[i])))
//
// Compiled in, beside the constants of lse.cuh:
//   Data, HEADS, HEAD_SIZE
//   Out, OutLse   the types of the result: Data, or Fp8 for one that is divided by a scale
//   VEC, LANES    elements per access, and threads per head: a power of two, at most 32
//   THREADS
#pragma once
#include "fp8/static_scale.cuh"
#include "merge/lse.cuh"

using Real = Arithmetic<Data>::Type;

struct Result {
  View<Out, 2> value;   // [token, head]
  View<OutLse, 2> lse;  // its data is null if the LSE is not wanted
  const float* scale;
  Fault bad_scale;
};

__device__ inline double multiply_subnormal(double a, double b) { return a * b; }
__device__ inline double fma_subnormal(double a, double b, double c) { return a * b + c; }

template <class T> __device__ Vec<T, VEC> stored_as(const Vec<Real, VEC>& values, float scale) {
  if constexpr (is_same<T, Fp8>) return quantize(values, scale);
  else return narrow<T>(values);
}

// The running sums, kept relative to the largest LSE so far so that no power overflows.
struct Merger {
  float gain;  // a power of two that is at most 1 / sides, so that no sum of finite values overflows either
  Real peak = -infinity(), mass = 0;
  Vec<Real, VEC> sum = {};

  // One side as it is, even if it is empty.
  __device__ static Merger alone(float lse, const Vec<Data, VEC>& stored) { return {1, lse, 1, widen<Real>(stored)}; }

  // Selects and no branch, so that the loads of all sides can go out before the first LSE has arrived.
  __device__ void add(float lse, const Vec<Data, VEC>& stored) {
    const bool empty = fabsf(lse) == infinity();
    const Real new_peak = !empty && lse > peak ? lse : peak;
    const Real kept = new_peak == peak ? 1 : power(peak - new_peak), weight = empty ? 0 : power(lse - new_peak);
    const Real small_weight = multiply_subnormal(weight, Real(gain));
    const Vec<Real, VEC> value = widen<Real>(stored);
#pragma unroll
    for (int i = 0; i < VEC; ++i)
      sum[i] = fma_subnormal(sum[i], kept, empty ? 0 : multiply_subnormal(small_weight, value[i]));
    mass = mass * kept + weight;
    peak = new_peak;
  }

  __device__ Vec<Out, VEC> value(float scale) const {
    const Real share = mass == 0 ? 0 : 1 / (mass * gain);
    Vec<Real, VEC> mean;
#pragma unroll
    for (int i = 0; i < VEC; ++i) mean[i] = multiply_subnormal(sum[i], share);
    return stored_as<Out>(mean, scale);
  }

  __device__ float lse() const { return peak + (BASE_2 ? log2f(mass) : logf(mass)); }
};

// add_sides(merger, token, head, element) adds that vector of every side.
template <class AddSides>
__device__ void merge(const Result& out, i64 tokens, float gain, const Pdl& pdl, AddSides add_sides) {
  const u64 flat_head = u64(thread_index()) / LANES;
  const i64 token = flat_head / greater(HEADS, 1);
  const int head = flat_head % greater(HEADS, 1), lane = threadIdx.x % LANES;
  begin_kernel(pdl);
  if (token >= tokens) return;
  const float scale = is_same<Out, Fp8> ? *out.scale : 1;
  if (!is_usable(scale)) {
    if (flat_head == 0 && lane == 0) out.bad_scale.report(0, bit_cast<u32>(scale));
    return;
  }

  Merger merger{gain};
  for (int element = lane * VEC; element < HEAD_SIZE; element += LANES * VEC) {
    merger = Merger{gain};
    add_sides(merger, token, head, element);
    store(out.value.row(token, head) + element, merger.value(scale));
  }
  __syncwarp();  // in place, the LSE is one that the other lanes of the head read
  if (lane == 0 && out.lse.data) *out.lse.row(token, head) = narrow<OutLse>(Vec<float, 1>{merger.lse()})[0];
}
