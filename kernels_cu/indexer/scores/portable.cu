// The index scores on mma.sync, for any GPU from sm_75 on. FP8 is widened to float16, which holds it exactly.
//
// A task's queries (see shares.cuh) wait in shared memory, and the block's warps take turns at its steps. A step's 32
// keys go from global memory straight to a warp's registers, while it multiplies the previous ones with every head.
//
// A product may add its terms in any order, and have its rows in any order. So a lane reads whole vectors, of four
// neighbouring keys, which lie in one page. In the end it has the score of the step's key of its own number.
//
// Compiled in, beside the constants of problem.cuh:
//   PADDED_HEADS   a multiple of 16
#include "include/mma/warp.cuh"
#include "indexer/scores/problem.cuh"

constexpr int WARPS = THREADS / 32, TILE_HEADS = TILE_ROWS * PADDED_HEADS;
static_assert(STEP_KEYS == 32);

struct Params : Problem {
  Pdl pdl;
};

struct Shared {
  uint4 queries[TILE_HEADS / 8][4][32];  // [8 heads, 32 elements, lane], as the products take them
  alignas(8) float weights[TILE_HEADS];
  Shares shares;
};

// The 32 codes that a lane has of a key or a head. Each word is its part of one product of depth 16.
using Codes = Vec<u32, 8>;

__device__ inline Codes load_codes(const u8* row, bool wanted) {
  Vec<uint4, 2> vectors = {};
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (const int byte = 64 * i + threadIdx.x % 4 * 16; wanted && byte < HEAD_SIZE)
      vectors[i] = *reinterpret_cast<const uint4*>(row + byte);
  return bit_cast<Codes>(vectors);
}

__device__ inline void stage_queries(const Params& p, Shared& shared, const Tile& tile) {
  for (int i = threadIdx.x / 4; i < tile.rows * PADDED_HEADS; i += THREADS / 4) {
    const int row = tile.first_row + i / PADDED_HEADS, head = lesser(i % PADDED_HEADS, HEADS - 1);
    const bool exists = i % PADDED_HEADS < HEADS;
    const float weight = exists ? p.weights.row(row)[head] : 0;
    const Codes codes = load_codes(p.query.row(row, head), exists);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      shared.queries[i / 8][k][threadIdx.x % 32] =
          bit_cast<uint4>(Vec<uint2, 2>{fp8x4_to_half4(codes[2 * k]), fp8x4_to_half4(codes[2 * k + 1])});
    if (threadIdx.x % 4 == 0) shared.weights[i] = weight * (0.5f * FP8_GAIN * FP8_GAIN);
  }
}

// Loads a warp's keys ahead of their use. The table is read two steps ahead, and the cache one step.
struct KeyStream {
  const Params& p;
  const int sequence;
  const Range wanted;
  int first;  // of this lane's four keys, in the step that `entry` is for
  Page entry;
  Codes codes[4];
  float scale;

  __device__ void look_up() { entry = p.table.entry_of(sequence, first, first < wanted.end); }

  __device__ void fetch() {
    const int page = p.table.checked(entry, sequence, first, first < wanted.end), own = threadIdx.x % 4;
    const u32 slot = p.table.slot_of(0, first);
    const u8* row = p.codes.row(greater(page, 0), slot);
#pragma unroll
    for (int r = 0; r < 4; ++r) codes[r] = load_codes(row + r * p.codes.stride[1], page >= 0 && first + r < wanted.end);
    scale = page >= 0 && first + own < wanted.end ? p.scales.row(page)[slot + own] : 0;
    first += WARPS * STEP_KEYS;
    look_up();
  }

  __device__ LeftOperand<32, 128> widened() const {
    LeftOperand<32, 128> keys;
#pragma unroll
    for (int r = 0; r < 4; ++r)
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const uint2 halves = fp8x4_to_half4(codes[r][k]);
        keys.pair(r, 4 * k) = halves.x, keys.pair(r, 4 * k + 2) = halves.y;
      }
    return keys;
  }
};

// The sum over the heads of one row of the tile, for this lane's key.
__device__ __forceinline__ float sum_over_heads(const Shared& shared, const LeftOperand<32, 128>& keys, int row) {
  const u32 lane = threadIdx.x % 32;
  PerRow<32> sums = {};
#pragma unroll 2
  for (int done = 0; done < PADDED_HEADS; done += 16) {
    const int head = row * PADDED_HEADS + done;
    Accumulators<32, 16> products;
    add_product_of_rows<Half, 128>(
        products, [&](int slab, int first) { return keys.blocks[slab][first / 16]; },
        [&](int top, int first) { return bit_cast<Words>(shared.queries[u32(head + top) / 8][first / 32][lane]); });
    products.for_each([&](float product, int r, int i) {
      sums[r] = fmaf(twice_relu(product), shared.weights[head + products.column(i)], sums[r]);
    });
  }
  return add_across(add_across(sums[0], sums[1], 1), add_across(sums[2], sums[3], 1), 2);
}

__device__ __forceinline__ void compute(const Params& p, Shared& shared, const Task& task) {
  const int lane = threadIdx.x % 32, first_step = task.steps.first + uniform_warp();
  KeyStream stream{p, task.tile.sequence, task.keys(), first_step * STEP_KEYS + lane / 4 * 4};
  stream.look_up();
  stream.fetch();
  stage_queries(p, shared, task.tile);
  __syncthreads();
  for (int step = first_step; step < task.steps.end; step += WARPS) {
    const auto keys = stream.widened();
    const float scale = stream.scale;
    stream.fetch();
#pragma unroll 1
    for (int row = 0; row < task.tile.rows; ++row)
      p.writer(task.tile, row).write(step * STEP_KEYS + lane, sum_over_heads(shared, keys, row) * scale);
  }
  __syncthreads();  // the next task overwrites the queries
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) index_scores(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  if (threadIdx.x < 32) p.prefetch_table();
  p.pdl.wait_and_release();
  shared.shares.add_up(p.rows);
  __syncthreads();
  shared.shares.for_each_task(p.rows, [&](const Task& task) { compute(p, shared, task); });
  p.finish_rows(threadIdx.x / 32, WARPS);
  p.rows.batch.check();
}
