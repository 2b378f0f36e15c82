// A whole gated MLP for the few tokens of a decode step, in two kernels that read each weight once.
//
//   mlp_up:    hidden = gated(x @ gate.T, x @ up.T)
//   mlp_down:  out = hidden @ down.T
//
// A block multiplies 16 rows of weights by 8 tokens, which is one tile of mma. Its warps share the columns out, and
// load straight into the operands' registers. In mlp_up, 8 rows are the gate's and 8 are up's, so that one lane ends up
// with both inputs of an activation. More tokens take further blocks, which read the weights again.
//
// Compiled in, beside the constants of activation.cuh:
//   Data                     Half or BFloat16
//   AXES                     those of x before its last
//   WIDTH, INNER, OUT_WIDTH  the last axes of x, hidden and out: multiples of 32
#include "include/axes.cuh"
#include "layer/activation.cuh"

struct Params {
  View<const Data, AXES> x;
  View<const Data, 1> gate, up, down;
  View<Data, 1> hidden;
  View<Data, AXES> out;
  Axes<AXES> axes;
  i64 rows;
  float limit;
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32, TOKENS = 8;
constexpr int STEP = 32;  // columns: four lanes of 16 bytes
constexpr int DEPTH = 4;  // the steps whose loads are in flight at once

// Each group of four lanes names two rows of weights, and a token's inputs or null. A lane of the first warp gets four
// sums: of its first row with the tokens 2 * (lane % 4) and the next, and then of its second row with the same.
template <int COLUMNS>
__device__ Vec<float, 4> multiply_tile(const Data* first, const Data* second, const Data* inputs) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Vec<float, 4> sums = {};
  for (int start = warp * DEPTH * STEP; start < COLUMNS; start += WARPS * DEPTH * STEP) {
    Vec<u32, 4> a[DEPTH][2] = {}, b[DEPTH] = {};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const int column = start + i * STEP + lane % 4 * 8;
      if (COLUMNS % (DEPTH * STEP) != 0 && column >= COLUMNS) continue;
      a[i][0] = bit_cast<Vec<u32, 4>>(load<8>(first + column));
      a[i][1] = bit_cast<Vec<u32, 4>>(load<8>(second + column));
      if (inputs) b[i] = bit_cast<Vec<u32, 4>>(load<8>(inputs + column));
    }
    // mma expects other columns in each lane, but a sum takes its terms in any order that both operands share.
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      for (int j = 0; j < 4; j += 2)
        mma_16x8x16<is_same<Data, BFloat16>>(sums.element, {a[i][0][j], a[i][1][j], a[i][0][j + 1], a[i][1][j + 1]},
                                             {b[i][j], b[i][j + 1]});
  }

  __shared__ Vec<float, 4> of_warp[WARPS][32];
  of_warp[warp][lane] = sums;
  __syncthreads();
  for (int other = 1; warp == 0 && other < WARPS; ++other)
    for (int i = 0; i < 4; ++i) sums[i] += of_warp[other][lane][i];
  return sums;
}

// Calls visit(i, token) for the two tokens of which this thread has the sums, if it has any.
template <class Visit> __device__ void for_own_tokens(const Params& p, i64 first_token, Visit visit) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const i64 token = first_token + threadIdx.x % 4 * 2 + i;
    if (threadIdx.x < 32 && token < p.rows) visit(i, token);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) mlp_up(const __grid_constant__ Params p) {
  const int group = threadIdx.x % 32 / 4, row = block_index() % (INNER / 8) * 8 + group;
  const i64 first_token = block_index() / (INNER / 8) * TOKENS, token = first_token + group;
  const Data* inputs = token < p.rows ? row_at(p.x, p.axes.index_of(token)) : nullptr;
  wait_for_previous_kernel();  // the blocks run long, so the next kernel is not released
  const Vec<float, 4> sums = multiply_tile<WIDTH>(p.gate.row(row), p.up.row(row), inputs);
  for_own_tokens(p, first_token, [&](int i, i64 token) {
    p.hidden.row(token)[row] = narrow<Data>(gated(sums[i], sums[2 + i], p.limit), 0.0f)[0];
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) mlp_down(const __grid_constant__ Params p) {
  const int group = threadIdx.x % 32 / 4, row = block_index() % (OUT_WIDTH / 16) * 16 + group;
  const i64 first_token = block_index() / (OUT_WIDTH / 16) * TOKENS, token = first_token + group;
  const Data* inputs = token < p.rows ? p.hidden.row(token) : nullptr;
  wait_for_previous_kernel();
  const Vec<float, 4> sums = multiply_tile<INNER>(p.down.row(row), p.down.row(row + 8), inputs);
  for_own_tokens(p, first_token, [&](int i, i64 token) {
    Data* out = row_at(p.out, p.axes.index_of(token));
    const Vec<Data, 2> both = narrow<Data>(sums[i], sums[2 + i]);
    out[row] = both[0], out[row + 8] = both[1];
  });
}
