// A linear layer for the few tokens of a decode step, with the norm before it, and the residual or the gate after it.
//
//   y = rms_norm(x) @ weights.T + biases
//   out = y + residual, or gated(y's first half, y's second half)
//
// Its time is that of reading the weights, so all that matters is to keep device memory busy. Each block takes an equal
// run of the outputs, in tiles of 16 rows of weights. Its warps share a tile's columns out, and each streams its own
// through a ring in shared memory, which runs on from one tile to the next. A block takes half of a multiprocessor at
// most. So the next kernel's block fits beside it, and fills its ring while the memory would otherwise idle between the
// two.
//
// Compiled in, beside the constants of activation.cuh:
//   Data           Half or BFloat16
//   AXES, WIDTH    the axes of x before its last, and the length of that: a multiple of 8
//   NORM, GATED
//   TOKENS         8 or 16. More tokens take further blocks, which read the weights again
//   STEP, STAGES   the columns that a warp copies at a time, and how many such its ring holds
#include "include/axes.cuh"
#include "include/mma/warp.cuh"
#include "layer/activation.cuh"

// Up to three matrices give the outputs between them, since a model's weights for query, key and value lie apart.
struct Part {
  View<const Data, 1> weight;
  const Data* bias;
  i64 first_output, end_output;
};

struct Parts { Part first, second, third; };

struct Params {
  View<const Data, AXES> x, residual;
  View<Data, AXES> out;
  Parts parts;
  const Data* norm_weight;
  Axes<AXES> axes;
  i64 rows;
  int outputs, runs, weights_are_settled;
  float eps, weight_offset, limit;
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32, TILE_OUTPUTS = GATED ? 8 : 16;
constexpr int STEPS = ceil_div(WIDTH, WARPS * STEP), PIECES = STEP / 8;  // a piece has 16 bytes
// A warp holds its columns of x in 64 registers. If there are more, it reads them a segment at a time, for every tile.
constexpr int SEGMENTS = ceil_div(STEPS * STEP * TOKENS, 4096), SEGMENT_STEPS = ceil_div(STEPS, SEGMENTS);

struct Shared {
  Words ring[STAGES][WARPS][16][PIECES];
  float sums[2][WARPS][TOKENS][16];
  float squares[WARPS][TOKENS];
};

__device__ inline int column_of(int step, int piece) { return (step * WARPS + threadIdx.x / 32) * STEP + 8 * piece; }
__device__ inline bool exists(int column) { return WIDTH % (WARPS * STEP * SEGMENTS) == 0 || column < WIDTH; }

// Eight lanes read four pieces of two rows at once, which this puts into different banks.
__device__ inline int swizzled(int row, int piece) { return piece ^ row % 2 * 4; }

// The outputs from `first` on that 16 rows of one part give. A gated tile has 8 rows of the gate's, and then 8 of up's.
struct Tile {
  const Parts& parts;
  int first, end, count = 0;

  __device__ const Part& part(bool is_up = false) const {
    if (GATED) return is_up ? parts.second : parts.first;
    return first >= parts.third.first_output ? parts.third : first >= parts.second.first_output ? parts.second : parts.first;
  }

  __device__ int first_row() const { return GATED ? first : first - int(part().first_output); }

  // Goes on to the next tile, or to the first. After the last, the count is 0.
  __device__ void advance() {
    first += count;
    count = lesser(end - first, GATED ? 8 : lesser(int(part().end_output) - first, 16));
  }

  __device__ float bias(int row, bool is_up) const { return part(is_up).bias ? widen(part(is_up).bias[first_row() + row]) : 0; }
};

// Copies a warp's columns of the weights into its ring, in the order in which they are used.
struct Loader {
  static constexpr int ROWS_AT_ONCE = 32 / PIECES, COPIES = 16 / ROWS_AT_ONCE;
  Tile tile;
  int step = 0, stage = 0;
  const Data* rows[COPIES];

