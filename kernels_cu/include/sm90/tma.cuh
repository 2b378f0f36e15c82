// The Tensor Memory Accelerator (TMA), which copies a box of a strided array into shared memory.
#pragma once
#include "include/sm90/mbarrier.cuh"

// The corner of a box, with the innermost axis first.
template <int RANK> using Coordinates = Vec<int, RANK>;

// An instruction names its rank and takes as many coordinates, so each is spelled for ranks 2 to 5. The map is operand
// %0 and the coordinates %1 to %5; the instruction's own operands start at %6.
#define TMA_OF_RANK(rank, corner, head, middle, tail, ...)                                                   \
  if constexpr (RANK == rank)                                                                                \
  asm volatile(head "." #rank "d" middle " [%0, {" corner "}]" tail ";" ::"l"(this), "r"(at[0]), "r"(at[1]), \
               "r"(at[2 % RANK]), "r"(at[3 % RANK]), "r"(at[4 % RANK]), __VA_ARGS__ : "memory")
#define TMA(...)                                 \
  TMA_OF_RANK(2, "%1, %2", __VA_ARGS__);         \
  TMA_OF_RANK(3, "%1, %2, %3", __VA_ARGS__);     \
  TMA_OF_RANK(4, "%1, %2, %3, %4", __VA_ARGS__); \
  TMA_OF_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

// Describes an array and the size of a box, whose rows are 128 bytes and land swizzled (see wgmma.cuh). What lies past
// the array's ends reads as zeros.
template <int RANK> struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Prefetches a box into the L2 cache. All writes go through L2, so this is safe while an earlier kernel still runs.
  __device__ void prefetch(Coordinates<RANK> at) const {
    TMA("cp.async.bulk.prefetch.tensor", ".L2.global", "", "n"(0));
  }

  // Starts a copy, whose bytes count on `done` as they land.
  __device__ void copy(void* to, Barrier& done, Coordinates<RANK> at) const {
    TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6],", ", [%7]",
        "r"(shared_address(to)), "r"(shared_address(&done)));
  }

  // The same, but what is `read_once` leaves the L2 cache first.
  __device__ void copy(void* to, Barrier& done, Coordinates<RANK> at, bool read_once) const {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6],",
        ", [%7], %8", "r"(shared_address(to)), "r"(shared_address(&done)), "l"(read_once ? first : normal));
  }

  // The same into each block of the cluster whose bit is set in `ranks`, for one read of the L2 cache.
  __device__ void multicast(void* to, Barrier& done, Coordinates<RANK> at, u16 ranks) const {
    TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6],",
        ", [%7], %8", "r"(shared_address(to)), "r"(shared_address(&done)), "h"(ranks));
  }
};

// The TMA moves plain runs of bytes too, in multiples of 16. This starts a copy into shared memory.
__device__ inline void load_bulk(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)) : "memory");
}

// Starts a copy to the shared memory of another block of the cluster, which also counts as one arrival there. `to` and
// `done` are given as this block's own. What threads have written to `from` needs a fence_for_wgmma first.
__device__ inline void send_bulk(void* to, const void* from, u32 bytes, Barrier& done, u32 rank) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%3], %2;\n"
               "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_in_block(to, rank)), "r"(shared_address(from)), "r"(bytes),
               "r"(address_in_block(&done, rank)) : "memory");
}

// Starts a copy out of shared memory.
__device__ inline void store_bulk(float* to, const float* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// The same, but the L2 cache adds each float to what is there, atomically.
__device__ inline void add_bulk(float* to, const float* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Closes a group of this thread's stores and additions, and waits until at most PENDING groups still have to be read.
template <int PENDING> __device__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Waits until all closed groups are done, as far as this thread can tell.
__device__ inline void wait_for_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders the TMA's accesses to global memory with ordinary ones, such as those to a counter that guards them.
__device__ inline void fence_for_bulk() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
