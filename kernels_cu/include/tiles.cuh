// Tiles of rows in shared memory, swizzled so that neither copies nor the tensor cores' reads have bank conflicts.
#pragma once
#include "include/core.cuh"

// The banks cover 128 bytes, so rows are cut into panels of that width. Within a panel, the 16-byte chunks of a row are
// permuted by xor with the row's three low bits, reversed. Whatever one pass over the banks reads then lies in eight
// different chunks: 16 bytes of 8 rows (ldmatrix), 32 bytes of 4 rows, or 64 bytes of 2.
template <int ROWS, int ROW_BYTES> struct SwizzledTile {
  alignas(128) u8 bytes[ceil_div(ROW_BYTES, 128) * ROWS * 128];

  // The address of byte `fixed + own` of row `first + row`. `first`, a multiple of 8, and `fixed`, which has no bit in
  // common with `own`, should be constants: then they cost no instruction, or one that many accesses share.
  __device__ u8* at(int first, u32 row, int fixed, u32 own) {
    const u32 permuted = (row & 1) << 6 | (row & 2) << 4 | (row & 4) << 2;
    return bytes + (fixed / 128 * ROWS + first) * 128 + ((row * 128 + (own ^ permuted)) ^ fixed % 128);
  }
};

// Rows of 16-bit elements in panels of 64, which is how the TMA writes and wgmma reads them.
template <int COUNT, int ELEMENTS> struct Panels {
  static constexpr int PANELS = ceil_div(ELEMENTS, 64);
  alignas(1024) uint4 chunks[PANELS][COUNT][8];

  // The 8 elements from 64 * panel + 8 * chunk on, of row `first + row`. `first` is a multiple of 8. Where it and
  // `panel` are constants, they cost no instruction.
  __device__ uint4& at(u32 panel, u32 first, u32 row, u32 chunk) {
    u8* own = reinterpret_cast<u8*>(chunks) + (row * 128 + (chunk ^ row % 8) * 16);
    return *reinterpret_cast<uint4*>(own + (panel * COUNT + first) * 128);
  }
};
