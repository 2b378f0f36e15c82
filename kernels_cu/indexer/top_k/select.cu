// TopK: the indices of each row's K largest scores, in ascending order. A block takes a row, or the blocks of a cluster
// take a part of it each. They find where the chosen scores end (cut.cuh), and then list them (marks.cuh).
//
// Compiled in, beside the constants of pages.cuh, of which LENGTHS and Length are about the rows:
//   Score          the element type
//   K
//   DRAFTS         the rows that share a length. It is the last one's, and each earlier row is one shorter
//   CLAMPS         whether a length past the row is cut short, or else is a fault
//   STARTS         whether an array says where each row starts. Its length then counts from column 0 too
//   SEQUENCES      whether an array says which row of the block table each row has
//   PAGE_SIZE      0 for indices, or else they become slots
//   WINDOW         the scores for which a block has marks
//   LONGEST_ALONE  the longest row that a cluster leaves to its first block
//   PREFETCH       the scores of a row that are prefetched into the L2 cache before its length is known
//   SHARED_BYTES   of a block
#include "attention/pages.cuh"
#include "indexer/top_k/cut.cuh"

struct Params {
  View<const Score, 1> scores;
  View<int, 1> out;
  TypedIndices<Length, 1> lengths;
  int rows, columns;
  Indices<1> starts, sequences;
  PageTable<> table;
  Fault bad_length, bad_start, short_table;
  Pdl pdl;
};

struct Shared {
  Workspace workspace;
  List chosen;
  u32 sequence;  // the row of the block table, for which no register is free
};
static_assert(sizeof(Shared) <= SHARED_BYTES && LONGEST_ALONE >= K);

// A row with a bad start or length is empty.
__device__ Row row_of(const Params& p, u32 index) {
  const u32 entry = index / DRAFTS, later_drafts = DRAFTS - 1 - index % DRAFTS;
  const i64 given = LENGTHS ? p.lengths(entry) : p.columns, start = STARTS ? p.starts(index) : 0;
  const i64 length = CLAMPS ? lesser<i64>(given, p.columns) : given;
  if (threadIdx.x == 0 && length > p.columns) p.bad_length.report(entry, length);
  if (threadIdx.x == 0 && start < 0) p.bad_start.report(index, start);
  const bool has_scores = 0 <= start && start < length && length <= p.columns;
  const int count = has_scores ? greater(int(length - start) - int(later_drafts), 0) : 0;
  return Row(p.scores.data, index * p.scores.stride[0] + (has_scores ? start : 0), count);
}

__device__ bool has_page(const Params& p, u32 key) { return key / PAGE < p.table.width; }

// The key's slot, given its entry in the table. -1 if that is not a valid page.
__device__ int slot_of(const Params& p, u32 sequence, u32 key, Page entry) {
  if (!has_page(p, key)) return p.short_table.report(sequence, key), -1;
  const int page = p.table.checked(entry, sequence, key);
  return page < 0 ? -1 : int(page * PAGE + p.table.slot_of(0, key));
}

// Writes the entries in `range`: `key_at(entry)` for those before `listed`, and -1 for the others.
template <class Team, class KeyAt>
__device__ void write_out(const Params& p, u32 index, u32 sequence, Range range, int listed, KeyAt key_at) {
  constexpr int BATCH = lesser(ceil_div(K, Team::SIZE), 4);
  int* const out = p.out.row(index);
#pragma unroll 1
  for (int first = range.first + threadIdx.x; first < range.end; first += BATCH * THREADS) {
    int keys[BATCH];
    Page pages[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      keys[i] = first + i * THREADS < listed ? key_at(first + i * THREADS) : -1;
      if (PAGE_SIZE) pages[i] = p.table.entry_of(sequence, keys[i], keys[i] >= 0 && has_page(p, keys[i]));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * THREADS < range.end)
        out[first + i * THREADS] = PAGE_SIZE && keys[i] >= 0 ? slot_of(p, sequence, keys[i], pages[i]) : keys[i];
  }
}

// Whether a row of at most K scores has neither NaN nor -inf. The whole block has to call it.
__device__ bool is_all_chosen(const Row& row, Marks& marks) {
  u32 left_out = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < ceil_div(K, THREADS) * THREADS; i += THREADS)
    left_out += !((i < row.length() ? row[row.places.first + i] : 0) > -infinity());
  return block_running_sum(left_out, marks.warp_sums).total == 0;
}

template <class Team> __device__ void select_row(const Params& p, u32 index, const Row& row, Shared& shared) {
  Marks& marks = shared.workspace.marks;
  const bool is_short = Team::BLOCKS == 1 && row.length() <= K;
  if (is_short && is_all_chosen(row, marks))
    return write_out<Team>(p, index, shared.sequence, {0, K}, row.length(), [](int entry) { return entry; });

  const Range part = row.part(Team::rank(), Team::BLOCKS);
  const Outcome found = is_short ? Outcome{{FLOOR_KEY}} : CutFinder<Team>(row, part, shared.workspace).find();
  Sides through = found.before;
#pragma unroll 1
  for (int first = part.first; first < part.end; first += Marks::GROUPS) {
    const Range window = part.common({first, first + Marks::GROUPS});
    if (is_short || first > part.first) {
      marks.set_by_key(row, window, found.cut.key);
      __syncthreads();
    }
    const int words = u32(window.end - first) / GROUPS_OF_WORD;
    through = marks.list_chosen(words, first * GROUP - row.places.first, found.cut, through, shared.chosen);
  }

  // The last block fills the rest with -1.
  const int first = found.cut.chosen_of(found.before), listed = found.cut.chosen_of(through);
  const int end = Team::rank() == Team::BLOCKS - 1 ? K : listed;
  write_out<Team>(p, index, shared.sequence, {first, end}, listed, [&](int entry) { return shared.chosen[entry]; });
  Team::assemble();
}

extern "C" __global__ void __launch_bounds__(THREADS, lesser(1024 / THREADS, 16)) IN_CLUSTERS_OF(CLUSTER)
    top_k(const __grid_constant__ Params p) {
  using Cluster = Team<THREADS, CLUSTER>;
  Shared& shared = locate_once(dynamic_shared<Shared>());
  const i64 index = block_index() / CLUSTER;
  prefetch_parameters(p);
  const u32 column = Cluster::thread() * (128 / sizeof(Score));
  if (PREFETCH && index < p.rows && column < lesser(p.columns, PREFETCH)) prefetch(p.scores.row(index) + column);
  begin_kernel(p.pdl);
  if (index >= p.rows) return;
  const u32 sequence = SEQUENCES ? p.sequences(index) : index;
  const Row row = row_of(p, index);
  if (PAGE_SIZE && threadIdx.x == 0) shared.sequence = sequence;
  if (CLUSTER > 1 && row.length() > LONGEST_ALONE) select_row<Cluster>(p, index, row, shared);
  else if (Cluster::rank() == 0) select_row<Team<THREADS, 1>>(p, index, row, shared);
}
