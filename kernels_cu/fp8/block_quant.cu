// BlockQuant: FP8 values and a scale for each (1, 128) or (128, 128) block of the last two axes.
//
// Compiled in, beside the parameters of Quantizer:
//   Data      the element type of the input
//   AXES      the axes before the last
//   THREADS
#include "include/axes.cuh"
#include "fp8/quant.cuh"

using Quant = Quantizer<Scale, EXACT, COLUMNS, VEC, OUT_VEC>;

struct Params {
  View<const Data, AXES> x;
  View<Fp8, AXES> values;
  View<Scale, AXES> scales;
  i64 scale_stride;
  Axes<AXES> scale_axes;
  i64 scale_count, matrix_rows;
  Pdl pdl;
};

constexpr int TEAMS = THREADS / BLOCK_LANES;

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    quantize_rows(const __grid_constant__ Params p) {
  const u64 team = u64(thread_index()) / BLOCK_LANES;
  const bool live = team < p.scale_count;  // spare lanes stay for the shuffles, and store nothing
  const Vec<u32, AXES> index = p.scale_axes.index_of(live ? team / Quant::ROW_BLOCKS : 0);
  const int block = team % Quant::ROW_BLOCKS;
  begin_kernel(p.pdl);
  const Share<float> values = widen<float>(Quant::load_share(row_at(p.x, index), block));
  Scale* scale = row_at(p.scales, index) + block * p.scale_stride;
  Quant::quantize_block(values, live, row_at(p.values, index), block, scale);
}

// One thread block takes each (128, 128) block. It simply reads it twice, since weights are quantised only once.
extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    quantize_squares(const __grid_constant__ Params p) {
  __shared__ float warp_max[THREADS / 32];
  begin_kernel(p.pdl);
  if (block_index() >= p.scale_count) return;
  const int block = block_index() % Quant::ROW_BLOCKS;
  const Vec<u32, AXES> square = p.scale_axes.index_of(block_index() / Quant::ROW_BLOCKS);

  const auto for_each_row = [&](auto visit) {
    const u32 top = square[AXES - 1] * BLOCK, end = lesser<i64>(top + BLOCK, p.matrix_rows);
    Vec<u32, AXES> index = square;
    for (index[AXES - 1] = top + threadIdx.x / BLOCK_LANES; index[AXES - 1] < end; index[AXES - 1] += TEAMS) {
      Share<float> values = widen<float>(Quant::load_share(row_at(p.x, index), block));
      const float most = finite_max(values);
      visit(index, values, most);
    }
  };

  float amax = 0;
  for_each_row([&](const auto&, const auto&, float most) { amax = fmaxf(amax, most); });
  amax = lanes_max<32>(amax);
  if (threadIdx.x % 32 == 0) warp_max[threadIdx.x / 32] = amax;
  __syncthreads();
  for (int warp = 0; warp < THREADS / 32; ++warp) amax = fmaxf(amax, warp_max[warp]);

  const float scale = Quant::scale_for(amax);
  for_each_row([&](const auto& index, const auto& values, float) {
    Quant::store_share(row_at(p.values, index), block, values, scale);
  });
  if (threadIdx.x == 0) row_at(p.scales, square)[block * p.scale_stride] = Quant::encode(scale);
}
