// Fp8Einsum on Hopper: FP8 wgmma, fed through a ring of stages in shared memory.
//
// A thread block computes TILE_M x TILE_N results at a time. A stage holds one K tile: 128 bytes of each row of `a` and
// of `w`, and their scales. Each warp has one role, and the roles meet only at the two barriers of each stage:
//
//   warp 0         waits for `empty`, and has the TMA fetch the rows                       -> `full`
//   warps 1 to 3   wait for `empty`, and write the scales, from any format and strides     -> `full`
//   the others     wait for `full`, multiply, and add the scaled sums to their totals      -> `empty`
//
// So the producers run up to STAGES K tiles ahead, and start on the next tile while the consumers store this one.
//
// Compiled in, beside the constants of einsum.cuh and einsum_tiles.cuh:
//   STAGES, THREADS, SHARED_BYTES   of a block, which has a multiprocessor to itself
#include "fp8/einsum_tiles.cuh"
#include "include/sm90/tma.cuh"
#include "include/sm90/wgmma.cuh"

struct Params {
  TensorMap<3> a, w;  // [group, row, byte]
  Einsum einsum;
  int a_tile_bytes;  // fewer than TILE_M rows are fetched if there are fewer tokens
  int prefetch;      // the K tiles of weights to request from memory before the PDL wait
  Pdl pdl;
};

constexpr int CONSUMER_WARPS = TILE_M / 16;
constexpr int PART_N = lesser(TILE_N, BLOCK), PARTS = TILE_N / PART_N;  // one wgmma takes columns that share a scale
constexpr int W_ROWS = PAIRED ? TILE_N / 2 : TILE_N;                    // the rows of `w` that a block fetches
constexpr int A_SCALE_THREADS = 64;
constexpr int OWNED_WARPS = ceil_div(CONSUMER_WARPS, SPLIT);  // whose rows a block of a split adds up

struct alignas(16) StageScales {
  float a[TILE_M / 2][2];  // in pairs of the two rows that a lane has, which are 8 apart
  float w[4];
};

struct Shared {
  u8 a[STAGES][TILE_M][BLOCK], w[STAGES][TILE_N][BLOCK];
  StageScales scales[STAGES];
  // What the other blocks of a split send: [receiving warp][sender][8 columns][lane].
  float inbox[SPLIT > 1 ? OWNED_WARPS * (SPLIT - 1) * (TILE_N / 8) * 32 : 1][4];
  Barrier full[STAGES], empty[STAGES], delivered[OWNED_WARPS];

