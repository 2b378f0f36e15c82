// The PTX of sm_90a that the einsum uses: barriers in shared memory, the copy engine (TMA), clusters and wgmma.
#pragma once
#include "common.cuh"

__device__ inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same object. Unless its address is hidden like this, every loop derives it anew from a slow special register.
template <class T> __device__ T& locate_once(T& object) {
  return *static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(FULL_WARP, shared_address(&object), 0)));
}

// ---- Clusters: thread blocks that run together, and can reach each other's shared memory.

__device__ inline u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where the block of that rank has what this block has at `pointer`.
__device__ inline u32 address_in_block(const void* pointer, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline void store_in_cluster(u32 address, const float* four) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four[0]), "f"(four[1]),
               "f"(four[2]), "f"(four[3])
               : "memory");
}

// Waits for all threads of the cluster that have not returned, and makes their writes visible.
__device__ inline void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// The same without the visibility, which would mean waiting for earlier stores to global memory.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// ---- Barriers. A phase ends when all expected arrivals and bytes have come, and the next one begins.

struct Barrier {
  u64 state;

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }

  // Arrives once this thread's calls of copy_float so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Returns once the latest phase of this parity has ended. A new barrier counts as past a phase of parity 1.
  __device__ void wait(u32 parity) {
    asm volatile(
        "{\n.reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows newly initialised barriers to the copy engine and to the rest of the cluster.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Starts a copy from global to shared memory.
__device__ inline void copy_float(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// ---- The copy engine. A map describes a [group, row, byte] array and a tile of it; rows past the end read as zeros.

struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Into the L2 cache only. All writes go through that, so this is safe while an earlier kernel still runs.
  __device__ void prefetch(int group, int row, int byte) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this), "r"(byte), "r"(row),
                 "r"(group));
  }

  // Starts a copy, whose bytes count on `done` as they land.
  __device__ void copy(void* to, Barrier& done, int group, int row, int byte) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(this), "r"(byte), "r"(row), "r"(group), "r"(shared_address(&done))
                 : "memory");
  }

  // The same into both blocks of a cluster of two, for one read of the cache.
  __device__ void copy_to_pair(void* to, Barrier& done, int group, int row, int byte) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
                 "l"(this), "r"(byte), "r"(row), "r"(group), "r"(shared_address(&done)), "h"(u16(0b11))
                 : "memory");
  }
};

// ---- Warpgroups: four warps that share a register budget and issue wgmma together.

template <int COUNT> __device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// How wgmma finds rows of 128 bytes as the copy engine leaves them: in groups of eight, 1024 bytes apart, with the
// 16-byte pieces of row r permuted by xor with r % 8. Adding n to the descriptor moves it on by 16 n bytes.
__device__ inline u64 describe_rows(const void* rows) {
  constexpr u64 GROUP_STRIDE = u64(1024 / 16) << 32, SWIZZLE_128 = 1ull << 62;
  return (shared_address(rows) & 0x3ffff) / 16 | GROUP_STRIDE | SWIZZLE_128;
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_48 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Starts d = a * w^T, or d += that, for 64 rows of `a` and 32, 64 or 128 rows of `w`, each of 32 FP8 values.
template <bool ADD> __device__ void wgmma(float (&d)[16], u64 a, u64 w) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 {" FIRST_16 "}, %16, %17, %18, 1, 1;"
               : SUMS_16(0)
               : "l"(a), "l"(w), "n"(int(ADD)));
}

template <bool ADD> __device__ void wgmma(float (&d)[32], u64 a, u64 w) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" FIRST_32 "}, %32, %33, %34, 1, 1;"
               : SUMS_16(0), SUMS_16(16)
               : "l"(a), "l"(w), "n"(int(ADD)));
}

template <bool ADD> __device__ void wgmma(float (&d)[64], u64 a, u64 w) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FIRST_64 "}, %64, %65, %66, 1, 1;"
               : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
               : "l"(a), "l"(w), "n"(int(ADD)));
}

// The compiler takes wgmma for finished once issued. This keeps it from moving uses of `d` across a fence or a wait.
template <int N> __device__ void pin_registers(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups still run.
template <int PENDING> __device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
