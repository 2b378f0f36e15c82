// Loads the rows of a cache, in any format, into a tile of 16-bit elements in shared memory.
//
// Eight threads share a row, and copy it asynchronously. Rows that are not keys become zeros, since a probability of 0
// does not cancel a NaN. FP8 is scaled and widened in place, once for both products: each 128 codes are copied to the
// first of the two panels that they will fill, and a row's scales to panel 1. So no register waits for memory, and no
// warp waits for another.
//
// Compiled in:
//   LOADERS      the threads that take part
//   CODE_WIDTH   16, or 8 for FP8 rows that are aligned to no more
//   READ_ONCE    whether rows should leave the L2 cache first, since no other worker will read them
#pragma once
#include "attention/latent/keys.cuh"
#include "attention/problem.cuh"
#include "include/tiles.cuh"

constexpr int DEPTH = ceil_div(HEAD_SIZE, 64) * 64;  // the head size as the products see it, padded with zeros
using KeyTile = Panels<TILE_KEYS, DEPTH>;

// Which rows of a tile are keys. The flags for a lane's columns of the scores are adjacent, so one load reads them.
struct Presence {
  alignas(16) u8 flags[4][TILE_KEYS / 4];

  __device__ void note(u32 row, bool is_key) { flags[row % 8 / 2][row / 8 * 2 + row % 2] = is_key; }

  using Own = Vec<u32, TILE_KEYS / 16>;
  __device__ Own own() const { return load<TILE_KEYS / 16>(reinterpret_cast<const u32*>(flags[threadIdx.x % 4])); }

  __device__ static bool is_full(const Own& own) {
    u32 all = 0x01010101;
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 16; ++i) all &= own[i];
    return !__ballot_sync(FULL_WARP, all != 0x01010101);
  }

  __device__ static void hide_absent(const Own& own, Scores& scores) {
#pragma unroll
    for (int i = 0; i < Scores::LANE_COLUMNS; ++i)
      if (!(own[i / 4] >> i % 4 * 8 & 1)) scores.at(0, i) = scores.at(1, i) = -infinity();
  }
};

__device__ inline uint4 widen_codes(u32 low, u32 high, float scale) {
  const Vec<uint2, 2> halves{fp8x4_to_half4(low), fp8x4_to_half4(high)};
  if (is_same<Data, Half>) return bit_cast<uint4>(halves);
  if (FP8_GAIN != 1) scale = multiply_subnormal(scale, FP8_GAIN);
  Vec<float, 8> values = widen<float>(bit_cast<Vec<Half, 8>>(halves));
#pragma unroll
  for (int i = 0; SCALE_BLOCK && i < 8; ++i) values[i] = multiply_subnormal(values[i], scale);
  return bit_cast<uint4>(narrow<Data>(values));
}

// The 8 elements of a row from `element` on, as shared memory gets them.
__device__ inline uint4 chunk_of(const Row& row, int element) {
  const auto plain = [](const u8* from) { return *reinterpret_cast<const uint4*>(from); };
  if (IS_PLAIN) return plain(element < FIRST_SIZE ? row.first + 2 * element : row.second + 2 * (element - FIRST_SIZE));
  if (SCALE_BLOCK && element >= CODES) return plain(row.first + TAIL_OFFSET + 2 * (element - CODES));
  const uint2 codes = *reinterpret_cast<const uint2*>(row.first + element);
  const float scale = SCALE_BLOCK == 128 ? reinterpret_cast<const float*>(row.second)[element / 128]
                      : SCALE_BLOCK      ? decode_exponent(row.second[element / 64])
                                         : 1;
  return widen_codes(codes.x, codes.y, scale);
}

// Loads the key tiles of a work tile in turn. It reads a row's index two tiles ahead, and finds its address one ahead.
struct Loader {
  static constexpr int STRIDE = LOADERS / 8, OWN_ROWS = TILE_KEYS / STRIDE;
  static constexpr int CODE_PANELS = ceil_div(greater(CODES, 1), 64);
  static constexpr int SCALE_BYTES = SCALE_BLOCK == 128 ? 16 : 8;

  const KeysOfTile keys;
  u32 next;  // the key of indices[0]
  AnyIndex indices[OWN_ROWS];
  Row rows[OWN_ROWS];