  // One thread does it all. The lanes of a warp would take turns, each with a fence of its own.
  __device__ void initialize_barriers() {
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
      full[i].initialize(1 + A_SCALE_THREADS + PARTS);
      empty[i].initialize(CONSUMER_WARPS * (PAIRED ? 2 : 1));
    }
    if (SPLIT > 1)
      for (Barrier& barrier : delivered) barrier.initialize(1);
    publish_barriers();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A role's place in the ring, and the parity of the barriers' phase on this trip around it.
struct Cursor {
  u32 stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Where this block's share of a tile's weights starts within the tile.
__device__ inline int first_w_row() { return PAIRED ? blockIdx.x % 2 * W_ROWS : 0; }

__device__ inline Coordinates<3> w_corner(const Tile& tile, int block) {
  return {block * BLOCK, tile.left + first_w_row(), tile.group};
}

__device__ inline void prefetch_weights(const Params& p, const Tile& tile) {
  if (tile.top >= Tile::CLUSTER_ROWS) return;  // the tile at the top has the same weights
#pragma unroll 1
  for (int block = tile.first_block; block < lesser(tile.end_block, tile.first_block + p.prefetch); ++block)
    p.w.prefetch(w_corner(tile, block));
}

__device__ inline void produce_rows(const Params& p, Shared& shared, Tile tile) {
  const bool read_once = p.einsum.tokens <= TILE_M;
  Cursor at;
  p.pdl.wait_and_release();  // only now, or later kernels would pile up on the multiprocessors left idle
  do {
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
      Barrier& full = shared.full[at.stage];
      u8* const w = shared.w[at.stage][first_w_row()];
      shared.empty[at.stage].wait(at.phase ^ 1);
      full.arrive_and_expect(p.a_tile_bytes + TILE_N * BLOCK);
      if (PAIRED) p.w.multicast(w, full, w_corner(tile, block), 0b11);
      else if (read_once) p.w.copy(w, full, w_corner(tile, block), true);
      else p.w.copy(w, full, w_corner(tile, block));
      p.a.copy(shared.a[at.stage], full, {block * BLOCK, tile.top, tile.group});
    }
  } while (tile.advance(p.einsum));
}

// A thread brings the scales of ROWS rows: row_of(tile, i) says which, and slot_of(scales, i) where they go in a stage.
template <int ROWS, class Format, class RowOf, class SlotOf>
__device__ void produce_scales(const Einsum& p, Shared& shared, Tile tile, RowOf row_of, SlotOf slot_of) {
  Cursor at;
  wait_for_previous_kernel();
  do {
    ScaleRow<Format> rows[ROWS];
    for (int i = 0; i < ROWS; ++i) rows[i] = row_of(tile, i);

    if constexpr (is_same<Format, float>) {
      for (auto& row : rows) row.data += tile.first_block * row.stride;
#pragma unroll 1
      for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
        shared.empty[at.stage].wait(at.phase ^ 1);
        for (int i = 0; i < ROWS; ++i) copy_async(slot_of(shared.scales[at.stage], i), rows[i].data);
        shared.full[at.stage].arrive_after_copies();
        for (auto& row : rows) row.data += row.stride;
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
          for (int i = 0; i < ROWS; ++i) *slot_of(shared.scales[at.stage], i) = scales[b][i];
          shared.full[at.stage].arrive();
          at.advance();
        }
      }
    }
  } while (tile.advance(p));
}

__device__ inline void produce(const Params& params, Shared& shared, const Tile& first, int warp) {
  const Einsum& p = params.einsum;
  if (warp == 0) {
    if (is_elected()) produce_rows(params, shared, first);
  } else if (warp == 1) {
    const u32 part = threadIdx.x % 32, last = u32(p.columns - 1) / BLOCK;
    if (part >= PARTS) return;
    produce_scales<1, WFormat>(
        p, shared, first,
        [&](const Tile& tile, int) { return p.w_scales.row(tile.group, lesser(u32(tile.left) / BLOCK + part, last)); },
        [&](StageScales& scales, int) { return &scales.w[part]; });
  } else {
    const u32 last = p.tokens - 1;
    const auto row = [](int i) { return threadIdx.x % A_SCALE_THREADS + A_SCALE_THREADS * i; };
    produce_scales<TILE_M / A_SCALE_THREADS, AFormat>(
        p, shared, first,
        [&](const Tile& tile, int i) { return p.a_scales.row(tile.group, lesser(tile.top + row(i), last)); },
        [&](StageScales& scales, int i) { return &scales.a[row(i) / 16 * 8 + row(i) % 8][row(i) / 8 % 2]; });
  }
}

using Totals = float[TILE_N / 2];

// The product of one K tile, for PART_N columns of this warp's 16 rows.
struct Product {
  float sums[PART_N / 2];
  Vec<float, 2> a_scales;
  Vec<float, PARTS> w_scales;

  __device__ void start(const Shared& shared, u32 stage, int warp, int part) {
    // The scales come first, since wgmma keeps shared memory busy.
    if (part == 0) {
      a_scales = load<2>(shared.scales[stage].a[8 * warp + threadIdx.x % 32 / 4]);
      w_scales = load<PARTS>(shared.scales[stage].w);
    }
    const u64 a = describe_rows(shared.a, 0, (stage * TILE_M + warp / 4 * 64) * BLOCK);
    const u64 w = describe_rows(shared.w, 0, (stage * TILE_N + part * PART_N) * BLOCK);
    pin_registers(sums);
    wgmma_fence();
    wgmma<Fp8, false>(sums, a, w);
    for (int k = 1; k < 4; ++k) wgmma<Fp8, true>(sums, a + 2 * k, w + 2 * k);
    wgmma_commit();
  }

