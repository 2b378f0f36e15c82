// Clusters: thread blocks that run together, and can reach each other's shared memory.
#pragma once
#include "include/core.cuh"

// Returns `object`, which is in shared memory. In a cluster, its address depends on a slow special register, which
// every loop would read anew unless a shuffle hides where the address came from.
template <class T> __device__ T& locate_once(T& object) {
  return *static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(FULL_WARP, shared_address(&object), 0)));
}

// True in one lane of the warp, which has to call it as a whole. The compiler then knows that a single thread runs.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.u32 %0, 1, 0, one;\n}" : "=r"(elected));
  return elected;
}

__device__ inline u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Maps a pointer into this block's shared memory to the same address in the block of that rank.
__device__ inline u32 address_in_block(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// The same as a pointer, for ordinary loads and stores.
template <class T> __device__ T* pointer_in_block(T* pointer, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

// Waits for all threads of the cluster that have not returned, and makes their writes visible.
__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Waits like cluster_sync, but does not make writes visible, which would mean waiting for stores to global memory.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// Waits like cluster_sync, but makes only each block's writes to its own shared memory visible. The fence for that
// needs CUDA 12.8.
__device__ inline void cluster_publish() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_meet();
#else
  cluster_sync();
#endif
}
