// Fp8Einsum for every GPU from sm_75 on: FP8 widens to float16, which holds it exactly, for the mma instruction.
//
// A dot product does not care about the order of its terms. So instead of gathering the elements that mma's layout
// names, a lane takes 16 consecutive bytes of a row of `a`, and the same 16 of a row of `w`.
//
// Compiled in, beside the constants of einsum.cuh:
//   THREADS         256
//   COLUMN_SCALES   whether each row of `w` has scales of its own. If not, 128 rows share them.
#include "fp8/einsum.cuh"

struct Params {
  View<const Fp8, 2> a, w;  // [group, token], [group, column]
  Einsum einsum;
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32;

__device__ inline float scale_of_sums(float a_scale, float w_scale) {
  const float product = multiply_subnormal(a_scale, w_scale);
  return FP8_GAIN == 1 ? product : multiply_subnormal(product, FP8_GAIN * FP8_GAIN);
}

// Both are kept as words. The compiler would take an array of bytes apart and put it together again in every loop.
using Codes = Vec<u32, 4>;   // 16 FP8
using Halves = Vec<u32, 4>;  // 8 float16

__device__ inline Codes load_codes(const Fp8* from) { return load<4>(reinterpret_cast<const u32*>(from)); }

__device__ inline Halves widen_half_of(const Codes& codes, int half) {
  const uint2 low = fp8x4_to_half4(codes[2 * half]), high = fp8x4_to_half4(codes[2 * half + 1]);
  return {low.x, low.y, high.x, high.y};
}

// A lane's two rows of `a`, 8 apart, as the left operands of two mma.
__device__ inline Vec<Halves, 2> interleave(const Halves& upper, const Halves& lower) {
  return {Halves{upper[0], lower[0], upper[1], lower[1]}, Halves{upper[2], lower[2], upper[3], lower[3]}};
}

// Adds 32 terms, 8 from each of four lanes, to each sum of a fragment. A lane supplies two rows and four columns.
__device__ inline void multiply_fragment(float* sums, const Vec<Halves, 2>& a, const Halves (&w)[4]) {
#pragma unroll
  for (int k = 0; k < 2; ++k)
#pragma unroll
    for (int j = 0; j < 4; ++j) mma_16x8x16(sums + 4 * j, a[k].element, {w[j][2 * k], w[j][2 * k + 1]});
}

// total += scale * sums, where the 16 lanes from `first_lane` on have the scales of the fragment's rows.
__device__ inline void add_fragment(float* total, const float* sums, float scale, int first_lane) {
  const int upper = first_lane + threadIdx.x % 32 / 4;
  add_scaled<FRAGMENT>(total, sums, __shfl_sync(FULL_WARP, scale, upper), __shfl_sync(FULL_WARP, scale, upper + 8));
}

// The same with COLUMN_SCALES, where lane c also has the scale of the fragment's column c.
__device__ inline void add_fragment(float* total, const float* sums, float a_scale, float w_scale, int first_lane) {
  const int lane = threadIdx.x % 32, upper = first_lane + lane / 4;
  const float of_rows[2] = {__shfl_sync(FULL_WARP, a_scale, upper), __shfl_sync(FULL_WARP, a_scale, upper + 8)};
#pragma unroll
  for (int j = 0; j < 4; ++j)
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const float of_column = __shfl_sync(FULL_WARP, w_scale, 8 * j + 2 * (lane % 4) + next);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = 4 * j + 2 * half + next;
        total[i] = fma_subnormal(scale_of_sums(of_rows[half], of_column), sums[i], total[i]);
      }
    }
}

// The corner of a thread block's part of the result. Rows and columns past the end read the last one instead.
template <int ROWS, int COLUMNS> struct Tile {
  const Params& p;
  u32 top;
  int left;
  i64 group;

  __device__ Tile(const Params& p) : p(p) {
    const i64 across = ceil_div<i64>(p.einsum.columns, COLUMNS), down = ceil_div<i64>(p.einsum.tokens, ROWS);
    left = block_index() % across * COLUMNS;
    top = block_index() / across % down * ROWS;
    group = block_index() / across / down;
  }

  __device__ u32 token(int row) const { return lesser<u32>(top + row, p.einsum.tokens - 1); }
  __device__ i64 column(int row) const { return lesser<i64>(left + row, p.einsum.columns - 1); }
  __device__ const Fp8* a(int row) const { return p.a.row(group, token(row)); }
  __device__ const Fp8* w(int row) const { return p.w.row(group, column(row)); }
  __device__ ScaleRow<AFormat> a_scales(int row) const { return p.einsum.a_scales.row(group, token(row)); }
  __device__ ScaleRow<WFormat> w_scales(int row) const {
    return p.einsum.w_scales.row(group, COLUMN_SCALES ? column(row) : left / BLOCK);
  }
};

