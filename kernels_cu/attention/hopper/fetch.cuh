// The ways in which the producer brings a tile of keys or values to shared memory. Each has two halves: `start` comes
// as soon as the pages are known, and `finish` once the buffer is free.
#pragma once
#include "attention/hopper/pipeline.cuh"

__device__ inline u32 producer_thread() { return fresh_thread() - ROW_THREADS; }

// Fetches with the TMA, which gives zeros for page -1. A box is one panel of BOX_KEYS keys. The boxes are spread over
// the warps, since a warp can start only one copy at a time. A thread gets the same rows of the keys and of the values,
// so it needs only one page lookup.
template <class Tile> struct BoxFetch {
  static constexpr int ARRIVALS = PRODUCER_WARPS, OWN_ROWS = greater(BOX_KEYS, 1);
  static constexpr int PANELS = greater(KeyTile::PANELS, ValueTile::PANELS);
  static constexpr bool LOADS_AT_START = false;
  int head, slot, page;

  __device__ static u32 box() { return producer_thread() % 32 * PRODUCER_WARPS + producer_thread() / 32; }
  __device__ static u32 top() { return box() / PANELS * BOX_KEYS; }

  template <class Array> __device__ void start(const Array&, const PageLookup<OWN_ROWS>& rows, u32 key_head) {
    head = key_head, slot = rows.slot(0), page = rows.page;
  }

  __device__ void finish(const TensorMap<4>& map, Tile& tile, Barrier& filled) const {
    __syncwarp();  // otherwise a lane without a box could fall a whole barrier phase behind
    if (box() < PRODUCER_WARPS) filled.arrive_and_expect(box() == 0 ? sizeof(Tile) : 0);
    if (const int panel = box() % PANELS; top() < TILE_KEYS && panel < Tile::PANELS)
      map.copy(tile.chunks[panel][top()], filled, {64 * panel, head, slot, page});
  }
};

// Fetches with the producer's threads, for small pages, odd strides and FP8. FP8 is widened to Operand in registers.
// Eight threads share a row, and keys that no query sees become zeros.
template <class Tile, class Stored, class Operand, int SIZE> struct RowFetch {
  static constexpr int ARRIVALS = PRODUCER_THREADS + 1, OWN_ROWS = TILE_KEYS / 16;
  static constexpr bool LOADS_AT_START = is_same<Stored, Fp8>;
  const Stored* sources[OWN_ROWS];
  u32 wanted;  // a bit for each row
  uint2 codes[OWN_ROWS][Tile::PANELS];

  __device__ static u32 top() { return producer_thread() / 8 * OWN_ROWS; }
  __device__ static u32 own() { return fresh_thread() % 8; }

  template <class Visit> __device__ __forceinline__ void for_each_chunk(Visit visit) const {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i)
#pragma unroll
      for (int panel = 0; panel < Tile::PANELS; ++panel) {
        const bool exists = 64 * panel + 64 <= SIZE || 64 * panel + 8 * own() < SIZE;
        visit(i, panel, sources[i] + 64 * panel, wanted >> i & 1 && exists);
      }
  }

  __device__ __forceinline__ void start(const KeyArray<Stored>& array, const PageLookup<OWN_ROWS>& rows, u32 head) {
    wanted = 0;
    rows.for_each_row(array.rows, head, [&](int i, const Stored* row, bool is_wanted) {
      sources[i] = row + 8 * own(), wanted |= is_wanted << i;
    });
    if constexpr (LOADS_AT_START)
      for_each_chunk([&](int i, int panel, const Stored* chunk, bool is_wanted) {
        codes[i][panel] = is_wanted ? *reinterpret_cast<const uint2*>(chunk) : uint2{};
      });
  }

  __device__ __forceinline__ void finish(const TensorMap<4>&, Tile& tile, Barrier& filled) const {
    for_each_chunk([&](int i, int panel, const Stored* chunk, bool is_wanted) {
      uint4& target = tile.at(panel, 0, top() + i, own());
      if constexpr (LOADS_AT_START) {
        const Vec<uint2, 2> halves{fp8x4_to_half4(codes[i][panel].x), fp8x4_to_half4(codes[i][panel].y)};
        if constexpr (is_same<Operand, Half>) target = bit_cast<uint4>(halves);
        else target = bit_cast<uint4>(narrow<Operand>(widen<float>(bit_cast<Vec<Half, 8>>(halves))));
      } else {
        copy_async<16, false>(&target, chunk, is_wanted);
      }
    });
    LOADS_AT_START ? filled.arrive() : filled.arrive_after_copies();
    filled.arrive_if(producer_thread() == 0);  // publishes the Step, which an arrival by cp.async would not
  }
};

using KeyFetch = Choice<(BOX_KEYS > 0), BoxFetch<KeyTile>, RowFetch<KeyTile, KeyStored, Data, HEAD_SIZE>>;
constexpr int KEY_ARRIVALS = KeyFetch::ARRIVALS + (MASK_COLUMNS ? PRODUCER_THREADS : 0);
using ValueFetch =
    Choice<(BOX_KEYS > 0), BoxFetch<ValueTile>, RowFetch<ValueTile, ValueStored, ValueOperand, VALUE_SIZE>>;
