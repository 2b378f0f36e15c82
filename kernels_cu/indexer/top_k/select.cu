// TopK: the indices of each row's K largest scores, in ascending order. A block takes a row, or the blocks of a cluster
// take a part of it each. They find where the chosen scores end (cut.cuh), and then list them (marks.cuh).
//
// Compiled in, beside the constants of pages.cuh, of which LENGTHS and Length are about the rows:
//   Score          the element type
//   K
//   CLAMPS         whether a length past the row is cut short, or else is a fault
//   STARTS         whether an array says where each row starts. Its length then counts from column 0 too
//   SEQUENCES      whether an array says which row of the block table each row has
//   PAGE_SIZE      0 for indices, or else they become slots
//   BATCH          the groups of scores that a thread has in flight
//   WINDOW         the scores for which a block has marks
//   LONGEST_ALONE  the longest row that a cluster leaves to its first block
//   SHARED_BYTES   of a block
#include "attention/pages.cuh"
#include "indexer/top_k/cut.cuh"

struct Params {
  View<const Score, 1> scores;
  View<int, 1> out;
  TypedIndices<Length, 1> lengths;
  int rows, columns;
  int drafts;  // so many rows share a length, which is the last one's. Each earlier row has one score less
  Indices<1> starts, sequences;
  PageTable<> table;
  Fault bad_length, bad_start, short_table;
  Pdl pdl;
};

struct Shared {
  Workspace workspace;
  int chosen[K];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && LONGEST_ALONE >= K);

// A row with a bad start or length is empty.
__device__ Row row_of(const Params& p, u32 index) {
  const u32 entry = p.drafts > 1 ? index / p.drafts : index, later_drafts = (entry + 1) * p.drafts - 1 - index;
  const i64 given = LENGTHS ? p.lengths(entry) : p.columns, start = STARTS ? p.starts(index) : 0;
  const i64 length = CLAMPS ? lesser<i64>(given, p.columns) : given;
  if (threadIdx.x == 0 && length > p.columns) p.bad_length.report(entry, length);
  if (threadIdx.x == 0 && start < 0) p.bad_start.report(index, start);
  const bool has_scores = 0 <= start && start < length && length <= p.columns;
  const int count = has_scores ? greater(int(length - start) - int(later_drafts), 0) : 0;
  return Row(p.scores.data, index * p.scores.stride[0] + (has_scores ? start : 0), shuffle(count, 0));
}

// -1 if the table has no sound page for the key.
__device__ int slot_of(const Params& p, u32 sequence, u32 key) {
  if (key / PAGE >= p.table.width) return p.short_table.report(sequence, key), -1;
  const int page = p.table.page_of(sequence, key);
  return page < 0 ? -1 : int(page * PAGE + p.table.slot_of(0, key));
}

template <class Team> __device__ void select_row(const Params& p, u32 index, const Row& row, Shared& shared) {
  const u32 sequence = SEQUENCES && row.length() ? p.sequences(index) : index;
  const Range part = row.part(Team::rank(), Team::BLOCKS);
  const bool takes_all = Team::BLOCKS == 1 && row.length() <= K;
  const auto [cut, before] = takes_all ? Outcome{{FLOOR_KEY}} : CutFinder<Team>(row, part, shared.workspace).find();

  Marks& marks = shared.workspace.marks;
  Sides through = before;
#pragma unroll 1
  for (int first = part.first; first < part.end; first += Marks::GROUPS) {
    const Range window = part.common({first, first + Marks::GROUPS});
    if (takes_all || first > part.first) {
      marks.set_by_key(row, window, cut.key);
      __syncthreads();
    }
    const int words = (window.end - first) / GROUPS_OF_WORD;
    through = marks.list_chosen(words, first * GROUP - row.places.first, cut.ties, through, shared.chosen);
  }

  // The last block fills the rest with -1.
  const int listed = Marks::chosen_of(through, cut.ties), end = Team::rank() == Team::BLOCKS - 1 ? K : listed;
  int* const out = p.out.row(index);
#pragma unroll 2
  for (int i = Marks::chosen_of(before, cut.ties) + threadIdx.x; i < end; i += THREADS)
    out[i] = i >= listed ? -1 : PAGE_SIZE ? slot_of(p, sequence, shared.chosen[i]) : shared.chosen[i];
  Team::assemble();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT / THREADS) IN_CLUSTERS_OF(CLUSTER)
    top_k(const __grid_constant__ Params p) {
  using Cluster = Team<THREADS, CLUSTER>;
  Shared& shared = locate_once(dynamic_shared<Shared>());
  const i64 index = block_index() / CLUSTER;
  prefetch_parameters(p);
  begin_kernel(p.pdl);
  if (index >= p.rows) return;
  if (EARLY_LINES && threadIdx.x < EARLY_LINES / CLUSTER) {
    const u32 column = (Cluster::rank() * (EARLY_LINES / CLUSTER) + threadIdx.x) * (128 / sizeof(Score));
    if (column < p.columns) prefetch(p.scores.row(index) + column);
  }
  const Row row = row_of(p, index);
  if (CLUSTER > 1 && row.length() > LONGEST_ALONE) select_row<Cluster>(p, index, row, shared);
  else if (Cluster::rank() == 0) select_row<Team<THREADS, 1>>(p, index, row, shared);
}
