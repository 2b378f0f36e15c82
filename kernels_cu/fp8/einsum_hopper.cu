// Fp8Einsum on Hopper: FP8 wgmma, fed through a ring of stages in shared memory.
//
// A thread block makes TILE_M x TILE_N results at a time. A stage holds one K tile, a block of the sum: 128 bytes
// of each row of `a` and of `w`, and their scales. The warps have roles, and meet only at each stage's two barriers:
//
//   warp 0         waits for `empty`, and has the TMA fetch the rows                       -> `full`
//   warps 1 to 3   wait for `empty`, and write the scales, from any format and strides     -> `full`
//   the others     wait for `full`, multiply, and add the scaled sums to their totals      -> `empty`
//
// The producers so run up to STAGES K tiles ahead, and on into the next tile while the consumers store this one.
//
// Blocks of a cluster work together in one of two ways:
//   PAIRED      Two blocks take tiles one above the other. Each fetches half of their common weights for both, because
//               the L2 cache could not feed them separately at full speed.
//   SPLIT > 1   With too few tiles to fill the chip, SPLIT blocks each take a part of one tile's sum. They add the
//               parts through shared memory in a fixed order, so results do not vary between runs.
//
// Compiled in, beside the constants of einsum.cuh and those above:
//   THREADS, SHARED_BYTES   of a block, which has a multiprocessor to itself
//   PREFETCH                the K tiles of weights to request from memory while the previous kernel still runs
#include "fp8/einsum.cuh"
#include "include/sm90/tma.cuh"
#include "include/sm90/wgmma.cuh"

struct Params {
  TensorMap<3> a, w;  // [group, row, byte]
  Einsum einsum;
  i64 a_tile_bytes;  // fewer than TILE_M rows are fetched if there are fewer tokens
  Pdl pdl;
};

static_assert(CLUSTER == (PAIRED ? 2 : SPLIT));
constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr int PART_N = lesser(TILE_N, BLOCK), PARTS = TILE_N / PART_N;  // one wgmma takes columns that share a scale

// Scales that need no decoding are copied asynchronously, and then each lane of their warp arrives, instead of one.
template <class Format> constexpr bool COPIED = is_same<Format, float>;
constexpr int PRODUCER_ARRIVALS = 1 + (COPIED<WFormat> ? 32 : 1) + 2 * (COPIED<AFormat> ? 32 : 1);

