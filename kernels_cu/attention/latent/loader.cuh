// From the rows of a cache, in any format, to a tile of 16-bit elements in shared memory.
//
// Eight threads share a row, and copy it asynchronously. What is no key becomes zeros, since a weight of 0 does not
// cancel a NaN. FP8 is scaled and widened once for both products, in place: a thread copies 16 codes into one of the
// two chunks that they will fill, and their scales into the other. So no register waits for memory, and no thread for
// another.
//
// Compiled in:
//   LOADERS      the threads that take part
//   CODE_WIDTH   16, or 8 for FP8 rows that are aligned to no more
//   READ_ONCE    whether rows should leave the L2 cache first, since no other team will read them
#pragma once
#include "attention/latent/keys.cuh"
#include "attention/rows.cuh"
#include "include/tiles.cuh"

constexpr int DEPTH = ceil_div(HEAD_SIZE, 64) * 64;  // the head size as the products see it, padded with zeros
using KeyTile = Panels<TILE, DEPTH>;

// Which rows of a tile are keys. The columns that a lane has of the scores lie together, for one load.
struct Presence {
  alignas(16) u8 flags[4][TILE / 4];

  __device__ void note(u32 row, bool is_key) { flags[row % 8 / 2][row / 8 * 2 + row % 2] = is_key; }

  using Own = Vec<u32, TILE / 16>;
  __device__ Own own() const { return load<TILE / 16>(reinterpret_cast<const u32*>(flags[threadIdx.x % 4])); }

  __device__ static bool is_full(const Own& own) {
    u32 all = 0x01010101;
#pragma unroll
    for (int i = 0; i < TILE / 16; ++i) all &= own[i];
    return !__ballot_sync(FULL_WARP, all != 0x01010101);
  }

  __device__ static void hide_absent(const Own& own, Scores& scores) {
#pragma unroll
    for (int i = 0; i < Scores::LANE_COLUMNS; ++i)
      if (!(own[i / 4] >> i % 4 * 8 & 1)) scores.at(0, i) = scores.at(1, i) = -infinity();
  }
};

// Has the L2 cache fetch a part of a row. Parts 0 to 7 cover it, unless it is plain.
__device__ inline void prefetch_part(const Row& row, u32 part) {
  if (row.is_key && part * 128 < FIRST_BYTES + 127) prefetch(row.first + lesser<u32>(part * 128, FIRST_BYTES - 1));
  if (row.is_key && SCALE_BLOCK == 64 && part == 7) prefetch(row.second);
}

__device__ inline uint4 widen_codes(u32 low, u32 high, float scale) {
  const Vec<uint2, 2> halves{fp8x4_to_half4(low), fp8x4_to_half4(high)};
  if (is_same<Data, Half>) return bit_cast<uint4>(halves);
  Vec<float, 8> values = widen<float>(bit_cast<Vec<Half, 8>>(halves));
#pragma unroll
  for (int i = 0; SCALE_BLOCK && i < 8; ++i) values[i] = multiply_subnormal(values[i], scale);
  return bit_cast<uint4>(narrow<Data>(values));
}

// Takes the tiles of an item in turn. It loads a row's index two tiles ahead, and finds its address one ahead.
struct Loader {
  static constexpr int STRIDE = LOADERS / 8, OWN_ROWS = TILE / STRIDE;
  static constexpr int RUNS = ceil_div(greater(CODES, 1), 128);  // of 16 codes, for a thread in a row
  static constexpr int SCALE_BYTES = SCALE_BLOCK == 128 ? 16 : 8;

  const KeysOfItem<> keys;
  u32 next;  // the key of indices[0]
  AnyIndex indices[OWN_ROWS];
  Row rows[OWN_ROWS];

