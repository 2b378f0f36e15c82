// Fp8Einsum on Hopper. ring.cuh has the pipeline, and these are its producers:
//
//   warp 0         has the TMA fetch the rows
//   warps 1 to 3   write the scales, from any format and strides
//
// Compiled in, beside the constants of ring.cuh:
//   PREFETCH   the K tiles of weights to request from memory while the previous kernel still runs
#include "fp8/ring.cuh"

struct Params {
  TensorMap<3> a, w;            // [group, row, byte]
  Scales<AFormat, 2> a_scales;  // [group, token]
  Einsum einsum;
  i64 a_tile_bytes;  // fewer than TILE_M rows are fetched if there are fewer tokens
  Pdl pdl;
};

static_assert(sizeof(Ring) <= SHARED_BYTES);

// Scales that need no decoding are copied asynchronously, and then each lane of their warp arrives, instead of one.
template <class Format> constexpr bool COPIED = is_same<Format, float>;
constexpr int PRODUCER_ARRIVALS = 1 + (COPIED<WFormat> ? 32 : 1) + 2 * (COPIED<AFormat> ? 32 : 1);

__device__ inline void produce_rows(const Params& p, Ring& ring) {
  constexpr int W_ROWS = PAIRED ? TILE_N / 2 : TILE_N;
  const int w_row = PAIRED ? cluster_rank() * W_ROWS : 0;
  Cursor at;
  bool first_tile = true;
  for_each_tile(p.einsum, [&](const Tile& tile) {
    if (first_tile) {
      if (tile.top < (PAIRED ? 2 : 1) * TILE_M)
        for (int block = tile.first_block; block < lesser(tile.end_block, tile.first_block + PREFETCH); ++block)
          p.w.prefetch({block * BLOCK, tile.left + w_row, tile.group});
      wait_for_previous_kernel();
      p.pdl.release_next_kernel();  // only now, or later kernels would pile up on the multiprocessors left idle
      first_tile = false;
    }
    for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
      Barrier& full = ring.full[at.stage];
      ring.empty[at.stage].wait(at.phase ^ 1);
      full.arrive_and_expect(p.a_tile_bytes + TILE_N * BLOCK);
      const Coordinates<3> w_corner{block * BLOCK, tile.left + w_row, tile.group};
      if (PAIRED) p.w.multicast(ring.w[at.stage][w_row], full, w_corner, 0b11);
      else p.w.copy(ring.w[at.stage], full, w_corner);
      p.a.copy(ring.a[at.stage], full, {block * BLOCK, tile.top, tile.group});
    }
  });
}

// A thread brings the scales of ROWS rows: row_of(tile, i) says which, and slot_of(stage, i) where they go.
template <int ROWS, class Format, class RowOf, class SlotOf>
__device__ void produce_scales(const Einsum& p, Ring& ring, RowOf row_of, SlotOf slot_of) {
  Cursor at;
  wait_for_previous_kernel();
  for_each_tile(p, [&](const Tile& tile) {
    ScaleRow<Format> rows[ROWS];
    for (int i = 0; i < ROWS; ++i) rows[i] = row_of(tile, i);

    if constexpr (COPIED<Format>) {
#pragma unroll 1
      for (int block = tile.first_block; block < tile.end_block; ++block, at.advance()) {
        ring.empty[at.stage].wait(at.phase ^ 1);
        for (int i = 0; i < ROWS; ++i) copy_async(slot_of(at.stage, i), rows[i].data + block * rows[i].stride);
        ring.full[at.stage].arrive_after_copies();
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
          ring.empty[at.stage].wait(at.phase ^ 1);
          for (int i = 0; i < ROWS; ++i) *slot_of(at.stage, i) = scales[b][i];
          __syncwarp();
          if (threadIdx.x % 32 == 0) ring.full[at.stage].arrive();
          at.advance();
        }
      }
    }
  });
}

__device__ inline void produce(const Params& params, Ring& ring, int warp) {
  const Einsum& p = params.einsum;
  if (warp == 0) {
    if (threadIdx.x == 0) produce_rows(params, ring);
  } else if (warp == 1) {
    const int part = threadIdx.x % PARTS, last = (p.columns - 1) / BLOCK;
    produce_scales<1, WFormat>(
        p, ring,
        [&](const Tile& tile, int) { return p.w_scales.row(tile.group, lesser(tile.left / BLOCK + part, last)); },
        [&](int stage, int) { return &ring.w_scales[stage][part]; });
  } else {
    const int row = threadIdx.x - 64, last = p.tokens - 1;
    produce_scales<TILE_M / 64, AFormat>(
        p, ring,
        [&](const Tile& tile, int i) {
          return params.a_scales.row(tile.group, lesser(tile.top + row + 64 * i, last));
        },
        [&](int stage, int i) { return &ring.a_scales[stage][row + 64 * i]; });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    einsum_hopper(const __grid_constant__ Params p) {
  Ring& ring = locate_once(dynamic_shared<Ring>());
  if (threadIdx.x == 0) {
    p.a.prefetch_map();
    p.w.prefetch_map();
  }
  run_roles<56>(p.einsum, ring, PRODUCER_ARRIVALS, [&](int warp) { produce(p, ring, warp); });
}