struct Shared {
  u8 a[STAGES][TILE_M][BLOCK], w[STAGES][TILE_N][BLOCK];
  float a_scales[STAGES][TILE_M], w_scales[STAGES][4];
  Barrier full[STAGES], empty[STAGES];
  // What the other blocks of a split send: [receiving warp][sender][8 columns][lane].
  alignas(16) float inbox[SPLIT > 1 ? ceil_div(CONSUMER_WARPS, SPLIT) * (SPLIT - 1) * (TILE_N / 8) * 32 : 1][4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A role's place in the ring, and the parity of the barriers' phase on this trip around it.
struct Cursor {
  u32 stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Tile { int group, top, left, first_block, end_block; };

// Calls visit(tile) for the tiles of this block. Tiles that run at the same time share rows of `a`, which so come from
// memory once, and one group's weights, which stay in the L2 cache.
template <class Visit> __device__ void for_each_tile(const Einsum& p, Visit visit) {
  constexpr u32 ROWS = PAIRED ? 2 * TILE_M : TILE_M;
  const u32 across = ceil_div<u32>(p.columns, TILE_N), down = ceil_div<u32>(p.tokens, ROWS);
  const u32 rank = CLUSTER > 1 ? cluster_rank() : 0, share = SPLIT > 1 ? rank : 0, k_tiles = p.k_tiles;
  for (u32 i = blockIdx.x / CLUSTER; i < across * down * u32(p.groups); i += gridDim.x / CLUSTER) {
    const int top = i / across % down * ROWS + (PAIRED ? rank * TILE_M : 0);
    visit(Tile{int(i / across / down), top, int(i % across * TILE_N), int(share * k_tiles / SPLIT),
               int((share + 1) * k_tiles / SPLIT)});
  }
}

__device__ inline void produce_rows(const Params& p, Shared& shared) {
  constexpr int W_ROWS = PAIRED ? TILE_N / 2 : TILE_N;
  const int w_row = PAIRED ? cluster_rank() * W_ROWS : 0;
  Cursor at;
  bool first_tile = true;
  for_each_tile(p.einsum, [&](const Tile& tile) {
    if (first_tile) {
      if (tile.top < (PAIRED ? 2 : 1) * TILE_M)
        for (int block = tile.first_block; block < lesser(tile.end_block, tile.first_block + PREFETCH); ++block)
          p.w.prefetch({block * BLOCK, tile.left + w_row, tile.group});
      p.pdl.wait_and_release();  // only now, or later kernels would pile up on the multiprocessors left idle
      first_tile = false;
    }
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.phase ^ 1);
      full.arrive_and_expect(p.a_tile_bytes + TILE_N * BLOCK);
      const Coordinates<3> w_corner{block * BLOCK, tile.left + w_row, tile.group};
      if (PAIRED) p.w.multicast(shared.w[at.stage][w_row], full, w_corner, 0b11);
      else p.w.copy(shared.w[at.stage], full, w_corner);
      p.a.copy(shared.a[at.stage], full, {block * BLOCK, tile.top, tile.group});
    }
  });
}

// A thread brings the scales of ROWS rows: row_of(tile, i) says which, and slot_of(stage, i) where they go.
template <int ROWS, class Format, class RowOf, class SlotOf>
__device__ void produce_scales(const Einsum& p, Shared& shared, RowOf row_of, SlotOf slot_of) {
  Cursor at;
  wait_for_previous_kernel();
  for_each_tile(p, [&](const Tile& tile) {
    ScaleRow<Format> rows[ROWS];
    for (int i = 0; i < ROWS; ++i) rows[i] = row_of(tile, i);

    if constexpr (COPIED<Format>) {
#pragma unroll 1
      for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
        shared.empty[at.stage].wait(at.phase ^ 1);
        for (int i = 0; i < ROWS; ++i) copy_async(slot_of(at.stage, i), rows[i].data + block * rows[i].stride);
        shared.full[at.stage].arrive_after_copies();
      }
    } else {
      // Exponents have to be decoded. A trip to memory takes as long as several K tiles do, so it fetches a batch.
      constexpr int BATCH = 8;
      for (int first = tile.first_block; first < tile.end_block; first += BATCH) {
        float scales[BATCH][ROWS];
#pragma unroll
        for (int b = 0; b < BATCH; ++b)
          for (int i = 0; i < ROWS; ++i) scales[b][i] = rows[i][lesser(first + b, tile.end_block - 1)];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          if (first + b == tile.end_block) break;
          shared.empty[at.stage].wait(at.phase ^ 1);
          for (int i = 0; i < ROWS; ++i) *slot_of(at.stage, i) = scales[b][i];
          __syncwarp();
          if (threadIdx.x % 32 == 0) shared.full[at.stage].arrive();
          at.advance();
        }
      }
    }
  });
}

__device__ inline void produce(const Params& params, Shared& shared, int warp) {
  const Einsum& p = params.einsum;
  if (warp == 0) {
    if (threadIdx.x == 0) produce_rows(params, shared);
  } else if (warp == 1) {
    const int part = threadIdx.x % PARTS, last = (p.columns - 1) / BLOCK;
    produce_scales<1, WFormat>(
        p, shared,
        [&](const Tile& tile, int) { return p.w_scales.row(tile.group, lesser(tile.left / BLOCK + part, last)); },
        [&](int stage, int) { return &shared.w_scales[stage][part]; });
  } else {
    const int row = threadIdx.x - 64, last = p.tokens - 1;
    produce_scales<TILE_M / 64, AFormat>(
        p, shared,
        [&](const Tile& tile, int i) { return p.a_scales.row(tile.group, lesser(tile.top + row + 64 * i, last)); },
        [&](int stage, int i) { return &shared.a_scales[stage][row + 64 * i]; });
  }
}

using Totals = float[TILE_N / 2];

// One block of the sum for PART_N columns of this warp's 16 rows, on its way through the tensor cores.
struct Product {
  float sums[PART_N / 2];
  float upper_scale, lower_scale, w_scale;

