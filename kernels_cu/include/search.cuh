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

// The same search, for an answer that is probably at or near `low`. The steps double until one passes the answer.
template <class Test> __device__ u32 first_true_from(u32 low, u32 high, Test test) {
  u32 probe = low;
  for (u32 step = 1; probe < high && !test(probe); step *= 2) low = probe + 1, probe += step;
  return first_true(low, lesser(probe, high), test);
}

// The same search, done by a whole warp. It makes 32 probes per round trip to memory, so two trips settle 1024 entries.
template <class Test> __device__ u32 warp_first_true(u32 low, u32 high, Test test) {
  while (low < high) {
    const u32 step = ceil_div(high - low, 32u);
    const u32 probe = low + (threadIdx.x % 32 + 1) * step - 1;
    low += step * __popc(__ballot_sync(FULL_WARP, probe < high && !test(probe)));
    high = lesser(high, low + step - 1);
  }
  return low;
}

// Reductions over all lanes of a warp. From sm_80 on, each is one instruction.
#if ARCH >= 80
__device__ inline u32 sum_of_warp(u32 value) { return __reduce_add_sync(FULL_WARP, value); }
__device__ inline int min_of_warp(int value) { return __reduce_min_sync(FULL_WARP, value); }
__device__ inline int max_of_warp(int value) { return __reduce_max_sync(FULL_WARP, value); }
#else
__device__ inline u32 sum_of_warp(u32 value) { return reduce_lanes<32>(value, [](u32 a, u32 b) { return a + b; }); }
__device__ inline int min_of_warp(int value) { return reduce_lanes<32>(value, lesser<int>); }
__device__ inline int max_of_warp(int value) { return reduce_lanes<32>(value, greater<int>); }
#endif

// An inclusive scan: combines the values of a warp's lanes up to this one.
template <class T, class Combine> __device__ T warp_scan(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(FULL_WARP, value, distance);
    if (fresh_thread() % 32 >= distance) value = combine(value, earlier);
  }
  return value;
}

__device__ inline u32 warp_running_sum(u32 value) { return warp_scan(value, [](u32 a, u32 b) { return a + b; }); }

template <class T> struct BlockScan { T earlier_warps, total; };

// Extends a warp's scan to its block. `reduce` combines the values of a warp, and a value of 0 must not change its
// result. `of_warp` is shared memory, which is in use until the block's next barrier.
template <class T, int WARPS, class Reduce>
__device__ BlockScan<T> scan_warps(T through_lane, T (&of_warp)[WARPS], Reduce reduce) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  if (lane == 31) of_warp[warp] = through_lane;
  __syncthreads();
  const T value = lane < WARPS ? of_warp[lane] : 0;
  return {reduce(lane < warp ? value : 0), reduce(value)};
}

struct RunningSum { u32 before, total; };

// The sum of the values of a block's earlier threads, and of all. For `warp_sums`, see `scan_warps`.
template <int WARPS> __device__ RunningSum block_running_sum(u32 value, u32 (&warp_sums)[WARPS]) {
  const u32 through_lane = warp_running_sum(value);
  const auto [earlier_warps, total] = scan_warps(through_lane, warp_sums, sum_of_warp);
  return {earlier_warps + through_lane - value, total};
}

struct RunningMax { int before, total; };

// The maximum of the values of a block's earlier threads, and of all of them. No value may be negative.
template <int BLOCK> __device__ RunningMax block_running_max(int value) {
  __shared__ int warp_max[BLOCK / 32];
  const int through_lane = warp_scan(value, greater<int>);
  const auto [earlier_warps, total] = scan_warps(through_lane, warp_max, max_of_warp);
  __syncthreads();  // the next call overwrites warp_max
  const int earlier_lanes = __shfl_up_sync(FULL_WARP, through_lane, 1);
  return {greater(earlier_warps, threadIdx.x % 32 ? earlier_lanes : 0), total};
}
