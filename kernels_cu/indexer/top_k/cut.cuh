// Finds where a row's K largest scores end, and marks the first window of each block's part.
//
// One pass counts the scores in bins, and a second marks them against the bin of the K-th largest. Then there are three
// ways to settle that bin. It usually has a few scores, which are compared with each other. If it has many, they are
// usually equal. And if they are not, a radix selection takes up to four passes over their groups, and a last pass
// marks the row anew.
#pragma once
#include "indexer/top_k/bins.cuh"

constexpr int FEW = 512;  // evenly spread scores put about 1/600 of a row into each bin

// The few scores of the bin, listed block by block. Within a block their order varies, and no result depends on it.
struct alignas(16) Finalists {
  u32 own_keys[FEW], all_keys[FEW];  // counted from NO_KEY. Unused ones are 0, as are other blocks' in the former
  u32 places[FEW];                   // from the start of the block's part
  u32 next;

  __device__ void clear() {
#pragma unroll
    for (int first = 0; first < FEW / 4; first += THREADS)
      if (first + threadIdx.x < FEW / 4) reinterpret_cast<uint4*>(own_keys)[first + threadIdx.x] = {};
  }

  __device__ void add(int key, u32 place) {
    const u32 entry = atomicInc(&next, FEW);  // for atomicAdd, the lanes would first add up among themselves
    own_keys[entry] = key - u32(NO_KEY), places[entry] = place;
  }

  // How many of the first `count` keys are above this one, and equal to it. Each run of LANES lanes asks about one.
  static constexpr int LANES = 8, STEP = 4 * LANES;
  __device__ static Sides rank(const u32* keys, u32 count, u32 key) {
    u32 both = 0;
#pragma unroll 1
    for (u32 first = 0; first < count; first += STEP) {
      const auto rivals = load<4>(keys + first + threadIdx.x % LANES * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) both += rivals[i] > key ? 1 << 16 : rivals[i] == key;
    }
    both = reduce_lanes<LANES>(both, [](u32 a, u32 b) { return a + b; });
    return {both >> 16, both & 0xffff};
  }
};

struct Outcome {
  Cut cut;
  Sides before;  // the counts of the team's earlier blocks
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
    if (warp == 0) sample = sample_of(row);
    Shuttle<BATCH> shuttle(row, part);
    shared.histogram.clear();
    shared.finalists.clear();
    if (warp == 0) {
      const Bins fitted = fit_bins(sample.widened(), row.length());
      if (threadIdx.x == 0) shared.bins = fitted;
    }
    __syncthreads();

    const Bins bins = shared.bins;
    shuttle.pass([&](int, const Group& scores) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i) shared.histogram.add(bins.of(scores[i]));
    });
    const Crossing crossing = find_crossing();

    const auto mark = [&](int index, const Group& scores) {
      const Sides bits = bins.sides_of(scores, crossing.bin);
      shared.marks.set(index - part.first, bits);
      return bits.at;
    };
    if (crossing.bin > 0 && crossing.scores <= FEW) {
      shuttle.pass(mark, [&](int place) { shared.finalists.add(key_of(row[place]), place - part.first * GROUP); });
      return compare_finalists(crossing);
    }

    Keys keys = {HIGHEST_KEY, FLOOR_KEY};
    shuttle.pass([&](int index, const Group& scores) {
      if (const u32 bits = mark(index, scores)) keys.include(scores, bits);
    });
    keys = team.fold(team.gather(Keys{min_of_warp(keys.least), max_of_warp(keys.most)}), Keys::around);
    if (crossing.bin > 0 && keys.least == keys.most)
      return {{keys.most, crossing.wanted}, {crossing.above_before, crossing.within_before}};
    return select_by_radix(crossing.wanted, keys);
  }

 private:
  // A block that its cluster has left alone has a short row, and less code makes that quicker.
  static constexpr int BATCH = Team::BLOCKS < CLUSTER ? lesser(LONGEST_ALONE / (GROUP * THREADS), 4) : 4;

  const Row row;
  const Range part;
  Workspace& shared;
  Team team;
  const u32 warp = uniform_warp();

  // The smallest and the largest key among some scores that may be chosen.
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
    shared.histogram.find_crossing<Team>(warp, [&](const Crossing& found) {
      shared.crossing = found;
      shared.finalists.next = found.within_before;
      shared.outcome.before = {found.above_before, 0};
    });
    __syncthreads();
    return shared.crossing;
  }

  // Every block compares all of them.
  __device__ Outcome compare_finalists(const Crossing& crossing) {
    Finalists& finalists = shared.finalists;
    Team::publish();
    if constexpr (Team::BLOCKS > 1) {
#pragma unroll 1
      for (u32 entry = threadIdx.x; entry / Finalists::STEP * Finalists::STEP < crossing.scores; entry += THREADS)
        finalists.all_keys[entry] = sum_blocks<Team>(finalists.own_keys[entry]).of_team;
      __syncthreads();
    }
    const u32* const keys = Team::BLOCKS > 1 ? finalists.all_keys : finalists.own_keys;
    const u32 end_of_own = finalists.next;
#pragma unroll 1
    for (u32 first = warp * (32 / Finalists::LANES); first < crossing.scores; first += THREADS / Finalists::LANES) {
      const u32 entry = first + threadIdx.x % 32 / Finalists::LANES, key = keys[entry], place = finalists.places[entry];
      const Sides rivals = Finalists::rank(keys, crossing.scores, key);
      if (threadIdx.x % Finalists::LANES || entry >= crossing.scores) continue;
      const bool is_above = rivals.above + rivals.at < crossing.wanted;
      const bool is_tied = !is_above && rivals.above < crossing.wanted;
      if (is_tied) shared.outcome.cut = {int(key + u32(NO_KEY)), crossing.wanted - rivals.above};  // the same from each
      Sides& before = shared.outcome.before;
      if (Team::BLOCKS > 1 && entry < crossing.within_before) {
        if (is_above || is_tied) atomicInc(is_above ? &before.above : &before.at, K + FEW);
      } else if (!is_tied && entry < end_of_own) {
        shared.marks.correct(place, is_above);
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
        const Group scores = row.group(index).widened();
#pragma unroll
        for (int i = 0; i < GROUP; ++i) visit(key_of_score(scores[i]));
      });
    };
    const int least = lesser(keys.least, keys.most);
    const int key = radix_select<Team>(shared.radix_counts, wanted, least, keys.most, for_each_key);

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
