// From a warp's sums to its rows of the result, or of a piece.
#pragma once
#include "attention/rows.cuh"

// An item, or the piece of it that a team has.
struct Piece {
  Item item;
  u32 team, head;
  bool is_first;
  float value_scale;
};

// A row's four lanes each have two elements of every 8. From N such words, this gives each lane 2 N neighbours instead.
template <int N> __device__ void transpose_among_lanes(Vec<u32, N>& words) {
#pragma unroll
  for (int bit = 1; bit < N; bit *= 2)
#pragma unroll
    for (int low = 0; low < N; ++low) {
      if (low & bit) continue;
      const bool upper = threadIdx.x & bit;
      const u32 received = __shfl_xor_sync(FULL_WARP, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
}

// A row that sees no key is 0, even if its sums have met 0 * NaN.
template <class T, class Sums> __device__ Vec<T, 2> scaled_pair(Sums& sums, int r, int i, float factor) {
  using Bits = typename Access<2 * sizeof(T)>::Type;
  const Bits bits = bit_cast<Bits>(narrow<T>(sums.at(r, i) * factor, sums.at(r, i + 1) * factor));
  return bit_cast<Vec<T, 2>>(factor == 0 ? Bits{} : bits);
}

// The shuffles of as many columns as registers allow come before the next branch, so that their latencies overlap.
template <int COLUMNS>
__device__ __forceinline__ void store_whole(const Results& results, const Piece& piece, Accumulators<COLUMNS>& sums,
                                            PerRow factors, u32 left) {
  constexpr int WORDS = COLUMNS % 32 ? 2 : 4, RUN = 8 * WORDS, AT_ONCE = COLUMNS <= 128 ? COLUMNS : 64;
  const int lane = threadIdx.x % 4, own = 8 * (lane % WORDS) + 2 * (lane / WORDS * WORDS);
#pragma unroll
  for (int first = 0; first < lesser(COLUMNS, VALUE_SIZE); first += AT_ONCE) {
    Vec<u32, WORDS> words[LANE_ROWS][AT_ONCE / RUN];
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r)
#pragma unroll
      for (int j = 0; j < AT_ONCE / RUN; ++j) {
#pragma unroll
        for (int w = 0; w < WORDS; ++w)
          words[r][j][w] = bit_cast<u32>(scaled_pair<Data>(sums, r, (first + j * RUN) / 4 + 2 * w, factors[r]));
        transpose_among_lanes(words[r][j]);
      }
#pragma unroll
    for (int r = 0; r < LANE_ROWS; ++r) {
      if (own_row(r) >= piece.item.rows) break;
      Data* out = piece.item.row_in(results.out, own_row(r), piece.head) + left + own;
#pragma unroll
      for (int j = 0, column = first; j < AT_ONCE / RUN; ++j, column += RUN)
        if (column + RUN <= VALUE_SIZE || column + own < VALUE_SIZE)
          store<4, true>(reinterpret_cast<u32*>(out + column), words[r][j]);
    }
  }
}

// The sums are of the columns from `left` on. A piece keeps its sinks for the join, since they count once.
template <int COLUMNS>
__device__ __forceinline__ void store_rows(const Results& results, const Piece piece, bool whole,
                                           const RunningSoftmax (&softmax)[LANE_ROWS], Accumulators<COLUMNS>& sums,
                                           u32 left = 0) {
  const Team team(piece.team, piece.head);
  PerRow masses{softmax[0].mass(), softmax[1].mass()}, sinks{-infinity(), -infinity()}, factors, lses;
  if (whole && results.sinks.data)
    for (int r = 0; r < LANE_ROWS; ++r) sinks[r] = results.sink(piece.item.head_of(own_row(r), team.head));
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    const Normalization last(softmax[r].peak, masses[r], sinks[r]);
    factors[r] = last.factor * piece.value_scale, lses[r] = last.lse;
  }

  const bool keeps_lse = left == 0 && threadIdx.x % 4 == 0;
  if (whole) {
    store_whole(results, piece, sums, factors, left);
    if (results.lse.data && keeps_lse)
      for (int r = 0; r < LANE_ROWS; ++r)
        if (own_row(r) < piece.item.rows) results.store_lse(piece.item, own_row(r), team, lses[r]);
    return;
  }
#pragma unroll
  for (int r = 0; r < LANE_ROWS; ++r) {
    if (own_row(r) >= piece.item.rows) break;
    const u32 row = results.piece_row(team, team.number, piece.is_first, own_row(r));
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i += 2)
      store<2, true>(results.piece_values(row) + left + sums.column(i), scaled_pair<float>(sums, r, i, factors[r]));
    if (keeps_lse) results.piece_lse(row) = lses[r];
  }
}
