// IndexGather: copies each sequence's keys and scales from the index cache into packed arrays.
//
// Eight lanes take a key, 16 codes each.
//
// Compiled in, beside the constants of pages.cuh:
//   WIDTH         codes per access
//   SCALE_WIDTH   bytes per store of a scale
//   THREADS
#include "attention/pages.cuh"

struct Params {
  Batch<> batch;
  PageTable<> table;
  View<const u8, 2> codes;      // [page, row]
  View<const float, 1> scales;  // [page]
  View<u8, 1> out_codes, out_scales;
  i64 rows;
  Pdl pdl;
};

constexpr int KEY_LANES = 8, LANE_CODES = 16;

extern "C" __global__ void __launch_bounds__(THREADS) index_gather(const __grid_constant__ Params p) {
  const i64 row = u64(thread_index()) / KEY_LANES;
  const int column = threadIdx.x % KEY_LANES * LANE_CODES;
  const auto& offsets = p.batch.key_offsets;
  begin_kernel(p.pdl);
  p.batch.check();
  if (row >= p.rows) return;

  const u32 sequence = first_true(0, p.batch.sequences, [&](u32 i) { return offsets[i + 1] > row; });
  if (sequence == p.batch.sequences) return;
  const u32 key = row - offsets[sequence];
  if (key / PAGE >= p.table.width) return offsets.bad_offset.report(sequence + 1, offsets.values(sequence + 1));
  const int page = p.table.page_of(sequence, key);
  if (page < 0) return;

  const auto codes = load<LANE_CODES, WIDTH>(p.codes.row(page, key % PAGE) + column);
  const auto scale = bit_cast<Vec<u8, 4>>(p.scales.row(page)[key % PAGE]);
  // Kept in the L2 cache, for the scores that follow.
  store<WIDTH, true>(p.out_codes.row(row) + column, codes);
  if (column == 0) store<SCALE_WIDTH, true>(p.out_scales.row(row), scale);
}