  __device__ void copy_next(Shared& shared) {
    const int lane = threadIdx.x % 32, piece = lane % PIECES, column = column_of(step, piece);
    const auto row_of = [&](int i) { return lane / PIECES + i * ROWS_AT_ONCE % TILE_OUTPUTS; };
    if (step == 0) {
      tile.advance();
#pragma unroll
      for (int i = 0; i < COPIES; ++i) rows[i] = tile.part(2 * i >= COPIES).weight.row(tile.first_row() + row_of(i));
    }
    // Rows that a tile lacks stay as they are, since they give only sums that nothing uses. Columns have to be zeros.
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int row = lane / PIECES + i * ROWS_AT_ONCE;
      Words* to = &shared.ring[stage][threadIdx.x / 32][row][swizzled(row, piece)];
      if (row_of(i) < tile.count) copy_async<16, true>(to, rows[i] + (exists(column) ? column : 0), exists(column));
    }
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    step = step + 1 == STEPS ? 0 : step + 1;
  }
};

// A warp's columns of a segment of x. Each four lanes have one token of every eight.
struct Inputs {
  const Data* tokens[TOKENS / 8];  // null past the last
  Words pieces[SEGMENT_STEPS][PIECES / 4][TOKENS / 8];
  float scales[TOKENS / 8];

  // Calls visit(piece, which eight tokens, column).
  template <class Visit> __device__ void for_each(int segment, Visit visit) {
#pragma unroll
    for (int step = 0; step < SEGMENT_STEPS; ++step)
#pragma unroll
      for (int i = 0; i < PIECES / 4; ++i)
#pragma unroll
        for (int n = 0; n < TOKENS / 8; ++n)
          visit(pieces[step][i][n], n, column_of(segment * SEGMENT_STEPS + step, threadIdx.x % 4 + 4 * i));
  }

  __device__ void read(int segment) {
    for_each(segment, [&](Words& piece, int n, int column) {
      piece = tokens[n] && exists(column) ? load<4>(reinterpret_cast<const u32*>(tokens[n] + column)) : Words{};
    });
  }

  // Leaves the last segment read. The sums of squares are the diagonal of x x^T.
  __device__ void find_scales(float (&of_warp)[WARPS][TOKENS], float eps) {
    float products[TOKENS / 8][4] = {};
#pragma unroll 1
    for (int segment = 0; segment < SEGMENTS; ++segment) {
      read(segment);
      for_each(segment, [&](Words& x, int n, int) {
        for (int j = 0; j < 4; j += 2) multiply_add<Data>(products[n], {x[j], 0, x[j + 1], 0}, x[j], x[j + 1]);
      });
    }
    const int token = threadIdx.x % 32 / 4;
    for (int n = 0; n < TOKENS / 8; ++n)
      if (threadIdx.x % 4 == token / 2) of_warp[threadIdx.x / 32][8 * n + token] = token % 2 ? products[n][1] : products[n][0];
    __syncthreads();
    for (int n = 0; n < TOKENS / 8; ++n) {
      float sum = 0;
      for (int warp = 0; warp < WARPS; ++warp) sum += of_warp[warp][8 * n + token];
      scales[n] = rsqrtf(sum * (1.0f / WIDTH) + eps);
    }
  }

  __device__ void normalize(int segment, const Data* weight, float offset) {
    for_each(segment, [&](Words& piece, int n, int column) {
      if (!exists(column)) return;
      const Vec<float, 8> gains = widen<float>(load<8>(weight + column));
      Vec<float, 8> x = widen<float>(bit_cast<Vec<Data, 8>>(piece));
      for (int j = 0; j < 8; ++j) x[j] = x[j] * scales[n] * (offset + gains[j]);
      piece = bit_cast<Words>(narrow<Data>(x));
    });
  }
};

