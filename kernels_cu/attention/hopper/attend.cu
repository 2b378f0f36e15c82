// Attention on Hopper's asynchronous tensor cores (wgmma), for wide work tiles.
//
// The kernel is persistent: a block runs until no work tile is left (see scheduler.cuh). Its last warpgroup is the
// *producer*. It finds the next work tile and looks up what that needs, which together make a *task*. It then loads the
// task's key tiles into ring buffers in shared memory. The other one to three warpgroups are *consumers*, with 64 rows
// each. They see the steps of all tasks as one stream:
//
//   for each step n:
//     start   scores = Q K[n]^T
//     start   output += P V[n - 1]
//     wait for the scores, and mask them
//     wait for the output, and store it if step n opens another work tile
//     P = the online softmax of the scores, which scales the output if it has to raise a row max
//
// The softmax takes about half as long as the products and runs on other units, so the aim is that the tensor cores
// never wait for it. The warpgroups take turns to start their two products, and each overlaps its softmax with the
// products of the others (ping-pong scheduling):
//
//   tensor cores   | QK 0 | PV 0 | QK 1 | PV 1 | QK 0 | PV 0 | QK 1 | PV 1 |
//   warpgroup 0                  | softmax  |                | softmax  |
//   warpgroup 1                                | softmax  |
//
// Overlapping the softmax with the warpgroup's own second product would take registers for two sets of probabilities,
// and is no faster.
//
// The stream does not stop between work tiles, so their first loads and last stores are overlapped in the same way.
// That matters most for short sequences.
//
// Compiled in, beside the constants of the headers:
//   PRODUCER_REGISTERS   per producer thread; the consumers share the rest. Unused with one consumer, when all fit
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/producer.cuh"

// Registers are allocated in multiples of 8. Every thread starts with an equal part of the register file.
constexpr int FIRST_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int CONSUMER_REGISTERS = FIRST_REGISTERS + (FIRST_REGISTERS - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

extern "C" __global__ void __launch_bounds__(THREADS, 1) attend(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.task_ring.initialize(1, PRODUCER_THREADS);
    shared.query_ring.initialize(1, ROW_THREADS);
    shared.key_ring.initialize(KEY_ARRIVALS, ROW_THREADS);
    shared.value_ring.initialize(ValueFetch::ARRIVALS, ROW_THREADS);
    publish_barriers();
    p.query_map.prefetch_map();
    if (BOX_KEYS) p.key_map.prefetch_map(), p.value_map.prefetch_map();
  }
  prefetch_parameters<THREADS / 32>(static_cast<const KeyValueProblem&>(p));
  __syncthreads();
  const u32 warp = uniform_warp();
  p.pdl.wait_and_release();  // combine.cu relies on the release coming after the wait

  if (warp < ROW_WARPS) {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMER_REGISTERS>();
    p.schedule.batch.check();
    Consumer{p, shared, warp / 4}.run();
  } else {
    if constexpr (CONSUMERS > 1) shrink_registers<PRODUCER_REGISTERS>();
    if (warp < ROW_WARPS + PRODUCER_WARPS) Producer{p, shared}.run();
    else if (warp == ROW_WARPS + 3) schedule_tasks(p, shared);
    p.schedule.batch.check();
  }
  if (p.schedule.has_teams()) join_team(p.schedule, p.results, shared.tasks[0].tile);
}
