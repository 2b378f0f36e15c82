// Searches and scans over sorted integers. The searches stay within [low, high] even if the data is not sorted.
#pragma once
#include "include/core.cuh"

// The first index of [low, high) that passes `test`, or `high`. Later indices have to pass too.
template <class Test> __device__ u32 first_true(u32 low, u32 high, Test test) {
  while (low < high) {
    const u32 middle = low + (high - low) / 2;
    if (test(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The same for a whole warp with one question: 32 probes to a trip to memory, so two trips settle 1024 entries.
template <class Test> __device__ u32 warp_first_true(u32 low, u32 high, Test test) {
  while (low < high) {
    const u32 step = ceil_div(high - low, 32u);
    const u32 probe = low + (threadIdx.x % 32 + 1) * step - 1;
    low += step * __popc(__ballot_sync(FULL_WARP, probe < high && !test(probe)));
    high = lesser(high, low + step - 1);
  }
  return low;
}

// Of the values of all lanes of a warp. From sm_80 on, each is one instruction.
#if ARCH >= 80
__device__ inline u32 sum_of_warp(u32 value) { return __reduce_add_sync(FULL_WARP, value); }
__device__ inline int min_of_warp(int value) { return __reduce_min_sync(FULL_WARP, value); }
__device__ inline int max_of_warp(int value) { return __reduce_max_sync(FULL_WARP, value); }
#else
__device__ inline u32 sum_of_warp(u32 value) { return reduce_lanes<32>(value, [](u32 a, u32 b) { return a + b; }); }
__device__ inline int min_of_warp(int value) { return reduce_lanes<32>(value, lesser<int>); }
__device__ inline int max_of_warp(int value) { return reduce_lanes<32>(value, greater<int>); }
#endif

// The sum of the values of a warp's lanes up to this one.
__device__ inline u32 warp_running_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(FULL_WARP, value, distance);
    if (fresh_thread() % 32 >= distance) value += earlier;
  }
  return value;
}

struct RunningSum { u32 before, total; };

// The sum of the values of a block's earlier threads, and of all. `warp_sums` has a word of shared memory for each
// warp, and is in use until the block's next barrier.
template <int WARPS> __device__ RunningSum block_running_sum(u32 value, u32 (&warp_sums)[WARPS]) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, through_lane = warp_running_sum(value);
  if (lane == 31) warp_sums[warp] = through_lane;
  __syncthreads();
  const u32 sum = lane < WARPS ? warp_sums[lane] : 0;
  return {sum_of_warp(lane < warp ? sum : 0) + through_lane - value, sum_of_warp(sum)};
}

struct RunningMax { int own, total; };

// The maximum of the values, none negative, of a block's threads up to this one, and of all of them.
template <int BLOCK> __device__ RunningMax block_running_max(int value) {
  __shared__ int warp_max[BLOCK / 32];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)  // a lane with no source gets its own value back
    value = greater(value, __shfl_up_sync(FULL_WARP, value, distance));
  if (threadIdx.x % 32 == 31) warp_max[threadIdx.x / 32] = value;
  __syncthreads();
  RunningMax result{value, 0};
#pragma unroll
  for (u32 warp = 0; warp < BLOCK / 32; ++warp) {
    if (warp == threadIdx.x / 32) result.own = greater(value, result.total);
    result.total = greater(result.total, warp_max[warp]);
  }
  __syncthreads();  // the next call overwrites warp_max
  return result;
}
