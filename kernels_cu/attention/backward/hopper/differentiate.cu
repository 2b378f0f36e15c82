// Attention's backward pass on Hopper's asynchronous tensor cores (wgmma). ../problem.cuh explains the terms.
//
// A block stays on its multiprocessor until no task is left. Two warpgroups are *consumers*, with 64 keys each. A step
// has five products, and all other work of a consumer comes while one of its own runs:
//
//   tensor cores   | S^T = K Q^T | dP^T = V dO^T | dV += P^T dO | dQ = dS K | dK += dS^T Q  |
//   the warpgroup                | P             | dS           |           | hands dQ over |
//
// P and dS feed dV and dK from the registers where they are made. dQ sums over the keys of both warpgroups, so dS goes
// through shared memory as well, and the two meet once in a step.
//
// With heads of more than 128, P goes through shared memory too, and dQ comes last. See WIDE in pipeline.cuh. A block
// then has only 64 keys, and would send twice as many bytes of dQ through the L2 cache for the same arithmetic. So
// unless the sequences are short, a *pair* of blocks shares a task of 128 keys. The two send each other their dS, and
// each computes half of dQ's columns from the keys of both.
//
// The third warpgroup has a job for each of its warps. The *scheduler* finds the steps, and the *loader* has the TMA
// fetch their tiles. Two *writers* take the consumers' dQ in turn, wait until it is this task's turn at the sums, and
// have the TMA add it to them. So a consumer waits for other blocks only if both writers do. Where a task is the last
// at a tile, the writer fetches the sums instead, and the consumers write the result.
#include "attention/backward/hopper/consumer.cuh"
#include "attention/backward/hopper/producer.cuh"

static_assert(THREADS == CONSUMER_THREADS + 128);
enum Job { SCHEDULER = CONSUMER_THREADS / 32, LOADER, FIRST_WRITER };

// Neither block of a pair may end while the other still reaches into its shared memory.
__device__ inline void leave_together() {
  if (PAIRED) __syncwarp(), cluster_meet();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) differentiate(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.step_ring.initialize(place_in_pair() ? 1 : 32, PAIRED ? 2 * (1 + WRITERS) : 32 + WRITERS);
    shared.key_ring.initialize(1, CONSUMER_THREADS);
    shared.query_ring.initialize(1 + 32, CONSUMER_THREADS);  // the TMA's, and each lane's statistics
    shared.d_out_ring.initialize(1, CONSUMER_THREADS);
    shared.round_ring.initialize(CONSUMER_THREADS, 1);
    for (Barrier& fetched : shared.fetched) fetched.initialize(1);
    for (Barrier& received : shared.received) received.initialize(1);
    publish_barriers();
    p.query_map.prefetch_map(), p.key_map.prefetch_map(), p.value_map.prefetch_map(), p.d_out_map.prefetch_map();
  }
  prefetch_parameters(static_cast<const Backward&>(p));
  __syncthreads();
  if (PAIRED) cluster_meet();
  const u32 warp = uniform_warp();
  p.pdl.wait_and_release();

  if (warp < SCHEDULER) {
    grow_registers<240>();
    Consumer<>{p, &shared, warp / 4, warp % 4}.run();
    leave_together();
  } else {
    shrink_registers<24>();
    if (warp == SCHEDULER && place_in_pair() == 0) schedule_steps(p, shared);
    else if (warp == LOADER) load_tiles(p, shared);
    else if (warp >= FIRST_WRITER && threadIdx.x % 32 == 0) write_sums(p, shared, warp - FIRST_WRITER);
    leave_together();
  }
}
