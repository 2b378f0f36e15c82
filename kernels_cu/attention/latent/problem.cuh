// What the two latent loops share: their Params, and the way from scores to probabilities.
//
// There is one key head. If there are more query heads than a work tile holds, they are cut into KEY_HEADS groups,
// which act as key heads with the same keys. Neighbouring blocks then read a key at the same time, so it comes from
// memory only once. There is no window, so a work tile's first key is at the start of a key tile.
//
// Compiled in:
//   MAX_LOGITS   whether each row's largest logit is a result too, as for FlashMLA. Keys are then never split
#pragma once
#include "attention/latent/loader.cuh"
#include "attention/store.cuh"

struct Params : Problem {
  LatentKeys keys;
  Pair<3> query;              // [sequence, token, head]
  View<float, 3> max_logits;  // the same
  Pdl pdl;

  __device__ PairRow query_row(const WorkTile& tile, int row) const {
    return {tile.row_in(query.latent, row), tile.row_in(query.rotary, row)};
  }

  __device__ KeysOfTile key_rows(const WorkTile& tile) const { return {keys, schedule.batch, tile}; }
  __device__ float score_factor(const WorkTile&) const { return scoring.factor(keys.gain()); }

  // For redo.cuh.
  __device__ Chunk query_at(const WorkTile& tile, int row, int element) const {
    return widen<float>(load<8>(query_row(tile, row).at(element)));
  }

  __device__ Chunk key_at(const WorkTile& tile, int key, int element) const {
    const KeysOfTile rows = key_rows(tile);
    const Row row = rows.locate(rows.look_up(key), key);
    return row.is_key ? widen<float>(bit_cast<Vec<Data, 8>>(chunk_of(row, element))) : Chunk{};
  }

  __device__ Chunk value_at(const WorkTile& tile, int key, int column) const { return key_at(tile, key, column); }

  template <class Visit>
  __device__ __forceinline__ void for_each_visible(const WorkTile& tile, int query, Visit visit) const {
    const Range reach = schedule.mask.keys_of(tile.sequence, query, query).common(tile.keys);
#pragma unroll 1
    for (int first = reach.first; first < reach.end; first += 32)
      if (const int key = first + threadIdx.x % 32; !visit(key, key < reach.end)) return;
  }
};

// The softmax of a warp's 16 rows over the steps of a work tile, with its masks.
struct MaskedSoftmax {
  const Params& p;
  const WorkTile& tile;
  const float factor = p.score_factor(tile);
  const Range unmasked = tile.unmasked_keys(p.schedule.mask);
  Softmax softmax;
  PerRow<16> largest{-infinity(), -infinity()};

  // Returns what the output so far has to be multiplied by.
  __device__ __forceinline__ PerRow<16> step(Scores& scores, int first_key, const Presence::Own& presence,
                                             Probabilities& probabilities) {
    const bool is_full = LISTED ? Presence::is_full(presence) : unmasked.holds({first_key, first_key + TILE_KEYS});
    if (!MAX_LOGITS && is_full && softmax.add_under_old_max<Data>(scores, factor, probabilities)) return {1, 1};
    p.scoring.apply(scores, {factor, factor});
    if (!is_full)
      LISTED ? Presence::hide_absent(presence, scores) : apply_mask(p.schedule.mask, tile, first_key, scores);
    if (MAX_LOGITS) scores.for_each([&](float logit, int r, int) { largest[r] = fmaxf(largest[r], logit); });
    const PerRow<16> kept = softmax.raise_max(scores, 1);
    return softmax.add<Data>(scores, 1, probabilities), kept;
  }

  __device__ void store_largest() const {
    for (int r = 0; MAX_LOGITS && r < LANE_ROWS; ++r) {
      const float logit = row_maximum(largest[r]);
      if (own_row(r) < tile.rows && threadIdx.x % 4 == 0) *tile.row_in(p.max_logits, own_row(r)) = logit * LN_2;
    }
  }
};
static_assert(!FUSES_SCALE);
