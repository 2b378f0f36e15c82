// The quick way for a small top-k: the few tokens above the floor go to the team's first block, one per thread.
// There, each compares itself with all others, which settles top-k and top-p at once.
#pragma once
#include "sampling/draw.cuh"
#include "sampling/options.cuh"

// In shared memory. The order of its tokens differs between runs, and no result depends on it.
struct Shortlist {
  static constexpr int CAPACITY = lesser(THREADS, 256);
  static constexpr int LARGEST_K = CAPACITY / 2;  // beyond which the tokens above the floor seldom fit

  struct alignas(8) Candidate { float logit; int token; };
  struct alignas(16) Rival { float logit; Mass mass; };

  Candidate by_block[CLUSTER][CAPACITY];
  Rival rivals[CAPACITY];
  u32 sent;  // by this block. It has to start as 0

  // The number of tokens with a logit of at least `floor`, or any number over CAPACITY if they do not fit. If they do,
  // that many threads of the first block get one each.
  __device__ int collect(float floor, const Row& row, RowTeam& team, Candidate& own) {
    Candidate* const list = RowTeam::in_block(*this, 0).by_block[RowTeam::rank()];
    u32 slot = 0;
    row.for_each_token_from(floor, [&](int token, float logit) {
      if (slot < CAPACITY && (slot = atomicAdd(&sent, 1)) < CAPACITY) list[slot] = {logit, token};
    });
    __syncthreads();
    const u32* const sent_by_warp = team.gather(sent);
    u32 count = 0;
#pragma unroll
    for (int rank = 0; rank < CLUSTER; ++rank) {
      const u32 from_block = sent_by_warp[rank * BlockTeam::WARPS], place = threadIdx.x - count;
      if (RowTeam::rank() == 0 && place < lesser<u32>(from_block, CAPACITY)) own = by_block[rank][place];
      count += from_block;
    }
    return count;
  }

  // The first block calls this after `collect`. `least_likely` is the lowest logit that min-p keeps.
  __device__ int winner(int count, const Candidate& own, const Settings& settings, float least_likely,
                        const Draw& draw, BlockTeam& block) {
    const bool is_listed = threadIdx.x < count;
    Mass mass = 0, mass_above = 0;
    if (is_listed) rivals[threadIdx.x] = {own.logit, mass = draw.mass(own.logit)};
    __syncthreads();

    int above = 0;
    float score = 0;
    if (is_listed) {
      const Words words = draw.random[own.token / 4];
      const int i = own.token % 4;
      score = draw.score(own.logit, i == 0 ? words[0] : i == 1 ? words[1] : i == 2 ? words[2] : words[3]);
#pragma unroll 8
      for (int other = 0; other < count; ++other)
        if (const Rival rival = rivals[other]; rival.logit > own.logit) ++above, mass_above += rival.mass;
    }
    const bool is_in_top_k = is_listed && above < settings.top_k;
    const Mass total = block.reduce(is_in_top_k ? mass : 0, [](Mass a, Mass b) { return a + b; });
    const bool is_kept = is_in_top_k && is_in_nucleus(mass_above, total, settings.top_p) && own.logit >= least_likely;
    return best_of(block, is_kept ? Entry::of(key_of(score), own.token) : Entry{0}).token();
  }
};
