// Attention on Hopper's asynchronous tensor cores (wgmma), for prefills.
//
// A block stays on its multiprocessor until no item is left (see work.cuh). Its last warpgroup is the *producer*, which
// draws items, decides which of their tiles are needed, and loads them into rings in shared memory. The other two or
// three are *consumers*, with 64 rows of the item each. To them, the tiles of all items are one stream of *steps*:
//
//   for each step n:
//     start   scores = Q K[n]^T
//     start   sums += weights V[n - 1]
//     wait for the scores, and mask them
//     wait for the sums, and store them if step n opens another item
//     weights = the running softmax of the scores, which scales the sums if it has to move a peak
//
// The softmax takes about half as long as the products, on other units, so the aim is that the tensor cores never wait
// for it. The warpgroups take turns to start their two products, and each does its softmax under those of the others:
//
//   tensor cores   | QK 0 | PV 0 | QK 1 | PV 1 | QK 0 | PV 0 | QK 1 | PV 1 |
//   warpgroup 0                  | softmax  |                | softmax  |
//   warpgroup 1                                | softmax  |
//
// Starting the softmax under the warpgroup's own second product would take registers for two sets of weights, and is
// no faster.
//
// Since the stream does not stop between items, an item's first loads and its last stores are hidden in the same way.
// That is what short sequences need.
//
// Compiled in, beside the constants of the headers:
//   PRODUCER_REGISTERS   the consumers share the rest
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"

#include "attention/companions.cuh"

// Registers come in eights. Every thread starts with an equal part of the multiprocessor's.
constexpr int FIRST_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int CONSUMER_REGISTERS = FIRST_REGISTERS + (FIRST_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.query_ring.initialize(1, TEAM_THREADS);
    shared.key_ring.initialize(KeyFetch::ARRIVALS, TEAM_THREADS);
    shared.value_ring.initialize(ValueFetch::ARRIVALS, TEAM_THREADS);
    publish_barriers();
    p.query_map.prefetch_map();
    if (BOX_KEYS) p.key_map.prefetch_map(), p.value_map.prefetch_map();
  }
  prefetch_parameters(static_cast<const KeyValueProblem&>(p));
  __syncthreads();
  const u32 warp = uniform_warp();
  if (warp == 0 && p.pdl.may_start_early()) prefetch_first_step(p);
  p.pdl.wait_and_release();  // only now, which join_pieces counts on

  if (warp < TEAM_WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    p.work.batch.check();
    Consumer{p, shared, warp / 4}.run();
  } else {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp < TEAM_WARPS + PRODUCER_WARPS) Producer{p, shared}.run();
    p.work.batch.check();
  }
}
