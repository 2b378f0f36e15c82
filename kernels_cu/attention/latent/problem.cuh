// What the two latent loops share: their Params, a team's pieces, and the way from scores to weights.
//
// There is one key head. Where the query heads are more than an item holds, they are cut into KEY_HEADS groups, which
// act as key heads with the same keys. Neighbouring blocks then read a key at the same time, and memory gives it once.
//
// Compiled in:
//   MAX_LOGITS   whether each row's largest logit is a result too, as for FlashMLA. Items are then never cut
//   PREFETCH     the keys that a block asks for while the previous kernel still runs
#pragma once
#include "attention/latent/loader.cuh"
#include "attention/store.cuh"
#include "attention/weights.cuh"

struct Params : Problem {
  LatentKeys keys;
  Pair<3> query;              // [sequence, token, head]
  View<float, 3> max_logits;  // the same
  Pdl pdl;

  __device__ PairRow query_row(const Item& item, int row, int head) const {
    return {item.row_in(query.latent, row, head), item.row_in(query.rotary, row, head)};
  }
};

// A team's run of an item's tiles. There is no window, so its first key starts a tile.
struct Task : Piece {
  Range keys;
  bool whole;

  __device__ KeysOfItem<> key_rows(const Params& p) const { return {p.keys, p.work.batch, item, keys}; }
};

// Calls visit(task) for all that this block has to do. The whole warp has to call it.
template <class Visit> __device__ void for_each_task(const Params& p, Visit visit) {
  const i64 count = p.work.is_chosen() ? i64(p.work.teams) * KEY_HEADS : 0;
  const float gain = p.keys.gain();
#pragma unroll 1
  for (u32 index = block_index(); index < count; index += gridDim.x * gridDim.y)
    p.work.for_each_piece(index / KEY_HEADS, [&](const Item& item, u32 first, u32 end, bool whole) {
      const Piece piece{item, index / KEY_HEADS, index % KEY_HEADS, first == 0, gain};
      visit(Task{piece, p.work.keys_of(item, first, end), whole});
    });
}

// Has the L2 cache fetch what the block will likely start with, before the PDL wait. A wrong guess only costs time.
__device__ inline void prefetch_first_task(const Params& p) {
  if (!p.pdl.may_start_early() || block_index() >= i64(p.work.teams) * KEY_HEADS) return;
  const auto& work = reinterpret_cast<const Work<true>&>(p.work);
  const Share share = work.share_of(u32(block_index()) / KEY_HEADS);
  if (share.tiles == 0) return;
  const Item item(share.sequence, share.item);
  const u32 head = u32(block_index()) % KEY_HEADS;
  for (u32 i = threadIdx.x; i < item.rows * KeyTile::PANELS; i += THREADS)
    prefetch(p.query_row(item, i / KeyTile::PANELS, head).at(i % KeyTile::PANELS * 64));

  const Range wanted = p.work.keys_of(item, share.first, share.first + share.tiles);
  if (threadIdx.x >= PREFETCH || head > 0 || wanted.is_empty()) return;
  const KeysOfItem<true> keys(p.keys, work.batch, item, wanted);
  const u32 key = wanted.first + threadIdx.x;
  const Row row = keys.locate(keys.look_up(key), key);
  if (!row.is_key) return;
  for (int byte = 0; byte < FIRST_BYTES + 127; byte += 128) prefetch(row.first + lesser(byte, FIRST_BYTES - 1));
  if (SCALE_BLOCK == 64) prefetch(row.second);
}

// The softmax of a warp's 16 rows over the tiles of a task.
struct Weigher {
  const Params& p;
  const Task& task;
  const float factor = p.scoring.factor(task.value_scale);
  const Range unmasked = p.work.mask.keys_of_all(task.item.sequence, task.item.query_of(0), task.item.query_of(ROWS));
  RunningSoftmax softmax[LANE_ROWS];
  bool settled = false;
  PerRow largest{-infinity(), -infinity()};

  // Returns the factors for the sums so far.
  __device__ __forceinline__ PerRow weigh(Scores& scores, int first_key, const Presence::Own& presence,
                                          Weights& weights) {
    const bool is_full = LISTED ? Presence::is_full(presence) : unmasked.holds({first_key, first_key + TILE});
    if (is_full && settled && weigh_by_old_peaks<Data>(softmax, scores, factor, weights)) return {1, 1};
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) scores.at(i % 2, i / 2) = p.scoring.logit(scores.at(i % 2, i / 2), factor);
    if (!is_full)
      LISTED ? Presence::hide_absent(presence, scores) : apply_mask(p.work.mask, task.item, first_key, scores);
#pragma unroll
    for (int i = 0; MAX_LOGITS && i < TILE / 2; ++i) largest[i % 2] = fmaxf(largest[i % 2], scores.at(i % 2, i / 2));
    const PerRow kept = raise_peaks(softmax, scores);
    settled = !MAX_LOGITS && are_settled(softmax);
    add_mass(softmax, make_weights<Data>(softmax, scores, {1, 1}, weights));
    return kept;
  }

  __device__ void store_largest() const {
    for (int r = 0; MAX_LOGITS && r < LANE_ROWS; ++r) {
      const float logit = reduce_lanes<4>(largest[r], [](float a, float b) { return fmaxf(a, b); });
      if (own_row(r) < task.item.rows && threadIdx.x % 4 == 0)
        *task.item.row_in(p.max_logits, own_row(r), task.head) = logit * LN_2;
    }
  }
};
