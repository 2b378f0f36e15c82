// The threads that share a task: one block, or from sm_90 on the blocks of a cluster.
#pragma once
#include "include/sm90/cluster.cuh"

#if ARCH >= 90
#define IN_CLUSTERS_OF(blocks) __cluster_dims__(blocks, 1, 1)
#else
#define IN_CLUSTERS_OF(blocks)
#endif

// All threads of the team have to make each call but `rank`, `thread` and `in_block`.
template <int BLOCK_THREADS, int BLOCK_COUNT> struct Team {
  static constexpr int BLOCKS = BLOCK_COUNT, SIZE = BLOCK_THREADS * BLOCKS, WARPS = SIZE / 32;

  // Two mailboxes are used in turn, since a warp may post its next value while others still read the previous ones.
  struct Mailboxes { uint4 by_warp[2][WARPS]; };
  Mailboxes& mailboxes;  // in shared memory
  int turn = 0;

  __device__ static u32 rank() {
    if constexpr (BLOCKS > 1) return cluster_rank();
    else return 0;
  }

  __device__ static u32 thread() { return rank() * BLOCK_THREADS + fresh_thread(); }

  // Returns the copy of `object` in the shared memory of the block of that rank. That block has to be running.
  template <class T> __device__ static T& in_block(T& object, u32 rank) {
    if constexpr (BLOCKS > 1) return *pointer_in_block(&object, rank);
    else return object;
  }

  // Needed before the first access to another block's shared memory and after the last, unless a `sync` is there.
  __device__ static void assemble() {
    if constexpr (BLOCKS > 1) cluster_meet();
  }

  __device__ static void sync() {
    if constexpr (BLOCKS > 1) cluster_sync();
    else __syncthreads();
  }

  // A quicker `sync`, for blocks that have written only to their own shared memory.
  __device__ static void publish() {
    if constexpr (BLOCKS > 1) cluster_publish();
    else __syncthreads();
  }

  // Takes a value that all lanes of a warp agree on, and returns those of all warps. They last until the next gather.
  template <class T> __device__ const T* gather(const T& value) {
    static_assert(sizeof(T) <= sizeof(uint4));
    T* const values = reinterpret_cast<T*>(mailboxes.by_warp[turn ^= 1]);
    const u32 own = thread(), lane = own % 32;
    if (lane < BLOCKS) in_block(values[own / 32], lane) = value;
    sync();
    return values;
  }

  // Combines what `gather` returned. The order of `combine` must not matter.
  template <class T, class Combine> __device__ static T fold(const T* values, Combine combine) {
    constexpr int LANES = lesser(WARPS, 32);
    T value = values[threadIdx.x % LANES];
#pragma unroll
    for (int first = LANES; first < WARPS; first += LANES) value = combine(value, values[first + threadIdx.x % LANES]);
    return reduce_lanes<LANES>(value, combine);
  }

  // Combines the values of all threads, for all threads.
  template <class T, class Combine> __device__ T reduce(const T& value, Combine combine) {
    return fold(gather(reduce_lanes<32>(value, combine)), combine);
  }
};
