// Which tiles of the result a thread block of einsum_hopper.cu computes.
//
// A block works alone, or in a cluster, in one of two ways:
//   PAIRED      Two blocks take tiles one above the other. Each fetches half of their common weights for both, which
//               saves reads of the L2 cache.
//   SPLIT > 1   There are too few tiles to fill the GPU, so SPLIT blocks each take a part of one tile's sum. They add
//               the parts through shared memory in a fixed order, so results do not vary between runs.
//
// Compiled in, beside those two:
//   TILE_M, TILE_N   the tokens and columns of a tile
//   CLUSTER          the blocks of a cluster
#pragma once
#include "fp8/einsum.cuh"

static_assert(CLUSTER == (PAIRED ? 2 : SPLIT));

// Tiles are numbered group by group, in bands of BAND rows of tiles, and column by column within a band. Tiles that run
// at the same time then share their operands, which come from memory only once. Blocks on neighbouring multiprocessors
// share them too, and that lets the L2 cache deliver more.
struct Tile {
  static constexpr u32 BAND = 4, CLUSTER_ROWS = PAIRED ? 2 * TILE_M : TILE_M;
  u32 number;
  int group, top, left;
  int first_block, end_block;  // this block's K tiles

  __device__ Tile(const Einsum& p, u32 number) : number(number) {
    const u32 across = ceil_div<u32>(p.columns, TILE_N), down = ceil_div<u32>(p.tokens, CLUSTER_ROWS);
    const u32 line = number / across;  // a row of tiles in this band, counted through all groups
    group = number / (across * down);
    const u32 band_top = (line - group * down) / BAND * BAND, height = lesser<u32>(BAND, down - band_top);
    const u32 in_band = number - (group * down + band_top) * across, rank = blockIdx.x % CLUSTER;
    top = (band_top + in_band % height) * CLUSTER_ROWS + (PAIRED ? rank * TILE_M : 0);
    left = in_band / height * TILE_N;
    const u32 share = SPLIT > 1 ? rank : 0, k_tiles = p.k_tiles;
    first_block = share * k_tiles / SPLIT, end_block = (share + 1) * k_tiles / SPLIT;
  }

  // Becomes the block's next tile, and returns whether there is one.
  __device__ bool advance(const Einsum& p) {
    if (SPLIT > 1) return false;
    *this = Tile(p, number + gridDim.x / CLUSTER);
    return group < p.groups;
  }
};
