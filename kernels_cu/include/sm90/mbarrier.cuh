// Barriers in shared memory (mbarrier). A phase ends when all expected arrivals and bytes have come.
#pragma once
#include "include/sm90/cluster.cuh"

struct Barrier {
  u64 state;

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  // It avoids a branch, after which the compiler would no longer know which values are uniform.
  __device__ void arrive_if(bool condition) {
    asm volatile("{\n.reg .pred arrives;\nsetp.ne.u32 arrives, %1, 0;\n"
                 "@arrives mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
                 ::"r"(shared_address(this)), "r"(u32(condition)) : "memory");
  }

  __device__ void arrive_in_block(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }

  // Arrives once this thread's calls of copy_async so far have landed.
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

// Stores four floats where the block of that rank has `to`. Their bytes count on its `done`, so no fence is needed.
__device__ inline void send_to_block(u32 rank, float* to, const float* four, Barrier& done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address_in_block(to, rank)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]),
               "r"(address_in_block(&done, rank)) : "memory");
}

// Makes newly initialised barriers visible to the TMA and to the rest of the cluster.
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes ordinary stores and cp.async to shared memory visible to wgmma, which reads through the async proxy.
__device__ inline void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Named barriers, numbered 1 to 15, for `threads` of a block's threads. A thread that only arrives does not wait.
__device__ inline void meet_at(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void arrive_at(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
