// The gradient of the sinks, -sum(exp(sink - lse) * delta) over all queries, with a block for each head.
//
// Compiled in:
//   Sink, HEADS, THREADS
#include "include/numbers.cuh"

struct Params {
  View<const float, 2> statistics;  // as prepare.cu has written them
  View<const Sink, 1> sinks;
  Sink* d_sinks;
  int tokens;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) sinks(const __grid_constant__ Params p) {
  __shared__ float of_warp[1][THREADS / 32];
  const i64 head = block_index();
  begin_kernel(p.pdl);
  if (head >= HEADS) return;

  const float sink = float(widen(*p.sinks.row(head))) * LOG2_E;
  float sum = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < p.tokens; token += THREADS) {
    const float lse = p.statistics.row(0, head)[token];  // infinite for a row without weights
    sum += (lse == infinity() ? 0 : fast_exp2(sink - lse)) * p.statistics.row(1, head)[token];
  }
  sum = sum_over_threads<THREADS, 1>({sum}, of_warp)[0];
  if (threadIdx.x == 0) p.d_sinks[head] = narrow<Sink>(sum, sum)[0];
}
