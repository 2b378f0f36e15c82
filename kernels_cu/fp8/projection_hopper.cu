// OutputProjection on Hopper in one kernel: the producers of ring.cuh unrotate and quantise on the way into its stages.
//
// That saves a pass over memory, which for many tokens takes two thirds as long as the einsum. But one warpgroup can
// quantise only about 32 rows of a K tile while the tensor cores multiply 128. So ABREAST blocks take tiles side by
// side, and each quantises its own part of their rows, and copies that to the others:
//
//   o  --TMA-->  raw  --registers-->  this block's stage  --bulk copies-->  the same stage of the other blocks
//
// The bits are those of InverseRopeQuant and Fp8Einsum. The constants are those of ring.cuh and unrotate.cuh.
#include "fp8/ring.cuh"
#include "fp8/unrotate.cuh"
#include "include/tiles.cuh"

struct Params {
  TensorMap<3> o, w;  // [head, token, element], [group, row, byte]
  Rope rope;
  Einsum einsum;
  Pdl pdl;
};

constexpr int PRODUCERS = 128, OWN_ROWS = PRODUCERS / BLOCK_LANES, HEAD_BLOCKS = COLUMNS / BLOCK;
constexpr int RUNS = SHARE / LANE_RUN, PRODUCERS_MEET = 1;
constexpr int PRODUCER_REGISTERS = 72, PRODUCER_ARRIVALS = 1;  // the former are the fewest that hold a share
static_assert(OWN_ROWS * ABREAST == TILE_M && ABREAST == PRODUCERS / 32 && SPLIT == 1);
using Quant = Quantizer<float, false, COLUMNS, LANE_RUN, LANE_RUN>;
using Raw = Panels<OWN_ROWS, BLOCK>;

// Has the TMA fetch this block's rows of `o`, one K tile after another, a whole trip around the ring ahead of their
// use. One thread does it, and keeps its place in shared memory, since the producers have no registers to spare.
struct Fetcher {
  Barrier fetched[STAGES];
  u32 index, token, block, end_block;  // the next tile's, and what is left of this one, counted over all heads

  __device__ void start(const Einsum& p) {
    for (Barrier& barrier : fetched) barrier.initialize(1);
    index = Tiles{p}.index, block = end_block = 0;
  }

  __device__ void fetch_next(const Params& p, Raw& raw, u32 stage) {
    if (block == end_block) {
      Tiles tiles{p.einsum, index};
      if (!tiles.more()) return;
      const Tile tile = tiles.current();
      token = tile.top + tiles.rank * OWN_ROWS;
      block = tile.group * tile.end_block;
      end_block = block + tile.end_block;
      tiles.advance();
      index = tiles.index;
    }
    const int element = block % HEAD_BLOCKS * BLOCK, top = token, head = block / HEAD_BLOCKS;
    ++block;
    fetched[stage].arrive_and_expect(sizeof(Raw));
    for (int panel = 0; panel < Raw::PANELS; ++panel)
      p.o.copy(raw.chunks[panel], fetched[stage], {element + 64 * panel, top, head});
  }
};

struct Shared {
  Raw raw[STAGES];
  Ring ring;
  Fetcher fetcher;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Among the block's own. With bits 0 and 2 swapped, no two accesses to swizzled rows meet in a bank.
__device__ inline u32 own_row() {
  const u32 row = threadIdx.x / BLOCK_LANES;
  return (row & ~5) | (row & 1) << 2 | (row & 4) >> 2;
}

__device__ inline Share<float> read_share(Raw& raw) {
  Vec<Vec<Data, LANE_RUN>, RUNS> runs;
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const u32 chunk = run * BLOCK_LANES % 8 + threadIdx.x % BLOCK_LANES;
    runs[run] = load<LANE_RUN>(reinterpret_cast<const Data*>(&raw.at(run * BLOCK_LANES / 8, 0, own_row(), chunk)));
  }
  return widen<float>(bit_cast<Share<Data>>(runs));
}

