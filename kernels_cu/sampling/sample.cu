// Draws a token from each row of logits, with a team of threads for each row.
//
// Top-k, top-p and min-p each keep the tokens from some logit up, and the token is the winner among those (draw.cuh).
// Min-p's floor follows from the largest logit, and top-k's from a selection. Top-p's is never needed: the winner among
// more tokens is also the winner among fewer if it is one of them, and one pass tells whether it is.
//
// Compiled in:
//   Logit          the element type
//   VOCABULARY     the length of a row
//   WIDTH          logits per access: 1, 2 or 4
//   SHARED_BYTES   of a block
#include "sampling/bounds.cuh"
#include "sampling/shortlist.cuh"

struct Params {
  View<const Logit, 1> logits;
  Indices<1> seeds, positions;
  Options options;
  View<i64, 1> tokens;
  i64 rows;
  Fault bad_logits;
  Pdl pdl;
};

struct Shared {
  RowTeam::Mailboxes of_team;
  BlockTeam::Mailboxes of_block;
  Shortlist shortlist;
  RadixCounts counts;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The first token with the largest logit. Its score is that logit, or NaN if the row has one.
__device__ Entry first_maximum(const Row& row, RowTeam& team) {
  Leader leader;
  bool met_nan = false;
  row.for_each_quad<8>([&](int index, const Quad& quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) leader.offer(quad[i], 4 * index + i);
    met_nan |= has_nan(quad);
  });
  return best_of(team, met_nan ? Entry::of(HIGHEST_KEY, 0) : leader.entry());
}

// The lowest logit that min-p keeps. The sum is rounded up, which matters where logits are far from 0.
__device__ float min_p_floor(float largest, const Settings& settings) {
  const float gap = settings.temperature * logf(settings.min_p), floor = fmaxf(largest + gap, LOWEST_FINITE);
  return fminf(floor - largest < gap ? just_above(floor) : floor, largest);
}

// The lowest logit that top-k keeps, or a value that the same tokens reach.
__device__ float top_k_floor(const Row& row, int k, const Bounds& bounds, RadixCounts& counts) {
  // The bits of a float that a Logit never sets are left out of the keys, which saves rounds.
  constexpr int STEP = is_same<Logit, float> ? 1 : is_same<Logit, Half> ? 1 << 13 : 1 << 16;
  const auto for_each_key = [&](int least, auto visit) {
    row.for_each_token_from(value_of(least * STEP), [&](int, float logit) { visit(key_of(logit) / STEP); });
  };
  const int low = key_of(bounds.floor) / STEP, high = key_of(bounds.largest) / STEP;
  const int key = radix_select<RowTeam>(counts, k, low, high, for_each_key) * STEP;
  // A subnormal floor would let in the zeros below it.
  return fminf(key > 0 ? fmaxf(value_of(key), LEAST_NORMAL) : value_of(key), bounds.largest);
}

// Whether top-p keeps a token with this logit, out of the tokens from `floor` up.
__device__ bool top_p_keeps(float logit, float top_p, float floor, const Row& row, const Draw& draw, RowTeam& team) {
  struct Masses { Mass above, total; } own = {0, 0};
  row.for_each_quad_from<4>(floor, [&](int, const Quad& quad) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Mass mass = draw.mass(quad[i]);
      if (quad[i] > logit) own.above += mass;
      if (quad[i] >= floor) own.total += mass;
    }
  });
  const Masses all = team.reduce(own, [](Masses a, Masses b) { return Masses{a.above + b.above, a.total + b.total}; });
  return is_in_nucleus(all.above, all.total, top_p);
}

// Returns the token to the team's first thread.
__device__ int choose(const Params& p, i64 index, Shared& shared) {
  RowTeam team{shared.of_team};
  BlockTeam block{shared.of_block};
  Row row{p.logits.data + shuffle(index * p.logits.stride[0], 0)};  // or else each load would compute the address
  const u64 seed = p.seeds(index), position = p.positions(index);
  const Settings settings = p.options.of(index);
  if (!settings.are_valid) return 0;
  const auto accepts = [&](float largest) {
    const bool is_finite = fabsf(largest) < infinity();
    if (!is_finite && RowTeam::thread() == 0) p.bad_logits.report(index, bit_cast<u32>(largest));
    return is_finite;
  };

  if (settings.temperature < LEAST_NORMAL) {
    const Entry best = first_maximum(row, team);
    return accepts(value_of(best.key())) ? best.token() : 0;
  }

  const Bounds bounds = find_bounds(row, settings.top_k, team, block);
  if (!accepts(bounds.largest)) return 0;
  const Draw draw = {bounds.largest, fmaxf(LOG2_E / settings.temperature, LEAST_NORMAL), {seed, position}};
  const float least_likely = min_p_floor(bounds.largest, settings);

  if (settings.top_k && settings.top_k <= Shortlist::LARGEST_K) {
    Shortlist::Candidate own = {};
    if (const int count = shared.shortlist.collect(bounds.floor, row, team, own); count <= Shortlist::CAPACITY)
      return RowTeam::rank() == 0 ? shared.shortlist.winner(count, own, settings, least_likely, draw, block) : 0;
  }

  // A winner that top-p refuses takes all tokens up to its logit with it, and on average half of the remaining mass.
  // So whatever the logits, the mean number of rounds is at most 1 + ln(1 / top_p).
  const float least_of_top_k = settings.top_k ? top_k_floor(row, settings.top_k, bounds, shared.counts) : LOWEST_FINITE;
  float floor = settings.top_p == 0 ? bounds.largest : fmaxf(least_of_top_k, least_likely);
  while (true) {
    const int token = draw.winner_from(floor, row, team);
    if (settings.top_p == 1) return token;
    const float logit = widen(row.logits[token]);
    if (logit == bounds.largest || top_p_keeps(logit, settings.top_p, least_of_top_k, row, draw, team)) return token;
    floor = fminf(just_above(logit), bounds.largest);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, lesser(1024 / THREADS, 16)) IN_CLUSTERS_OF(CLUSTER)
    sample(const __grid_constant__ Params p) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.shortlist.sent = 0;
  prefetch_parameters(p);
  RowTeam::assemble();
  begin_kernel(p.pdl);
  const i64 row = block_index() / CLUSTER;
  if (row >= p.rows) return;
  const int token = choose(p, row, shared);
  if (RowTeam::thread() == 0) *p.tokens.row(row) = token;
}