// A warp's part of the sums of a tile. Each stage of the ring is filled again as soon as it has been read.
template <class Prepare>
__device__ __forceinline__ void multiply_tile(float (&sums)[TOKENS / 8][4], Shared& shared, Loader& loader, Inputs& x,
                                              Prepare prepare) {
  const int row = threadIdx.x % 32 / 4;
#pragma unroll 1
  for (int segment = 0; segment < SEGMENTS; ++segment) {
    if (SEGMENTS > 1) prepare(segment);
#pragma unroll
    for (int step = 0; step < SEGMENT_STEPS; ++step) {
      if (STEPS % SEGMENTS != 0 && segment * SEGMENT_STEPS + step >= STEPS) break;
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const auto& weights = shared.ring[loader.stage][threadIdx.x / 32];
#pragma unroll
      for (int i = 0; i < PIECES / 4; ++i) {
        const int piece = swizzled(row, threadIdx.x % 4 + 4 * i);
        const Words upper = load<4>(weights[row][piece].element), lower = load<4>(weights[row + 8][piece].element);
        // mma expects other columns in each lane, but a sum takes its terms in any order that both operands share.
        for (int n = 0; n < TOKENS / 8; ++n) {
          const Words& b = x.pieces[step][i][n];
          for (int j = 0; j < 4; j += 2)
            multiply_add<Data>(sums[n], {upper[j], lower[j], upper[j + 1], lower[j + 1]}, b[j], b[j + 1]);
        }
      }
      __syncwarp();
      loader.copy_next(shared);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) decode_linear(const __grid_constant__ Params p) {
  p.pdl.release_before_wait();
  Shared& shared = as_lane_varying(dynamic_shared<Shared>());
  const int lane = threadIdx.x % 32, run = u32(block_index()) % p.runs;
  const i64 first_token = i64(u32(block_index()) / p.runs) * TOKENS;
  const int each = p.outputs / p.runs, spare = p.outputs % p.runs;
  const int start = run * each + lesser(run, spare), end = start + each + (run < spare);

  Inputs x;
  for (int n = 0; n < TOKENS / 8; ++n) {
    const i64 token = first_token + 8 * n + lane / 4;
    x.tokens[n] = token < p.rows ? row_at(p.x, p.axes.index_of(token)) : nullptr;
  }
  // After the products, a thread has one token's result of one row of the tile.
  const int own_row = threadIdx.x % 16, own_token = threadIdx.x / 16;
  const bool has_token = own_token < TOKENS && first_token + own_token < p.rows;
  const Vec<u32, AXES> index = p.axes.index_of(has_token ? first_token + own_token : 0);
  const Data* residual = p.residual.data ? row_at(p.residual, index) : nullptr;
  Data* out = row_at(p.out, index);

#pragma unroll
  for (int line = 0; NORM && line < WIDTH / 64; line += THREADS)
    if (line + threadIdx.x < WIDTH / 64) prefetch(p.norm_weight + 64 * (line + threadIdx.x));
  if (!p.weights_are_settled) wait_for_previous_kernel();
  Tile tile{p.parts, start, end};
  Loader loader{tile};
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) loader.copy_next(shared);
  p.pdl.wait_and_release();

  const auto prepare = [&](int segment) {
    if (SEGMENTS > 1 || !NORM) x.read(segment);
    if (NORM) x.normalize(segment, p.norm_weight, p.weight_offset);
  };
  if (NORM) x.find_scales(shared.squares, p.eps);
  if (SEGMENTS == 1) prepare(0);

  for (int turn = 0; tile.advance(), tile.count; turn ^= 1) {
    const bool stores = has_token && own_row < tile.count;
    const int output = tile.first + own_row;
    const float bias = stores ? tile.bias(own_row, false) : 0;
    const float other = !stores ? 0 : GATED ? tile.bias(own_row, true) : residual ? widen(residual[output]) : 0;

    float sums[TOKENS / 8][4] = {};
    multiply_tile(sums, shared, loader, x, prepare);
    auto& of_warp = shared.sums[turn];  // two sets, so that one barrier to a tile will do
    for (int n = 0; n < TOKENS / 8; ++n)
      for (int j = 0; j < 4; ++j) of_warp[threadIdx.x / 32][8 * n + lane % 4 * 2 + j % 2][lane / 4 + j / 2 * 8] = sums[n][j];
    __syncthreads();
    if (!stores) continue;
    float value = 0, up = 0;
    for (int warp = 0; warp < WARPS; ++warp) {
      value += of_warp[warp][own_token][own_row];
      if (GATED) up += of_warp[warp][own_token][own_row + 8];
    }
    out[output] = narrow<Data>(GATED ? gated(value + bias, up + other, p.limit) : value + bias + other, 0.0f)[0];
  }
}
