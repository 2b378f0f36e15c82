// Turns a warp's scores into P and dS. All are transposed: a row is a key, and a column a query. So P and dS are the
// left operands of dV and dK as they lie, and a lane's rows stay the same keys for a whole task.
#pragma once
#include "attention/backward/sums.cuh"

// The LSE and delta of a tile of queries, in shared memory.
struct alignas(16) Statistics {
  float lse[TILE_QUERIES], minus_delta[TILE_QUERIES];

  // COUNT threads start asynchronous copies. A row that is read as zeros gets a P of 1, but still adds nothing.
  template <int COUNT> __device__ void fetch(const Backward& p, const Step& step) {
    const Range seeing = p.seeing_queries(step.task.sequence);
    const u32 token = p.token_of(step.task.sequence, step.first_query);
    const float *lses = p.statistics.row(0, step.head) + token, *deltas = p.statistics.row(1, step.head) + token;
#pragma unroll
    for (int first = 0; first < TILE_QUERIES; first += COUNT)
      if (const int i = first + fresh_thread() % COUNT; COUNT <= TILE_QUERIES || i < TILE_QUERIES) {
        const bool wanted = seeing.holds(step.first_query + i);
        copy_async(lse + i, lses + i, wanted), copy_async(minus_delta + i, deltas + i, wanted);
      }
  }
};

// A number for each of a lane's columns.
template <int COLUMNS> struct PerColumn : Vec<float, COLUMNS / 4> {
  // `first` points to the number for the warp's first column.
  __device__ __forceinline__ void read(const float* first) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i += 2) {
      const Vec<float, 2> pair = load<2>(first + threadIdx.x % 4 * 2 + 4 * i);
      this->element[i] = pair[0], this->element[i + 1] = pair[1];
    }
  }

  // Without dropout, the product for dP starts from -delta, which saves the subtraction.
  template <int ROWS> __device__ __forceinline__ void fill(Accumulators<ROWS, COLUMNS>& matrix) const {
    matrix.for_each([&](float& own, int, int i) { own = this->element[i]; });
  }
};

// For each of a lane's keys, a bit for each query that does not see it, from the lane's first on.
template <int ROWS, int COLUMNS> struct HiddenQueries {
  u32 words[ROWS / 8][ceil_div(COLUMNS, 32)];

  __device__ __forceinline__ void find(const Backward& p, const Step& step, u32 flags, Corner corner) {
    const Sequence sequence = step.task.sequence;
    const int lane = fresh_thread() % 32, top = step.first_query + corner.left + lane % 4 * 2;
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) {
      const int key = step.task.first_key + corner.top + 8 * r + lane / 4, real_key = lesser(key, sequence.keys - 1);
      const Range seeing = key == real_key ? p.mask.queries_of(sequence, {real_key, real_key + 1}) : Range{};
      Vec<Range, 2> hidden = {};
      if (MASK_COLUMNS && flags & PARTLY_HIDDEN)
        hidden = p.flashmask.hidden_from(sequence.index, mask_head(step.head), real_key);
#pragma unroll
      for (int j = 0, first = top; j < ceil_div(COLUMNS, 32); ++j, first += 32) {
        words[r][j] = ~bits_of(seeing, first);
        if (MASK_COLUMNS) words[r][j] |= bits_of(hidden[0], first) | bits_of(hidden[1], first);
      }
    }
  }

  __device__ bool operator()(int r, int i) const { return words[r][i / 8] & 1 << offset_of(i % 8); }
};

// ALiBi and dropout at a lane's first key and query.
struct StepOptions {
  Bias bias;
  Draw draw;

  __device__ StepOptions(const Scoring& scoring, const Step& step, Corner corner) {
    if (!ALIBI && !DROPOUT) return;
    const int lane = fresh_thread() % 32, key = step.task.first_key + corner.top + lane / 4;
    const int query = step.first_query + corner.left + lane % 4 * 2;
    bias = scoring.alibi.of(step.task.sequence, step.head).moved(query, key);
    draw = scoring.dropout.of(step.task.sequence.index, step.head).moved(query, key);
  }
};

// Writes P, after dropout, to `probabilities`. It leaves in `scores` the factor that dS needs: P times the slope of the
// softcap, with the sign bit set where dropout drops it.
template <int ROWS, int COLUMNS, class IsHidden>
__device__ __forceinline__ void find_probabilities(const Scoring& scoring, const StepOptions& options,
                                                   Accumulators<ROWS, COLUMNS>& scores, const PerColumn<COLUMNS>& lse,
                                                   const IsHidden& is_hidden,
                                                   LeftOperand<ROWS, COLUMNS>& probabilities) {
  const float factor = scoring.factor(1), to_logit = SOFTCAP ? scoring.cap * LOG2_E : factor;
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; i += 2) {
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) {
      Vec<float, 2> pair;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float& score = scores.at(r, i + j);
        if (SOFTCAP) score = tanhf(score * factor);
        const float exponent = options.bias.add_to(fmaf(score, to_logit, -lse[i + j]), offset_of(i + j), 8 * r);
        pair[j] = is_hidden(r, i + j) ? 0 : fast_exp2(exponent);
        score = SOFTCAP ? pair[j] * fmaf(-score, score, 1) : pair[j];
        if (!scoring.dropout.keeps(options.draw, offset_of(i + j), 8 * r)) pair[j] = 0, score = -score;
      }
      probabilities.pair(r, i) = bit_cast<u32>(narrow<Data>(pair));
    }
  }
}

// Without dropout, dP includes -delta. With it, `minus_deltas` points to that of the warp's first column.
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void find_d_scores(const Dropout& dropout, Accumulators<ROWS, COLUMNS>& scores,
                                              Accumulators<ROWS, COLUMNS>& d_probabilities, const float* minus_deltas,
                                              LeftOperand<ROWS, COLUMNS>& d_scores) {
  PerColumn<COLUMNS> minus_delta;
  if (DROPOUT) minus_delta.read(minus_deltas);
#pragma unroll
  for (int i = 0; i < COLUMNS / 4; i += 2) {
#pragma unroll
    for (int r = 0; r < ROWS / 8; ++r) {
      const auto element = [&](int j) {
        const float score = scores.at(r, i + j), own = d_probabilities.at(r, i + j);
        return DROPOUT ? fabsf(score) * fmaf(score > 0 ? own : 0, dropout.gain, minus_delta[i + j]) : score * own;
      };
      d_scores.pair(r, i) = bit_cast<u32>(narrow<Data>(element(0), element(1)));
    }
  }
}

struct NoneHidden {
  __device__ bool operator()(int, int) const { return false; }
};
