// The kernels that may run before and after a main loop. They take its Params, so they are included after those.
#pragma once
#include "attention/rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Params p) {
  begin_kernel(p.pdl);
  if (p.taken && thread_index() == 0) *p.taken = 0;
  if (p.work.in_shares && thread_index() < 32) {
    const bool needed = p.work.needs_shares();
    if (threadIdx.x == 0) *p.work.in_shares = needed;
  }
  p.prepare();
}

extern "C" __global__ void __launch_bounds__(THREADS, JOIN_RUNS > 1 ? 1024 / THREADS : ONE_BLOCK_ON_BLACKWELL)
    combine(const __grid_constant__ Params p) {
  p.pdl.release_before_wait();
  prefetch_parameters(p);
  join_pieces(p.work, p.results, p.pdl);
}
