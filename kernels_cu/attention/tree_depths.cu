// Each query's depth under a tree mask: the set entries of its row before its own. A warp takes a query.
//
// Compiled in, beside the constants of mask.cuh:
//   THREADS
#include "attention/mask.cuh"

struct Params {
  Batch<> batch;
  Mask mask;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) tree_depths(const __grid_constant__ Params p) {
  const i64 token = thread_index() / 32;
  begin_kernel(p.pdl);
  if (token >= p.batch.queries) return;

  const Sequence sequence = p.batch.sequence_of(token);
  const int before = lesser<int>(token - sequence.first_query, p.mask.tree_width);
  int depth = 0;
  for (int i = threadIdx.x % 32; i < before; i += 32) depth += *p.mask.tree.row(0, token, i) != 0;
  depth = reduce_lanes<32>(depth, [](int a, int b) { return a + b; });
  if (threadIdx.x % 32 == 0) p.mask.depths[token] = depth;
}