  __device__ void add_to(Totals& totals, int part) {
    pin_registers(sums);
    add_scaled<PART_N / 2>(totals + part * PART_N / 2, sums, multiply_subnormal(a_scales[0], w_scales[part]),
                           multiply_subnormal(a_scales[1], w_scales[part]));
  }
};

__device__ inline void hand_back(Shared& shared, u32 stage) {
  const int lane = threadIdx.x % 32;
  if (!PAIRED) shared.empty[stage].arrive_if(lane == 0);
  else if (lane < 2) shared.empty[stage].arrive_in_block(lane);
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
    product.add_to(totals, part);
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
      products[(i - 1) % 2].add_to(totals, 0);
    }
    previous = at.stage;
    if (i < RUN) at.advance();
  }
}

// In a split, one of the blocks owns each warp's rows, and the others send it their totals. Returns whether this block
// is the owner, which then has the whole sum. A split has one tile for each cluster, so the inbox is used only once.
__device__ inline bool gather_split(Shared& shared, int warp, Totals& totals) {
  const u32 owner = warp % SPLIT, distance = (blockIdx.x + SPLIT - owner) % SPLIT;
  const auto slot = [&](int sender, int j) {
    return shared.inbox[((warp / SPLIT * (SPLIT - 1) + sender) * (TILE_N / 8) + j) * 32 + threadIdx.x % 32];
  };
  Barrier& delivered = shared.delivered[warp / SPLIT];
  if (distance > 0) {
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j) send_to_block(owner, slot(distance - 1, j), totals + 4 * j, delivered);
    return false;
  }
  if (threadIdx.x % 32 == 0) delivered.arrive_and_expect((SPLIT - 1) * 32 * sizeof(Totals));
  delivered.wait(0);
#pragma unroll 1
  for (int sender = 0; sender < SPLIT - 1; ++sender)
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j) {
      const Vec<float, 4> received = load<4>(slot(sender, j));
      for (int i = 0; i < 4; ++i) totals[4 * j + i] += received[i];
    }
  return true;
}

__device__ inline void consume(const Einsum& p, Shared& shared, Tile tile, int warp) {
  Cursor at;
  wait_for_previous_kernel();
  do {
    Totals totals = {};
    int k_tiles = tile.end_block - tile.first_block;
    if constexpr (PARTS == 1)
#pragma unroll 1
      for (; k_tiles >= RUN; k_tiles -= RUN) consume_overlapped(shared, at, warp, totals);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) consume_stage(shared, at, warp, totals);
    const int top = tile.top + 16 * warp;
    if (top < p.tokens && (SPLIT == 1 || gather_split(shared, warp, totals)))
#pragma unroll
      for (int i = 0; i < TILE_N / 32; ++i)
        store_fragment(p, tile.group, top, tile.left + 32 * i, totals + FRAGMENT * i);
  } while (tile.advance(p));
  if (PAIRED) cluster_meet();  // the partner still signals this block's barriers
}

// Consumers of large tiles need more than an even share of the registers, which is 168, and producers can spare them.
constexpr bool SHIFT_REGISTERS = TILE_M == 128 && TILE_N >= 128;
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

extern "C" __global__ void __launch_bounds__(THREADS, 1) einsum_hopper(const __grid_constant__ Params p) {
  Shared& shared = locate_once(dynamic_shared<Shared>());
  const int warp = uniform_warp();
  if (warp == 0 && is_elected()) p.w.prefetch_map(), p.a.prefetch_map();
  if (warp == 4 && is_elected()) shared.initialize_barriers();
  const Tile first(p.einsum, blockIdx.x / CLUSTER);
  if (warp == 0 && is_elected()) prefetch_weights(p, first);
  __syncwarp();
  if (CLUSTER > 1) cluster_meet();
  else __syncthreads();

  if (warp < 4) {
    if constexpr (SHIFT_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared, first, warp);
  } else {
    if constexpr (SHIFT_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
    consume(p.einsum, shared, first, warp - 4);
  }
}