  __device__ static u32 top() { return threadIdx.x % LOADERS / 8; }
  __device__ static u32 part() { return threadIdx.x % 8; }
  __device__ static uint4& chunk(KeyTile& tile, int i, u32 panel, u32 chunk) {
    return tile.at(panel, i * STRIDE, top(), chunk);
  }

  __device__ explicit Loader(const KeysOfTile& keys) : keys(keys), next(keys.wanted.first + top()) {
    AnyIndex first[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) first[i] = keys.look_up(next + i * STRIDE);
    if (LISTED) keys.prefetch_index(keys.wanted.first + threadIdx.x % LOADERS * 32);
    next += TILE_KEYS;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) indices[i] = keys.look_up(next + i * STRIDE);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) rows[i] = keys.locate(first[i], next - TILE_KEYS + i * STRIDE);
  }

  __device__ void advance() {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) rows[i] = keys.locate(indices[i], next + i * STRIDE);
    next += TILE_KEYS;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) indices[i] = keys.look_up(next + i * STRIDE);
  }

  // Eight threads copy 128 contiguous bytes. Otherwise each thread's 16 bytes would be a separate request to the L2
  // cache.
  __device__ void copy_row(KeyTile& target, Presence& presence, int i) const {
    KeyTile& tile = READ_ONCE ? as_lane_varying(target) : target;
    const Row& row = rows[i];
    const u8* own = row.first + 16 * part();
    if (LISTED && part() == 0) presence.note(i * STRIDE + top(), row.is_key);
    if constexpr (IS_PLAIN) {
#pragma unroll
      for (int left = 0; left < DEPTH; left += 64) {
        const u8* source = left < FIRST_SIZE ? own + 2 * left : row.second + 16 * part() + 2 * (left - FIRST_SIZE);
        const bool exists = row.is_key && (left + 64 <= HEAD_SIZE || left + 8 * part() < HEAD_SIZE);
        copy_async<16, READ_ONCE>(&chunk(tile, i, left / 64, part()), source, exists);
      }
    } else {
#pragma unroll
      for (int left = 0; left < CODES; left += 128)
#pragma unroll
        for (int byte = 0; byte < 16; byte += CODE_WIDTH)
          copy_async<CODE_WIDTH, READ_ONCE>(&chunk(tile, i, left / 64, part()).x + byte / 4, own + left + byte,
                                            row.is_key && (left + 128 <= CODES || left + 16 * int(part()) < CODES));
      if (SCALE_BLOCK == 0) return;
      if (part() == 0) copy_async<SCALE_BYTES, false>(&chunk(tile, i, 1, 0), row.second, row.is_key);
      copy_async<16, READ_ONCE>(&chunk(tile, i, CODE_PANELS, part()), own + TAIL_OFFSET, row.is_key);
    }
  }

  // The scale of panel 2 * pair + half. V3.2 has a float for each pair of panels, and V4 an exponent for each panel.
  __device__ static float scale_of(const Vec<u32, SCALE_BYTES / 4>& scales, int pair, u32 half) {
    if constexpr (SCALE_BLOCK == 128) return bit_cast<float>(scales[pair]);
    else return decode_exponent(scales[pair / 2 % 2] >> 8 * (pair % 2 * 2 + half) & 0xff);
  }

  // Widens a row of FP8 in place, once this thread's copies of it have arrived. The whole warp has to call it.
  __device__ static void widen_row(KeyTile& tile, int i) {
    // Two rows are read together. To avoid bank conflicts, odd rows take each pair of panels in reverse order.
    const auto swap = [](int n) { return (n | 1) < CODE_PANELS ? top() % 2 : 0; };
    __syncwarp();
    const auto scales = SCALE_BLOCK ? load<SCALE_BYTES / 4>(&chunk(tile, i, 1, 0).x) : Vec<u32, SCALE_BYTES / 4>{};
    Vec<u32, 2> codes[CODE_PANELS];
#pragma unroll
    for (int n = 0; n < CODE_PANELS; ++n)
      codes[n] = load<2>(&chunk(tile, i, n / 2 * 2, (n % 2 ^ swap(n)) * 4 + part() / 2).x + part() % 2 * 2);
    __syncwarp();
#pragma unroll
    for (int n = 0; n < CODE_PANELS; ++n) {
      const u32 half = n % 2 ^ swap(n);
      chunk(tile, i, n / 2 * 2 + half, part()) = widen_codes(codes[n][0], codes[n][1], scale_of(scales, n / 2, half));
    }
  }
};
