// Keeps a NaN or an infinity out of the gradients of the rows that it is hidden from.
//
// A hidden pair of query and key has a P of 0, but the tensor cores multiply it all the same, and 0 times NaN is NaN.
// Looking for such inputs would slow every call. So the main kernel only notes whether its results are finite. If some
// are not, a warp looks at each row, and where needed computes it again from the visible pairs, without tensor cores.
#pragma once
#include "attention/backward/problem.cuh"

enum Gradient { D_QUERY, D_KEY, D_VALUE };

// A query of one head, and a key. Both count from the start of their sequence.
struct Pair {
  int head, query, key;
};

// One row of a gradient, for a whole warp. Lane i has the elements i, i + 32, and so on.
template <Gradient KIND> struct GradientRow {
  static constexpr int SIZE = KIND == D_VALUE ? VALUE_SIZE : HEAD_SIZE;

  const Backward& p;
  const View<const Data, 4>& d_out;  // as the caller gave it, since dQ may have overwritten the copy
  Sequence sequence;
  int head, token;  // a query head and a query for dQ, and else a key head and a key

  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ float lse_of(Pair pair) const { return p.statistics.row(0, pair.head)[p.token_of(sequence, pair.query)]; }

  __device__ float minus_delta_of(Pair pair) const {
    return p.statistics.row(1, pair.head)[p.token_of(sequence, pair.query)];
  }

  __device__ float d_out_of(Pair pair, int element) const {
    return widen(*d_out.row(sequence.index, sequence.first_query + pair.query, pair.head, element));
  }

  __device__ bool flashmask_shows(Pair pair) const {
    if (!MASK_COLUMNS) return true;
    const Vec<Range, 2> hidden = p.flashmask.hidden_from(sequence.index, mask_head(pair.head), pair.key);
    return !hidden[0].holds(pair.query) && !hidden[1].holds(pair.query);
  }

  // Calls test(pair, whether it is visible) in all lanes, for 32 of the row's pairs at a time, until that returns true.
  template <class Test> __device__ __forceinline__ bool any_pairs(Test test) const {
    const auto passes = [&](Pair pair, bool in_reach) {
      return test(pair, in_reach && flashmask_shows(pair) && lse_of(pair) != infinity());
    };
    if constexpr (KIND == D_QUERY) {
      const Range keys = p.mask.keys_of(sequence, token, token);
      KeyTiles tiles{{}, p.flashmask, sequence.index, mask_head(head), {token, token + 1}};
      for (tiles.start(keys); tiles.more(); tiles.advance()) {
        const Range own = keys.common({tiles.first_key(), tiles.first_key() + TILE_KEYS});
#pragma unroll 1
        for (int first = own.first; first < own.end; first += 32)
          if (passes({head, token, first + lane()}, first + lane() < own.end)) return true;
      }
    } else {
      const Range queries = p.mask.queries_of(sequence, {token, token + 1});
#pragma unroll 1
      for (int first = queries.first; first < queries.end; first += 32)
#pragma unroll 1
        for (int i = 0; i < GROUP; ++i)
          if (passes({head * GROUP + i, first + lane(), token}, first + lane() < queries.end)) return true;
    }
    return false;
  }

  // Whether a visible pair's query makes this row NaN or infinite anyway. A bad key or value shows in the statistics of
  // the queries that see it, and a bad d_out in its delta. Asking this first keeps a pass that is all NaN fast.
  __device__ bool spoils(Pair pair) const {
    if (!is_finite(lse_of(pair))) return true;
    if (is_finite(minus_delta_of(pair))) return false;
#pragma unroll 1
    for (int i = 0; KIND == D_VALUE && i < VALUE_SIZE; ++i)
      if (!is_finite(d_out_of(pair, i))) return true;
    return KIND != D_VALUE;
  }

  __device__ __forceinline__ void add_term(Pair pair, float (&sums)[ceil_div(SIZE, 32)]) const {
    const Data* query = p.query.row(sequence.index, sequence.first_query + pair.query, pair.head);
    const Data* key = p.key.row(sequence.index, sequence.first_key + pair.key, pair.head / GROUP);
    const Data* value = p.value.row(sequence.index, sequence.first_key + pair.key, pair.head / GROUP);
    float score = 0, d_probability = 0;
    for (int i = lane(); i < HEAD_SIZE; i += 32) score += widen(query[i]) * widen(key[i]);
    if (KIND != D_VALUE)
      for (int i = lane(); i < VALUE_SIZE; i += 32) d_probability += d_out_of(pair, i) * widen(value[i]);
    const auto add = [](float a, float b) { return a + b; };
    score = reduce_lanes<32>(score, add), d_probability = reduce_lanes<32>(d_probability, add);

    const Scoring& scoring = p.scoring;
    const Bias bias = scoring.alibi.of(sequence, pair.head).moved(pair.query, pair.key);
    const bool is_kept = scoring.dropout.keeps(scoring.dropout.of(sequence.index, pair.head), pair.query, pair.key);
    const float probability = fast_exp2(bias.add_to(scoring.logit(score, scoring.factor(1)), 0, 0) - lse_of(pair));
    const float gain = scoring.dropout.scaled(is_kept), capped = SOFTCAP ? tanhf(score * scoring.factor(1)) : 0;
    const float d_score = probability * (gain * d_probability + minus_delta_of(pair)) * (1 - capped * capped);
#pragma unroll
    for (int j = 0, i = lane(); j < ceil_div(SIZE, 32); ++j, i += 32)
      if (i < SIZE)
        sums[j] += KIND == D_VALUE ? probability * gain * d_out_of(pair, i)
                                   : d_score * scoring.scale * widen((KIND == D_QUERY ? key : query)[i]);
  }

  __device__ __forceinline__ void redo_if_spoiled() const {
    const View<Data, 3>& gradient = KIND == D_QUERY ? p.d_query : KIND == D_KEY ? p.d_key : p.d_value;
    const int origin = KIND == D_QUERY ? sequence.first_query : sequence.first_key;
    Data* row = gradient.row(sequence.index, origin + token, head);
    bool is_spoiled = false;
    for (int i = lane(); i < SIZE; i += 32) is_spoiled |= !is_finite(widen(row[i]));
    if (!__ballot_sync(FULL_WARP, is_spoiled)) return;
    if (any_pairs([&](Pair pair, bool visible) { return __ballot_sync(FULL_WARP, visible && spoils(pair)); })) return;

    float sums[ceil_div(SIZE, 32)] = {};
    any_pairs([&](Pair pair, bool visible) {
#pragma unroll 1
      for (u32 left = __ballot_sync(FULL_WARP, visible); left; left &= left - 1)
        add_term(shuffle(pair, __ffs(left) - 1), sums);
      return false;
    });
#pragma unroll
    for (int j = 0, i = lane(); j < ceil_div(SIZE, 32); ++j, i += 32)
      if (i < SIZE) row[i] = narrow<Data>(sums[j], sums[j])[0];
  }
};
