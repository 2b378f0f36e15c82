// mask_to_dense: expands a FlashMask into a matrix.
//
// Compiled in, beside the constant of rows.cuh:
//   BYTES           of an element: 1 for bools, and more for an additive mask
//   THREADS, ROWS   a block fills THREADS keys of ROWS queries
#include "mask/rows.cuh"

using Element = Access<BYTES>::Type;

struct Params {
  Element* matrix;  // [queries, keys]
  Rows mask;
  i64 queries, keys;
  i64 lowest;  // of an additive mask: the bits of its type's lowest finite value
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) mask_to_dense(const __grid_constant__ Params p) {
  const i64 blocks_per_row = ceil_div<i64>(p.keys, THREADS);
  const i64 key = block_index() % blocks_per_row * THREADS + threadIdx.x;
  const i64 top = block_index() / blocks_per_row * ROWS;
  begin_kernel(p.pdl);
  if (key >= p.keys) return;
  const Row row = p.mask[key];
  if (top == 0) p.mask.check(key);
  for (i64 query = top; query < lesser(top + ROWS, p.queries); ++query) {
    const i64 bits = BYTES == 1 ? row.shows(query) : row.shows(query) ? 0 : p.lowest;
    p.matrix[query * p.keys + key] = bit_cast<Vec<Element, 8 / BYTES>>(bits)[0];
  }
}
