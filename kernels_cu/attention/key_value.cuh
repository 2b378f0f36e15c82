// What the two main loops over separate keys and values share. The loops in latent/ read both from one row.
//
// Compiled in:
//   KeyStored, ValueStored   the element types: the query's, or Fp8
//   HEAD_SIZE
//   HEAD_COPIES              1, unless the heads of a group have masks of their own, and so count as key heads
#pragma once
#include "attention/flashmask.cuh"
#include "attention/pages.cuh"
#include "attention/store.cuh"
#include "fp8/static_scale.cuh"

template <class Stored> struct KeyArray {
  View<const Stored, 3> rows;  // [page, slot, head], or [sequence, key, head]
  StaticScale scales;

  // The scale of the elements after they have been widened for the tensor cores.
  __device__ float scale(int head) const { return is_same<Stored, Fp8> ? scales.checked(head) * FP8_GAIN : 1; }

  __device__ Chunk chunk_at(const PageTable<>& table, const WorkTile& tile, int key, int element) const {
    const int page = table.page_of(tile.sequence.index, key);
    if (page < 0) return {};
    const Stored* row = rows.row(page, table.slot_of(tile.sequence.first_key, key), tile.head() / HEAD_COPIES);
    Chunk chunk = widen<float>(load<8>(row + element));
    for (int i = 0; is_same<Stored, Fp8> && i < 8; ++i) chunk[i] /= FP8_GAIN;
    return chunk;
  }
};

struct KeyValueProblem : Problem {
  View<const Data, 3> query;  // [sequence, token, head]
  KeyArray<KeyStored> keys;
  KeyArray<ValueStored> values;
  PageTable<> table;
  FlashMask flashmask;

  __device__ KeyTiles key_tiles(const WorkTile& tile, Range queries, KeyCursor cursor) const {
    return {cursor, flashmask, tile.sequence.index, int(tile.head()), queries};
  }

  __device__ KeyTiles key_tiles(const WorkTile& tile, Range queries) const {
    return key_tiles(tile, queries, {}).start(tile.keys);
  }

  __device__ Vec<Range, 2> hidden_from(const WorkTile& tile, int key) const {
    return flashmask.hidden_from(tile.sequence.index, tile.head(), lesser(key, tile.sequence.keys - 1));
  }

  __device__ float score_factor(const WorkTile& tile) const { return scoring.factor(keys.scale(tile.head())); }
  __device__ float value_scale(const WorkTile& tile) const { return scoring.dropout.scaled(values.scale(tile.head())); }

  // For redo.cuh.
  __device__ Chunk query_at(const WorkTile& tile, int row, int element) const {
    return widen<float>(load<8>(tile.row_in(query, row) + element));
  }
  __device__ Chunk key_at(const WorkTile& tile, int key, int at) const { return keys.chunk_at(table, tile, key, at); }
  __device__ Chunk value_at(const WorkTile& tile, int key, int at) const {
    return values.chunk_at(table, tile, key, at);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_visible(const WorkTile& tile, int query, Visit visit) const {
    const Range reach = schedule.mask.keys_of(tile.sequence, query, query).common(tile.keys);
    for (KeyTiles tiles = key_tiles(tile, {query, query + 1}); tiles.more(); tiles.advance())
#pragma unroll 1
      for (int first = 0; first < TILE_KEYS; first += 32) {
        const int i = first + fresh_thread() % 32, key = tiles.first_key() + i;
        bool visible = i < TILE_KEYS && reach.holds(key) && schedule.mask.tree_shows(tile.sequence, query, key);
        if (MASK_COLUMNS && visible) {
          const Vec<Range, 2> hidden = flashmask.hidden_from(tile.sequence.index, tile.head(), key);
          visible = !hidden[0].holds(query) && !hidden[1].holds(query);
        }
        if (!visit(key, visible)) return;
      }
  }
};

// FP8 widens to float16, which holds it exactly and takes one instruction for two elements.
template <class Stored> using OperandOf = Choice<is_same<Stored, Fp8>, Half, Data>;
using ValueOperand = OperandOf<ValueStored>;
using Output = Accumulators<WARP_ROWS, SLICE>;

// ALiBi and dropout for a lane's rows of a work tile. Without them it takes no registers.
struct RowOptions {
  Bias biases[LANE_ROWS];
  Draw draws[LANE_ROWS];

  __device__ __forceinline__ void open(const Scoring& scoring, const WorkTile& tile) {
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      const int head = tile.head_of(own_row(r)), query = tile.query_of(own_row(r));
      biases[r] = scoring.alibi.of(tile.sequence, head).moved(query, Scores::column(0));
      draws[r] = scoring.dropout.of(tile.sequence.index, head).moved(query, Scores::column(0));
    }
  }

  __device__ __forceinline__ void add_bias(Scores& logits, int first_key) const {
    logits.for_each([&](float& logit, int r, int i) {
      logit = biases[r].moved(0, first_key).add_to(logit, 0, offset_of(i));
    });
  }

  // Applies dropout. It has to come after the probabilities have been added to the row sums.
  __device__ __forceinline__ void drop(const Dropout& dropout, Probabilities& probabilities, int first_key) const {
#pragma unroll
    for (int i = 0; DROPOUT && i < Scores::LANE_COLUMNS; i += 2)
#pragma unroll
      for (int r = 0; r < LANE_ROWS; ++r) {
        const auto keeps = [&](int j) { return dropout.keeps(draws[r].moved(0, first_key), 0, offset_of(i + j)); };
        probabilities.pair(r, i) &= (keeps(0) ? 0xffff : 0) | (keeps(1) ? 0xffff0000 : 0);
      }
  }
};

__device__ inline void apply_mask(const HiddenBits& bits, const WorkTile& tile, Scores& scores) {
#pragma unroll
  for (int i = 0; i < Scores::LANE_COLUMNS; ++i) {
    const u32 hidden = bits.of_key(i / 2 * 8, Scores::column(i % 2));
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
      if (hidden & 1u << (tile.query_of(own_row(r)) - tile.query_of(top_row()))) scores.at(r, i) = -infinity();
  }
}