  __device__ void start(const Shared& shared, u32 stage, int warp, int part) {
    // The scales come first, since wgmma keeps shared memory busy.
    const float* a_scales = &shared.a_scales[stage][16 * warp + threadIdx.x % 32 / 4];
    upper_scale = a_scales[0], lower_scale = a_scales[8], w_scale = shared.w_scales[stage][part];
    const u64 a = describe_rows(shared.a[stage][warp / 4 * 64]), w = describe_rows(shared.w[stage][part * PART_N]);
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

__device__ inline void hand_back(Shared& shared, u32 stage) {
  const int lane = threadIdx.x % 32;
  if (PAIRED && lane < 2) shared.empty[stage].arrive_in_block(lane);
  if (!PAIRED && lane == 0) shared.empty[stage].arrive();
}

// Adds one stage to the totals. While this warpgroup scales, the tensor cores work for another.
__device__ inline void consume_stage(Shared& shared, Cursor& at, int warp, Totals& totals) {
  shared.full[at.stage].wait(at.phase);
  Product product;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    product.start(shared, at.stage, warp, part);
    wgmma_wait<0>();
    if (part == PARTS - 1) hand_back(shared, at.stage);
    product.add_to(totals + part * PART_N / 2);
  }
  at.advance();
}

// The compiler serialises wgmma that is pending at the end of a loop, so stages overlap within unrolled runs only.
constexpr int RUN = 8;

// Adds RUN stages, and scales each while the next is multiplied. The widest tiles lack the registers for that.
__device__ inline void consume_overlapped(Shared& shared, Cursor& at, int warp, Totals& totals) {
  Product products[2];
  u32 previous = 0;
#pragma unroll
  for (int i = 0; i <= RUN; ++i) {
    if (i < RUN) {
      shared.full[at.stage].wait(at.phase);
      products[i % 2].start(shared, at.stage, warp, 0);
    }
    if (i > 0) {
      i < RUN ? wgmma_wait<1>() : wgmma_wait<0>();
      hand_back(shared, previous);
      products[(i - 1) % 2].add_to(totals);
    }
    previous = at.stage;
    if (i < RUN) at.advance();
  }
}

// Each warp's rows have an owner among the blocks of a split. Returns whether that is this block, which then has the
// whole sum. A split has one tile to a cluster, so the inbox is used once.
__device__ inline bool gather_split(Shared& shared, int warp, bool has_rows, Totals& totals) {
  const u32 owner = warp % SPLIT, distance = (cluster_rank() + SPLIT - owner) % SPLIT;
  const auto slot = [&](int sender, int j) {
    return shared.inbox[((warp / SPLIT * (SPLIT - 1) + sender) * (TILE_N / 8) + j) * 32 + threadIdx.x % 32];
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

__device__ inline void consume(const Einsum& p, Shared& shared, int warp) {
  Cursor at;
  wait_for_previous_kernel();
  for_each_tile(p, [&](const Tile& tile) {
    Totals totals = {};
    int k_tiles = tile.end_block - tile.first_block;
    if constexpr (PARTS == 1)
#pragma unroll 1
      for (; k_tiles >= RUN; k_tiles -= RUN) consume_overlapped(shared, at, warp, totals);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) consume_stage(shared, at, warp, totals);
    const int top = tile.top + 16 * warp;
    bool stores = top < p.tokens;
    if constexpr (SPLIT > 1) stores = gather_split(shared, warp, stores, totals);
    if (stores)
#pragma unroll
      for (int i = 0; i < TILE_N / 32; ++i)
        store_fragment(p, tile.group, top, tile.left + 32 * i, totals + FRAGMENT * i);
  });
  if (PAIRED) cluster_meet();  // the partner still signals this block's barriers
}

// Consumers of large tiles need more than an even share of the registers, which is 168, and producers can spare them.
constexpr bool SHIFT_REGISTERS = TILE_M == 128 && TILE_N >= 128;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    einsum_hopper(const __grid_constant__ Params p) {
  Shared& shared = locate_once(dynamic_shared<Shared>());
  const int warp = __shfl_sync(FULL_WARP, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    p.a.prefetch_map();
    p.w.prefetch_map();
  }
  if (warp == 1 && threadIdx.x % 32 < STAGES) {
    shared.full[threadIdx.x % 32].initialize(PRODUCER_ARRIVALS);
    shared.empty[threadIdx.x % 32].initialize(CONSUMER_WARPS * (PAIRED ? 2 : 1));
    publish_barriers();
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_meet();

  if (warp < 4) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared, warp);
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    consume(p.einsum, shared, warp - 4);
  }
}
