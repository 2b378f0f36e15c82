// Adds up the rows of `partials` in a fixed order.
//
// Compiled in:
//   Out, WIDTH   the type and the length of the sum
//   COLUMNS      the columns of one block, at most 32. Its threads share the rows
#include "include/numbers.cuh"

struct Params {
  const float* partials;  // [row, WIDTH]
  Out* out;
  i64 rows;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) sum_partials(const __grid_constant__ Params p) {
  constexpr int GROUPS = THREADS / COLUMNS;
  __shared__ float of_group[GROUPS][COLUMNS];
  const int group = threadIdx.x / COLUMNS, place = threadIdx.x % COLUMNS;
  const i64 column = block_index() * COLUMNS + place;
  begin_kernel(p.pdl);

  const int rows = column < WIDTH ? p.rows : 0;
  float sum = 0;
#pragma unroll 16
  for (int row = group; row < rows; row += GROUPS) sum += p.partials[i64(row) * WIDTH + column];
  of_group[group][place] = sum;
  __syncthreads();
  if (group > 0 || column >= WIDTH) return;
  for (int other = 1; other < GROUPS; ++other) sum += of_group[other][place];
  p.out[column] = narrow<Out>(sum, sum)[0];
}