  // Eight neighbouring threads are served together, and have to use different banks. With FP8 each takes every other
  // chunk, so four of them have one row and four the next, whose swizzle swaps odd and even.
  __device__ static u32 own_row(int i) {
    const u32 thread = threadIdx.x % LOADERS;
    return i * STRIDE + (IS_PLAIN ? thread / 8 : thread / 16 * 2 + thread / 4 % 2);
  }
  __device__ static u32 part() { return IS_PLAIN ? threadIdx.x % 8 : threadIdx.x % 4 + threadIdx.x / 8 % 2 * 4; }

  __device__ static bool has_run(int run) { return 128 * run + 16 * int(part()) < (SCALE_BLOCK ? CODES : DEPTH); }
  __device__ static uint4& chunk(KeyTile& tile, int i, int run, int half) {
    return tile.at(2 * run + part() / 4, i * STRIDE, own_row(0), part() % 4 * 2 + half);
  }

  __device__ explicit Loader(const KeysOfItem<>& keys) : keys(keys), next(keys.wanted.first + own_row(0)) {
    AnyIndex first[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) first[i] = keys.look_up(next + i * STRIDE);
    if (LISTED) keys.prefetch_index(keys.wanted.first + threadIdx.x % LOADERS * 32);
    next += TILE;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) indices[i] = keys.look_up(next + i * STRIDE);
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) rows[i] = keys.locate(first[i], next - TILE + i * STRIDE);
  }

  __device__ void advance() {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) rows[i] = keys.locate(indices[i], next + i * STRIDE);
    next += TILE;
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) indices[i] = keys.look_up(next + i * STRIDE);
  }

  __device__ void prefetch_rows() const {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i) prefetch_part(rows[i], part());
  }

  __device__ void copy_row(KeyTile& target, Presence& presence, int i) const {
    KeyTile& tile = READ_ONCE ? as_lane_varying(target) : target;
    const Row& row = rows[i];
    const u8* own = row.first + 16 * part();
    if (LISTED && part() == 0) presence.note(own_row(i), row.is_key);
    if constexpr (IS_PLAIN) {
#pragma unroll
      for (int left = 0; left < DEPTH; left += 64) {
        const u8* source = left < FIRST_SIZE ? own + 2 * left : row.second + 16 * part() + 2 * (left - FIRST_SIZE);
        const bool exists = row.is_key && (left + 64 <= HEAD_SIZE || left + 8 * part() < HEAD_SIZE);
        copy_async<16, READ_ONCE>(&tile.at(left / 64, i * STRIDE, own_row(0), part()), source, exists);
      }
    } else {
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
#pragma unroll
        for (int byte = 0; byte < 16 && has_run(run); byte += CODE_WIDTH)
          copy_async<CODE_WIDTH, READ_ONCE>(&chunk(tile, i, run, 0).x + byte / 4, own + 128 * run + byte,
                                            row.is_key && 128 * run + 16 * int(part()) < CODES);
      if (SCALE_BLOCK == 0) return;
      copy_async<SCALE_BYTES, false>(&chunk(tile, i, 0, 1), row.second, row.is_key);
      copy_async<16, READ_ONCE>(&tile.at(KeyTile::PANELS - 1, i * STRIDE, own_row(0), part()), own + TAIL_OFFSET, row.is_key);
    }
  }

  // Once this thread's copies of the row have landed.
  __device__ static void widen_row(KeyTile& tile, int i) {
    Words codes[RUNS];
    const auto scales = load<SCALE_BYTES / 4>(&chunk(tile, i, 0, SCALE_BLOCK > 0).x);
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      if (has_run(run)) codes[run] = load<4>(&chunk(tile, i, run, 0).x);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      float scale = SCALE_BLOCK == 128 ? bit_cast<float>(scales[run % (SCALE_BYTES / 4)])
                                       : decode_exponent(scales[run / 2 % 2] >> 8 * (run % 2 * 2 + part() / 4) & 0xff);
      if (FP8_GAIN != 1) scale = multiply_subnormal(scale, FP8_GAIN);
#pragma unroll
      for (int half = 0; half < 2 && has_run(run); ++half)
        chunk(tile, i, run, half) = widen_codes(codes[run][2 * half], codes[run][2 * half + 1], scale);
    }
  }
};