// To a row of the ring, counted over all stages, and swizzled as the TMA would leave it.
__device__ inline void write_share(Ring& ring, u32 row, const Codes& codes) {
  const u32 first = row * BLOCK + (column_of(0, 0) ^ own_row() % 8 * 16);
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    u8* place = reinterpret_cast<u8*>(ring.a) + (first ^ (run * BLOCK_LANES * LANE_RUN));
    *reinterpret_cast<uint2*>(place) = {codes[2 * run], codes[2 * run + 1]};
  }
}

__device__ inline void produce(const Params& p, Shared& shared, int warp) {
  constexpr u32 OWN_BYTES = OWN_ROWS * (BLOCK + sizeof(float));
  Ring& ring = shared.ring;
  const u32 rank = cluster_rank(), top = rank * OWN_ROWS, tokens = p.einsum.tokens;
  const bool leads = threadIdx.x % 32 == 0;
  wait_for_previous_kernel();
  p.pdl.release_next_kernel();  // only now, or later kernels would pile up on the multiprocessors left idle
#pragma unroll 1
  for (int stage = 0; warp == 0 && leads && stage < STAGES; ++stage)
    shared.fetcher.fetch_next(p, shared.raw[stage], stage);

  Cursor at;
  for_each_tile(p.einsum, [&](const Tile& tile) {
    const u32 token = tile.top + top + own_row();
    const bool is_first = tile.group == 0 && tile.left < Tiles::WIDTH && threadIdx.x % BLOCK_LANES == 0;
    Position position = p.rope.position(0, lesser(token, tokens - 1));
    if (!p.rope.accepts(position, token, is_first && token < tokens)) position = {};
    const auto w_scales = p.einsum.w_scales.row(tile.group, tile.left / BLOCK + threadIdx.x % PARTS);

#pragma unroll 1
    for (u32 block = 0; block < tile.end_block; ++block, at.advance()) {
      const float w_scale = w_scales[block];
      shared.fetcher.fetched[at.stage].wait(at.phase);
      Share<float> values = read_share(shared.raw[at.stage]);
      if (const int within_head = block % HEAD_BLOCKS; (within_head + 1) * BLOCK > FIRST_ROTATED)
        for_each_rotated(within_head, [&](int e) {
          rotate_interleaved(values.element + e, angles_at(p.rope, position, within_head, e));
        });
      const float scale = Quant::scale_for(lanes_max<BLOCK_LANES>(finite_max(values)));
      const Codes codes = Quant::codes_of(values, scale);

      ring.empty[at.stage].wait(at.phase ^ 1);  // in all blocks of the cluster
      write_share(ring, at.stage * TILE_M + top + own_row(), codes);
      if (threadIdx.x % BLOCK_LANES == 0) ring.a_scales[at.stage][top + own_row()] = scale;
      if (threadIdx.x < PARTS) ring.w_scales[at.stage][threadIdx.x] = w_scale;
      fence_for_wgmma();
      meet_at(PRODUCERS_MEET, PRODUCERS);

      // The others' rows may land before this block arrives on its `full`, whose phase cannot end without that. And the
      // source of a copy stays as it is until the stage is empty, for which all receivers have to have had it.
      Barrier& full = ring.full[at.stage];
      if (leads && warp == 0) {
        full.arrive_and_expect(TILE_N * BLOCK + (ABREAST - 1) * OWN_BYTES);
        p.w.copy(ring.w[at.stage], full, {int(block * BLOCK), tile.left, tile.group});
        shared.fetcher.fetch_next(p, shared.raw[at.stage], at.stage);
      } else if (leads) {
        copy_to_block(rank ^ warp, ring.a[at.stage][top], OWN_ROWS * BLOCK, full);
        copy_to_block(rank ^ warp, &ring.a_scales[at.stage][top], OWN_ROWS * sizeof(float), full);
      }
      __syncwarp();
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    projection_hopper(const __grid_constant__ Params p) {
  Shared& shared = locate_once(dynamic_shared<Shared>());
  if (threadIdx.x == 0) {
    p.o.prefetch_map();
    p.w.prefetch_map();
    shared.fetcher.start(p.einsum);
    publish_barriers();
  }
  run_roles<PRODUCER_REGISTERS>(p.einsum, shared.ring, PRODUCER_ARRIVALS, [&](int warp) { produce(p, shared, warp); });
}
