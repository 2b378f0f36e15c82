// FP8 wgmma, fed through a ring of stages in shared memory: what the einsum and the projection share on Hopper.
//
// A thread block makes TILE_M x TILE_N results at a time. A stage holds one K tile, a block of the sum: 128 bytes of
// each row of `a` and of `w`, and their scales. The warps have roles, and meet only at each stage's two barriers:
//
//   warps 0 to 3   produce: wait for `empty`, and fill the stage, in each kernel's own way   -> `full`
//   the others     consume: wait for `full`, multiply, and add the scaled sums to totals     -> `empty`
//
// The producers so run up to STAGES K tiles ahead, and on into the next tile while the consumers store this one.
//
// Blocks of a cluster work together in one of three ways:
//   PAIRED        Two blocks take tiles one above the other. Each fetches half of their common weights for both, which
//                 spares the L2 cache.
//   ABREAST > 1   So many blocks take tiles side by side. Each makes a part of their common rows of `a` for all.
//   SPLIT > 1     With too few tiles to fill the chip, SPLIT blocks each take a part of one tile's sum. They add the
//                 parts through shared memory in a fixed order, so results do not vary between runs.
//
// Compiled in, beside the constants of einsum.cuh and those above:
//   THREADS, SHARED_BYTES   of a block, which has a multiprocessor to itself
#pragma once
#include "fp8/einsum.cuh"
#include "include/sm90/tma.cuh"
#include "include/sm90/wgmma.cuh"

constexpr int FEEDERS = PAIRED ? 2 : ABREAST;  // the blocks that write to each stage
static_assert(CLUSTER == FEEDERS * SPLIT);
constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr int PART_N = lesser(TILE_N, BLOCK), PARTS = TILE_N / PART_N;  // one wgmma takes columns that share a scale

struct Ring {
  u8 a[STAGES][TILE_M][BLOCK], w[STAGES][TILE_N][BLOCK];
  float a_scales[STAGES][TILE_M], w_scales[STAGES][4];
  Barrier full[STAGES], empty[STAGES];
  // What the other blocks of a split send: [receiving warp][sender][8 columns][lane].
  alignas(16) float inbox[SPLIT > 1 ? ceil_div(CONSUMER_WARPS, SPLIT) * (SPLIT - 1) * (TILE_N / 8) * 32 : 1][4];
};

// A role's place in the ring, and the parity of the barriers' phase on this trip around it.
struct Cursor {
  u32 stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Tile { int group, top, left, first_block, end_block; };

// This block's tiles. Tiles that run at the same time share rows of `a`, which so come from memory once, and one
// group's weights, which stay in the L2 cache.
struct Tiles {
  static constexpr u32 HEIGHT = PAIRED ? 2 * TILE_M : TILE_M, WIDTH = ABREAST * TILE_N;  // of a cluster
  const Einsum& p;
  u32 index = blockIdx.x / CLUSTER;
  const u32 across = ceil_div<u32>(p.columns, WIDTH), down = ceil_div<u32>(p.tokens, HEIGHT);
  const u32 rank = CLUSTER > 1 ? cluster_rank() : 0;

  __device__ bool more() const { return index < across * down * u32(p.groups); }
  __device__ void advance() { index += gridDim.x / CLUSTER; }

  __device__ Tile current() const {
    const u32 share = SPLIT > 1 ? rank : 0, k_tiles = p.k_tiles;
    const int top = index / across % down * HEIGHT + (PAIRED ? rank * TILE_M : 0);
    const int left = index % across * WIDTH + (ABREAST > 1 ? rank * TILE_N : 0);
    return {int(index / across / down), top, left, int(share * k_tiles / SPLIT), int((share + 1) * k_tiles / SPLIT)};
  }
};

template <class Visit> __device__ void for_each_tile(const Einsum& p, Visit visit) {
  for (Tiles tiles{p}; tiles.more(); tiles.advance()) visit(tiles.current());
}

using Totals = float[TILE_N / 2];

// One block of the sum for PART_N columns of this warp's 16 rows, on its way through the tensor cores.
struct Product {
  float sums[PART_N / 2];
  float upper_scale, lower_scale, w_scale;

  __device__ void start(const Ring& ring, u32 stage, int warp, int part) {
    // The scales come first, since wgmma keeps shared memory busy.
    const float* a_scales = &ring.a_scales[stage][16 * warp + threadIdx.x % 32 / 4];
    upper_scale = a_scales[0], lower_scale = a_scales[8], w_scale = ring.w_scales[stage][part];
    const u64 a = describe_rows(ring.a[stage][warp / 4 * 64]), w = describe_rows(ring.w[stage][part * PART_N]);
    pin_registers(sums);
    wgmma_fence();
    wgmma<Fp8, false>(sums, a, w);
    for (int k = 1; k < 4; ++k) wgmma<Fp8, true>(sums, a + 2 * k, w + 2 * k);
    wgmma_commit();
  }

