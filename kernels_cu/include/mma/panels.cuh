// Reads and writes a warp's operands in shared-memory tiles with wgmma's layout. That layout also suits ldmatrix,
// transposed or not.
#pragma once
#include "include/mma/accumulators.cuh"
#include "include/tiles.cuh"

// A lane's address in a tile. Moving it by a constant costs at most an xor.
template <class Tile> struct Cursor {
  static constexpr int PANEL_BYTES = sizeof(Tile) / Tile::PANELS;
  u8* bytes;
  u32 own;

  __device__ Cursor(Tile& tile, u32 row, u32 element)
      : bytes(reinterpret_cast<u8*>(&tile)),
        own(element / 64 * PANEL_BYTES + row * 128 + (element % 64 * 2 ^ row % 8 * 16)) {}

  // Both are constant multiples of 8, and `elements` has no bit in common with the cursor's own element.
  __device__ u8* after(int rows, int elements) const {
    return bytes + (elements / 64 * PANEL_BYTES + rows * 128) + (own ^ elements % 64 * 2);
  }
};

// Which way a tile holds an operand: with the products' depth along each row, or from row to row.
enum Depth { ALONG_ROWS, ACROSS_ROWS };

// Reads an operand in blocks of 16 x 16. Its other axis is that of the result's rows if it is the LEFT one, and of the
// result's columns if not. The warp's part of that axis starts at `first`, a multiple of its length.
template <bool LEFT, Depth DEPTH, class Tile> __device__ auto blocks_of(Tile& tile, u32 first, int first_depth = 0) {
  const u32 lane = fresh_thread() % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
  const u32 outer = first + (LEFT ? low : high), depth = LEFT ? high : low;
  const auto cursor = DEPTH == ALONG_ROWS ? Cursor<Tile>(tile, outer + lane % 8, depth)
                                          : Cursor<Tile>(tile, depth + lane % 8, outer);
  return [=](int outer, int depth) {
    Words words;
    if (DEPTH == ALONG_ROWS) load_matrices(words.element, cursor.after(outer, first_depth + depth));
    else load_transposed(words.element, cursor.after(first_depth + depth, outer));
    return words;
  };
}

// Writes a warp's matrix to the tile, from row `top` and element `left` on. `left` is a multiple of COLUMNS.
template <class Tile, int ROWS, int COLUMNS>
__device__ __forceinline__ void store_operand(Tile& tile, u32 top, u32 left, LeftOperand<ROWS, COLUMNS>& matrix) {
  const u32 lane = fresh_thread() % 32;
  const Cursor<Tile> cursor(tile, top + lane / 4, left + lane % 4 * 2);
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; i += 2)
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) *reinterpret_cast<u32*>(cursor.after(8 * r, 4 * i)) = matrix.pair(r, i);
}
