// Finds where a row's K largest scores end, and marks the first window of each block's part.
//
// One pass counts the scores in bins, and a second marks them against the bin of the K-th largest. Then there are three
// ways to settle that bin. It usually has a few scores, which are compared with each other. If it has many, they are
// usually equal. And if they are not, a radix selection takes up to five more passes, over their groups alone but for
// the last.
#pragma once
#include "indexer/top_k/bins.cuh"

constexpr int FEW = lesser(THREADS, 256);

// The few scores of the bin, listed block by block. Within a block their order varies, and no result depends on it.
struct alignas(16) Finalists {
  u32 own_keys[FEW], all_keys[FEW];  // the former has 0 for those of other blocks
  u32 places[FEW];                   // from the start of the block's part
  u32 next;
};

struct Outcome {
  Cut cut;
  Sides before;  // the numbers of the team's earlier blocks
};

// In shared memory.
struct Workspace {
  Histogram histogram;
  RadixCounts radix_counts;
  Team<THREADS, CLUSTER>::Mailboxes mailboxes;
  Marks marks;
  Finalists finalists;
  Bins bins;
  Crossing crossing;
  Outcome outcome;
};

// All threads of the team have to make each call. The row has more than K scores.
template <class Team> class CutFinder {
 public:
  __device__ CutFinder(const Row& row, Range part, Workspace& shared)
      : row(row), part(part), shared(shared), team{reinterpret_cast<typename Team::Mailboxes&>(shared.mailboxes)} {}

  __device__ Outcome find() {
    StoredGroup sample;
    if (is_first_warp) sample = sample_of(row);
    Shuttle shuttle(row, part);
    if (PREFETCH)
      for (int group = part.first + BATCH * THREADS + threadIdx.x * (16 / sizeof(Score)); group < lesser(part.end - 4, part.first + PREFETCH); group += THREADS * (16 / sizeof(Score))) prefetch(row.origin + group * GROUP);
    shared.histogram.clear();
    if (Team::BLOCKS > 1 && threadIdx.x < FEW) shared.finalists.own_keys[threadIdx.x] = 0;
    if (is_first_warp) {
      const Bins fitted = fit_bins(widen<float>(sample), row.length());
      if (threadIdx.x == 0) shared.bins = fitted;
    }
    __syncthreads();

    const Bins bins = shared.bins;
    shuttle.pass([&](int, const Group& scores) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) shared.histogram.add(bins.of(scores[i]));
    });
    const Crossing crossing = find_crossing();

    const bool are_few = crossing.bin > 0 && crossing.scores <= FEW;
    Keys keys = {HIGHEST_KEY, FLOOR_KEY};
    shuttle.pass([&](int index, const Group& scores) {
      const Sides bits = bins.sides_of(scores, crossing.bin);
      shared.marks.set(index - part.first, bits);
      if (bits.at) are_few ? add_finalists(index, scores, bits.at) : keys.include(scores, bits.at);
    });
    if (are_few) return compare_finalists(crossing);

    keys = team.fold(team.gather(Keys{min_of_warp(keys.least), max_of_warp(keys.most)}), Keys::around);
    if (crossing.bin > 0 && keys.least == keys.most)
      return {{keys.most, crossing.wanted}, {crossing.above_before, crossing.within_before}};
    return select_by_radix(crossing.wanted, keys);
  }

 private:
  const Row row;
  const Range part;
  Workspace& shared;
  Team team;
  const bool is_first_warp = uniform_warp() == 0;

  // The least and the most of some scores that may be chosen.
  struct Keys {
    int least, most;

    __device__ static Keys around(Keys a, Keys b) { return {lesser(a.least, b.least), greater(a.most, b.most)}; }

    __device__ void include(const Group& scores, u32 bits) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if (bits >> i & 1 && scores[i] > -infinity()) *this = around(*this, {key_of(scores[i]), key_of(scores[i])});
    }
  };

  __device__ Crossing find_crossing() {
    __syncthreads();
    if (is_first_warp) shared.histogram.sum_sections();
    if (Team::BLOCKS > 1) Team::publish();
    if (is_first_warp) {
      const Crossing found = shared.histogram.crossing<Team>();
      if (threadIdx.x == 0) {
        shared.crossing = found;
        shared.finalists.next = found.within_before;
        shared.outcome.before = {found.above_before, 0};
      }
    }
    __syncthreads();
    return shared.crossing;
  }

  __device__ void add_finalists(int group, const Group& scores, u32 bits) {
#pragma unroll 1
    for (; bits; bits &= bits - 1) {
      const int own = __ffs(bits) - 1, entry = atomicInc(&shared.finalists.next, ~0u);
      float score = scores[0];
#pragma unroll
      for (int i = 1; i < GROUP; ++i) score = i == own ? scores[i] : score;  // or else they could not be in registers
      shared.finalists.own_keys[entry] = key_of(score);
      shared.finalists.places[entry] = (group - part.first) * GROUP + own;
    }
  }

  // Every block compares all of them, with a thread to each.
  __device__ Outcome compare_finalists(const Crossing& crossing) {
    Finalists& finalists = shared.finalists;
    const u32 entry = threadIdx.x;
    Team::publish();
    if constexpr (Team::BLOCKS > 1) {
      if (entry < crossing.scores) finalists.all_keys[entry] = sum_blocks<Team>(finalists.own_keys[entry]).of_team;
      __syncthreads();
    }
    if (entry < crossing.scores) {
      const u32* const keys = Team::BLOCKS > 1 ? finalists.all_keys : finalists.own_keys;
      const int key = keys[entry];
      u32 higher = 0, equal = 0, equal_before = 0;
#pragma unroll 8
      for (u32 other = 0; other < crossing.scores; ++other) {
        const int rival = keys[other];
        higher += rival > key, equal += rival == key, equal_before += rival == key && other < entry;
      }
      const bool is_above = higher + equal < crossing.wanted, is_tied = !is_above && higher < crossing.wanted;
      if (is_tied && equal_before == 0) shared.outcome.cut = {key, crossing.wanted - higher};
      Sides& before = shared.outcome.before;
      if (Team::BLOCKS > 1 && entry < crossing.within_before) {
        if (is_above || is_tied) atomicAdd(is_above ? &before.above : &before.at, 1);
      } else if (!is_tied && entry < finalists.next) {
        shared.marks.correct(finalists.places[entry], is_above);
      }
    }
    __syncthreads();
    return shared.outcome;
  }

  // `wanted` of the scores within `keys` are chosen, or all if there are fewer.
  __device__ Outcome select_by_radix(u32 wanted, Keys keys) {
    const auto for_each_key = [&](int, auto visit) {
      for_own_groups(part, [&](int index) {
        if (!shared.marks.may_be_at_level(index - part.first)) return;
        const Group scores = widen<float>(row.group(index));
#pragma unroll
        for (int i = 0; i < GROUP; ++i) visit(key_of_score(scores[i]));
      });
    };
    const int key = radix_select<Team>(shared.radix_counts, wanted, lesser(keys.least, keys.most), keys.most, for_each_key);

    const Sides own = shared.marks.set_by_key(row, part, key);
    const Sides* const of_warp = team.gather(Sides{sum_of_warp(own.above), sum_of_warp(own.at)});
    u32 above = 0;
    Sides before = {0, 0};
#pragma unroll 1
    for (u32 warp = threadIdx.x % 32; warp < Team::WARPS; warp += 32) {
      const Sides counts = of_warp[warp];
      above += counts.above;
      if (warp / (THREADS / 32) < Team::rank()) before = {before.above + counts.above, before.at + counts.at};
    }
    return {{key, K - sum_of_warp(above)}, {sum_of_warp(before.above), sum_of_warp(before.at)}};
  }
};