  __device__ void add_to(float* totals) {
    pin_registers(sums);
    add_scaled<PART_N / 2>(totals, sums, multiply_subnormal(upper_scale, w_scale),
                           multiply_subnormal(lower_scale, w_scale));
  }
};

__device__ inline void hand_back(Ring& ring, u32 stage) {
  const int lane = threadIdx.x % 32;
  if (FEEDERS > 1 && lane < FEEDERS) ring.empty[stage].arrive_in_block(lane);
  if (FEEDERS == 1 && lane == 0) ring.empty[stage].arrive();
}

// Adds one stage to the totals. While this warpgroup scales, the tensor cores work for another.
__device__ inline void consume_stage(Ring& ring, Cursor& at, int warp, Totals& totals) {
  ring.full[at.stage].wait(at.phase);
  Product product;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    product.start(ring, at.stage, warp, part);
    wgmma_wait<0>();
    if (part == PARTS - 1) hand_back(ring, at.stage);
    product.add_to(totals + part * PART_N / 2);
  }
  at.advance();
}

// The compiler serialises wgmma that is pending at the end of a loop, so stages overlap within unrolled runs only.
constexpr int RUN = 8;

// Adds RUN stages, and scales each while the next is multiplied. The widest tiles lack the registers for that.
__device__ inline void consume_overlapped(Ring& ring, Cursor& at, int warp, Totals& totals) {
  Product products[2];
  u32 previous = 0;
#pragma unroll
  for (int i = 0; i <= RUN; ++i) {
    if (i < RUN) {
      ring.full[at.stage].wait(at.phase);
      products[i % 2].start(ring, at.stage, warp, 0);
    }
    if (i > 0) {
      i < RUN ? wgmma_wait<1>() : wgmma_wait<0>();
      hand_back(ring, previous);
      products[(i - 1) % 2].add_to(totals);
    }
    previous = at.stage;
    if (i < RUN) at.advance();
  }
}

// Each warp's rows have an owner among the blocks of a split. Returns whether that is this block, which then has the
// whole sum. A split has one tile to a cluster, so the inbox is used once.
__device__ inline bool gather_split(Ring& ring, int warp, bool has_rows, Totals& totals) {
  const u32 owner = warp % SPLIT, distance = (cluster_rank() + SPLIT - owner) % SPLIT;
  const auto slot = [&](int sender, int j) {
    return ring.inbox[((warp / SPLIT * (SPLIT - 1) + sender) * (TILE_N / 8) + j) * 32 + threadIdx.x % 32];
  };
  if (has_rows && distance > 0)
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j)
      store_in_cluster(address_in_block(slot(distance - 1, j), owner), totals + 4 * j);
  cluster_sync();
  if (!has_rows || distance > 0) return false;
#pragma unroll 1
  for (int sender = 0; sender < SPLIT - 1; ++sender)
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j) {
      const Vec<float, 4> received = load<4>(slot(sender, j));
      for (int i = 0; i < 4; ++i) totals[4 * j + i] += received[i];
    }
  return true;
}

__device__ inline void consume(const Einsum& p, Ring& ring, int warp) {
  Cursor at;
  wait_for_previous_kernel();
  for_each_tile(p, [&](const Tile& tile) {
    Totals totals = {};
    int k_tiles = tile.end_block - tile.first_block;
    if constexpr (PARTS == 1)
#pragma unroll 1
      for (; k_tiles >= RUN; k_tiles -= RUN) consume_overlapped(ring, at, warp, totals);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) consume_stage(ring, at, warp, totals);
    const int top = tile.top + 16 * warp;
    bool stores = top < p.tokens;
    if constexpr (SPLIT > 1) stores = gather_split(ring, warp, stores, totals);
    if (stores)
#pragma unroll
      for (int i = 0; i < TILE_N / 32; ++i)
        store_fragment(p, tile.group, top, tile.left + 32 * i, totals + FRAGMENT * i);
  });
  if (FEEDERS > 1) cluster_meet();  // the others still signal this block's barriers
}

// Consumers of large tiles need more than an even share of the registers, which is 168, and producers can spare them.
constexpr bool SHIFT_REGISTERS = TILE_M == 128 && TILE_N >= 128;

// A kernel's whole course. produce(warp) fills the stages, and each one's `full` takes so many `arrivals`.
template <int PRODUCER_REGISTERS, class Produce>
__device__ void run_roles(const Einsum& p, Ring& ring, int arrivals, Produce produce) {
  const int warp = __shfl_sync(FULL_WARP, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
  if (warp == 1 && threadIdx.x % 32 < STAGES) {
    ring.full[threadIdx.x % 32].initialize(arrivals);
    ring.empty[threadIdx.x % 32].initialize(CONSUMER_WARPS * FEEDERS);
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_meet();

  if (warp < 4) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    produce(warp);
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<(3 * 168 - PRODUCER_REGISTERS) / 2>();
    consume(p, ring, warp - 4);
  }
}