// For few tokens, where the time goes into reading the weights. Each weight is used once, so it goes straight to
// registers. A thread block makes one fragment, and its warps take the blocks of the sum in turn.
extern "C" __global__ void __launch_bounds__(THREADS, 2) einsum_streaming(const __grid_constant__ Params p) {
  __shared__ float warp_totals[WARPS][FRAGMENT][32];
  const Tile<16, 32> tile(p);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = lane / 4;
  wait_for_previous_kernel();
  if (tile.group >= p.einsum.groups) return;

  float total[FRAGMENT] = {};
  for (int block = warp; block < p.einsum.k_tiles; block += WARPS) {
    Codes a[2][2], w[2][4];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int k = block * BLOCK + step * 64 + lane % 4 * 16;
      for (int j = 0; j < 4; ++j) w[step][j] = load_codes(tile.w(row + 8 * j) + k);
      for (int i = 0; i < 2; ++i) a[step][i] = load_codes(tile.a(row + 8 * i) + k);
    }
    const float a_scale = tile.a_scales(lane % 16)[block], w_scale = tile.w_scales(lane)[block];
    const float scale = scale_of_sums(a_scale, w_scale);

    float sums[FRAGMENT] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int step = i / 2, half = i % 2;
      Halves columns[4];
      for (int j = 0; j < 4; ++j) columns[j] = widen_half_of(w[step][j], half);
      multiply_fragment(sums, interleave(widen_half_of(a[step][0], half), widen_half_of(a[step][1], half)), columns);
    }
    if constexpr (COLUMN_SCALES) add_fragment(total, sums, a_scale, w_scale, 0);
    else add_fragment(total, sums, scale, 0);
  }

#pragma unroll
  for (int i = 0; i < FRAGMENT; ++i) warp_totals[warp][i][lane] = total[i];
  __syncthreads();
  if (warp > 0) return;
  for (int other = 1; other < WARPS; ++other)
#pragma unroll
    for (int i = 0; i < FRAGMENT; ++i) total[i] += warp_totals[other][i][lane];
  store_fragment(p.einsum, tile.group, tile.top, tile.left, total);
}

// 64 terms of a tile's rows and columns in shared memory, whose bandwidth is what limits the tiled kernel. Four warps
// read each row of `a`, so that is widened once, on its way in. Only two read each row of `w`, which stays narrow.
struct Panel {
  uint4 a[128][8];  // interleaved: rows r and r + 8 hold the two mma operands that those rows make together
  uint4 w[128][4];

  // Odd rows have their halves swapped, which avoids bank conflicts.
  __device__ uint4& a_at(int row, int half) { return a[row][(half ^ row % 2) * 4 + threadIdx.x % 4]; }
  __device__ uint4& w_at(int row) { return w[row][threadIdx.x % 4]; }
};

__device__ inline Vec<u32, 4> words_of(const uint4& piece) { return load<4>(&piece.x); }

// For many tokens. A thread block makes 128 x 128 results, a warp 64 x 32 of them. While one panel is multiplied, the
// operands of the next are on their way to registers, and are then written to the other.
extern "C" __global__ void __launch_bounds__(THREADS) einsum_tiled(const __grid_constant__ Params p) {
  Panel (&panels)[2] = dynamic_shared<Panel[2]>();
  const Tile<128, 128> tile(p);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_top = warp / 4 * 64, warp_left = warp % 4 * 32, fetched_row = 16 * warp + lane / 4;
  wait_for_previous_kernel();
  if (tile.group >= p.einsum.groups) return;

  const Fp8* sources[4] = {tile.a(fetched_row), tile.a(fetched_row + 8), tile.w(fetched_row), tile.w(fetched_row + 8)};
  const ScaleRow<AFormat> a_rows[2] = {tile.a_scales(warp_top + lane), tile.a_scales(warp_top + 32 + lane)};
  const ScaleRow<WFormat> w_row = tile.w_scales(warp_left + lane);
  Codes fetched[4];
  const auto fetch = [&](int step) {
    for (int i = 0; i < 4; ++i) fetched[i] = load_codes(sources[i] + step * 64 + lane % 4 * 16);
  };
  const auto publish = [&](Panel& panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Vec<Halves, 2> a = interleave(widen_half_of(fetched[0], half), widen_half_of(fetched[1], half));
      for (int i = 0; i < 2; ++i) panel.a_at(fetched_row + 8 * i, half) = bit_cast<uint4>(a[i]);
    }
    for (int i = 0; i < 2; ++i) panel.w_at(fetched_row + 8 * i) = bit_cast<uint4>(fetched[2 + i]);
  };

  float total[4][FRAGMENT] = {};
  const int k_tiles = p.einsum.k_tiles;
  fetch(0);
  publish(panels[0]);
  fetch(1);
  __syncthreads();
  for (int block = 0; block < k_tiles; ++block) {
    const float w_scale = w_row[block], a_scales[2] = {a_rows[0][block], a_rows[1][block]};
    float sums[4][FRAGMENT] = {};
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      Panel& panel = panels[step];
      Codes w[4];
      for (int j = 0; j < 4; ++j) w[j] = words_of(panel.w_at(warp_left + 8 * j + lane / 4));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Halves columns[4];
        for (int j = 0; j < 4; ++j) columns[j] = widen_half_of(w[j], half);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = warp_top + 16 * i + lane / 4;
          multiply_fragment(sums[i], {words_of(panel.a_at(row, half)), words_of(panel.a_at(row + 8, half))}, columns);
        }
      }
      publish(panels[1 - step]);
      fetch(lesser(2 * block + step + 2, 2 * k_tiles - 1));
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (COLUMN_SCALES) add_fragment(total[i], sums[i], a_scales[i / 2], w_scale, i % 2 * 16);
      else add_fragment(total[i], sums[i], scale_of_sums(a_scales[i / 2], w_scale), i % 2 * 16);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_fragment(p.einsum, tile.group, tile.top + warp_top + 16 * i, tile.left + warp_left, total[i]);
}
