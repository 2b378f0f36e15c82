// A linear layer for the few tokens of a decode step, with the norm before it, and the residual or the gate after it.
//
//   y = rms_norm(x) @ weights.T + biases
//   out = y + residual, or gated(y's first half, y's second half)
//
// Its time is that of reading the weights, so all that matters is to keep device memory busy. Each block takes an equal
// run of the outputs, in tiles of 16 rows of weights. Its warps share a tile's columns out, and each streams its own
// through a ring in shared memory, which runs on from one tile to the next. A block takes about half of a
// multiprocessor. So the next kernel's block fits beside it, and fills its ring while the memory would otherwise idle
// between the two.
//
// Compiled in, beside the constants of activation.cuh:
//   Data           Half or BFloat16
//   AXES, WIDTH    the axes of x before its last, and the length of that: a multiple of 8
//   NORM, GATED    whether there is a norm, which needs all of x in registers, and an activation
//   CONTIGUOUS     whether the weights are contiguous, so that the distances between copies are constants
//   TOKENS         8 or 16. More tokens take further blocks, which read the weights again
//   STEP, STAGES   the columns that a warp copies at a time, and how many such copies its ring holds
#include "include/axes.cuh"
#include "include/mma/warp.cuh"
#include "layer/activation.cuh"

// Up to three matrices give the outputs between them, since a model's weights for query, key and value lie apart. Each
// has some of the blocks. The gate and up of a GATED call are the first two, and share all.
struct Part {
  View<const Data, 1> weight;
  const Data* bias;
  int first_output, outputs, first_block, blocks;
};

struct Parts { Part first, second, third; };

struct Params {
  View<const Data, AXES> x, residual;
  View<Data, AXES> out;
  Parts parts;
  const Data* norm_weight;
  Axes<AXES> axes;
  i64 rows;
  int blocks, weights_are_settled;
  float eps, weight_offset, limit;
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32, TILE_OUTPUTS = GATED ? 8 : 16;
constexpr int STEPS = ceil_div(WIDTH, WARPS * STEP), PIECES = STEP / 8;  // a piece has 16 bytes
// A warp holds its columns of x in registers. If they are too many, it reads them a segment at a time, for every tile.
constexpr int X_REGISTERS = STEPS * STEP * TOKENS / 64, SEGMENTS = NORM ? 1 : ceil_div(X_REGISTERS, 48);
constexpr int SEGMENT_STEPS = ceil_div(STEPS, SEGMENTS);

struct Shared {
  Words ring[STAGES][WARPS][16][PIECES];
  float sums[2][WARPS][TOKENS][16];
  float squares[WARPS][TOKENS];
};

__device__ inline int column_of(int step, int piece) { return (step * WARPS + threadIdx.x / 32) * STEP + 8 * piece; }
__device__ inline bool exists(int column) { return WIDTH % (WARPS * STEP * SEGMENTS) == 0 || column < WIDTH; }

// Eight lanes read four pieces of two rows at once, which this puts into different banks.
__device__ inline int swizzled(int row, int piece) { return piece ^ row % 2 * 4; }

// Copies a warp's columns of the weights into its ring, in the order in which they are used. A gated tile has 8 rows of
// the gate's, and then 8 of up's.
struct Loader {
  static constexpr int ROWS_AT_ONCE = 32 / PIECES;
  const Data* rows[2];  // this lane's first row in each half of a tile
  i64 strides[2];
  Words* target;        // where the first of them goes, in stage 0
  int rows_left, stage = 0;

  __device__ Loader(Shared& shared, const Part& part, const Part& up, int first, int count) {
    const int row = threadIdx.x % 32 / PIECES, column = column_of(0, threadIdx.x % PIECES);
    rows[0] = part.weight.row(first + row) + column;
    strides[0] = CONTIGUOUS ? WIDTH : part.weight.stride[0];
    rows[1] = up.weight.row(first + row + (GATED ? 0 : 8)) + column;
    strides[1] = CONTIGUOUS ? WIDTH : up.weight.stride[0];
    target = &shared.ring[0][threadIdx.x / 32][row][swizzled(row, threadIdx.x % PIECES)];
    rows_left = count - row;
  }

  // Rows that a tile lacks stay as they are, since they give only sums that nothing uses. Columns have to be zeros.
  __device__ void copy(int step) {
    const int piece = threadIdx.x % PIECES;
    const bool has_column = exists(column_of(step, piece));
    const int skip = has_column ? step * WARPS * STEP : -column_of(0, piece);
    Words* const to = target + stage * (sizeof(Shared::ring[0]) / sizeof(Words));
#pragma unroll
    for (int row = 0; row < 16; row += ROWS_AT_ONCE)
      if (row % TILE_OUTPUTS < rows_left)
        copy_async<16, true>(to + row * PIECES, rows[row / 8] + row % 8 * strides[row / 8] + skip, has_column);
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    if (step + 1 < STEPS) return;
    rows[0] += TILE_OUTPUTS * strides[0], rows[1] += TILE_OUTPUTS * strides[1], rows_left -= TILE_OUTPUTS;
  }
};

// A warp's columns of a segment of x. Each group of four lanes holds one token of every eight.
struct Inputs {
  const Data* tokens[TOKENS / 8];  // null past the last
  Words pieces[SEGMENT_STEPS][PIECES / 4][TOKENS / 8];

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

  __device__ void normalize(const Params& p, float (&of_warp)[WARPS][TOKENS]) {
    // There are no registers for the norm's weight, so this brings it into the L1 cache while x is on its way.
    if (16 * threadIdx.x < WIDTH) keep_alive(bit_cast<u32>(load<2>(p.norm_weight + 16 * threadIdx.x)));

    float products[TOKENS / 8][4] = {};  // the sums of squares are the diagonal of x x^T
    for_each(0, [&](Words& x, int n, int) {
      for (int j = 0; j < 4; j += 2) multiply_add<Data>(products[n], {x[j], 0, x[j + 1], 0}, x[j], x[j + 1]);
    });
    const int token = threadIdx.x % 32 / 4;
    for (int n = 0; n < TOKENS / 8 && threadIdx.x % 4 == token / 2; ++n)
      of_warp[threadIdx.x / 32][8 * n + token] = token % 2 ? products[n][1] : products[n][0];
    __syncthreads();

    float scales[TOKENS / 8] = {};
    for (int n = 0; n < TOKENS / 8; ++n) {
      for (int warp = 0; warp < WARPS; ++warp) scales[n] += of_warp[warp][8 * n + token];
      scales[n] = rsqrtf(scales[n] * (1.0f / WIDTH) + p.eps);
    }
    for_each(0, [&](Words& piece, int n, int column) {
      if (!exists(column)) return;
      const Vec<float, 8> gains = widen<float>(load<8>(p.norm_weight + column));
      Vec<float, 8> x = widen<float>(bit_cast<Vec<Data, 8>>(piece));
      for (int j = 0; j < 8; ++j) x[j] *= gains[j] * scales[n] + p.weight_offset * scales[n];
      piece = bit_cast<Words>(narrow<Data>(x));
    });
  }
};

// A warp's part of the sums of a tile. Each stage of the ring is filled again as soon as it has been read.
__device__ __forceinline__ void multiply_tile(float (&sums)[TOKENS / 8][4], Shared& shared, Loader& loader, Inputs& x) {
  const int row = threadIdx.x % 32 / 4;
#pragma unroll 1
  for (int segment = 0; segment < SEGMENTS; ++segment) {
    if (SEGMENTS > 1) x.read(segment);
#pragma unroll
    for (int within = 0; within < SEGMENT_STEPS; ++within) {
      const int step = segment * SEGMENT_STEPS + within;
      if (STEPS % SEGMENTS != 0 && step >= STEPS) break;
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const auto& weights = shared.ring[loader.stage][threadIdx.x / 32];
#pragma unroll
      for (int i = 0; i < PIECES / 4; ++i) {
        const int piece = swizzled(row, threadIdx.x % 4 + 4 * i);
        const Words upper = load<4>(weights[row][piece].element), lower = load<4>(weights[row + 8][piece].element);
        // mma expects other columns in each lane, but a sum takes its terms in any order that both operands share.
        for (int n = 0; n < TOKENS / 8; ++n) {
          const Words& b = x.pieces[within][i][n];
          for (int j = 0; j < 4; j += 2)
            multiply_add<Data>(sums[n], {upper[j], lower[j], upper[j + 1], lower[j + 1]}, b[j], b[j + 1]);
        }
      }
      __syncwarp();
      loader.copy(u32(step + STAGES) % STEPS);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) decode_linear(const __grid_constant__ Params p) {
  p.pdl.release_before_wait();
  Shared& shared = as_lane_varying(dynamic_shared<Shared>());
  const Parts& parts = p.parts;
  const int lane = threadIdx.x % 32, block = u32(block_index()) % p.blocks;
  const Part& part = block >= parts.third.first_block    ? parts.third
                     : block >= parts.second.first_block ? parts.second
                                                         : parts.first;
  const Part& up = GATED ? parts.second : part;
  const int place = block - part.first_block, each = part.outputs / part.blocks, spare = part.outputs % part.blocks;
  const int first = place * each + lesser(place, spare), count = each + (place < spare);

  if (!p.weights_are_settled) wait_for_previous_kernel();
  Loader loader(shared, part, up, first, count);
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) {
    // While earlier kernels run, a whole ring of requests would hold up the few loads that they are waiting for.
    if (p.weights_are_settled && p.pdl.release == Pdl::BEFORE_WAIT) wait_for_copies<1>();
    loader.copy(stage % STEPS);
  }

  const i64 first_token = i64(u32(block_index()) / p.blocks) * TOKENS;
  Inputs x;
  for (int n = 0; n < TOKENS / 8; ++n) {
    const i64 token = first_token + 8 * n + lane / 4;
    x.tokens[n] = token < p.rows ? row_at(p.x, p.axes.index_of(token)) : nullptr;
  }
  // After the products, a thread has one token's result of one row of the tile.
  const int own_row = threadIdx.x % 16, own_token = threadIdx.x / 16, own = first + own_row;
  const bool has_result = own_token < TOKENS && own_row < TILE_OUTPUTS && first_token + own_token < p.rows;
  const Vec<u32, AXES> index = p.axes.index_of(has_result ? first_token + own_token : 0);
  Data* out = row_at(p.out, index) + part.first_output + own;
  // What is added to it, and to up or else to it as well.
  const Data* terms[] = {part.bias ? part.bias + own : nullptr,
                         GATED             ? (up.bias ? up.bias + own : nullptr)
                         : p.residual.data ? row_at(p.residual, index) + part.first_output + own
                                           : nullptr};
  p.pdl.wait_and_release();

  if (SEGMENTS == 1) x.read(0);
  if constexpr (NORM) x.normalize(p, shared.squares);
  for (int done = 0; done < count; done += TILE_OUTPUTS) {
    const bool stores = has_result && done + own_row < count;
    const Data bias = stores && terms[0] ? terms[0][done] : Data{};
    const Data other = stores && terms[1] ? terms[1][done] : Data{};
    float sums[TOKENS / 8][4] = {};
    multiply_tile(sums, shared, loader, x);

    auto& of_warp = shared.sums[done / TILE_OUTPUTS % 2];  // two sets, so that a tile needs only one barrier
    for (int n = 0; n < TOKENS / 8; ++n)
      for (int j = 0; j < 4; ++j)
        of_warp[threadIdx.x / 32][8 * n + lane % 4 * 2 + j % 2][lane / 4 + j / 2 * 8] = sums[n][j];
    __syncthreads();
    if (!stores) continue;
    float value = widen(bias), rest = widen(other);
    for (int warp = 0; warp < WARPS; ++warp) {
      value += of_warp[warp][own_token][own_row];
      if (GATED) rest += of_warp[warp][own_token][own_row + 8];
    }
    out[done] = narrow<Data>(GATED ? gated(value, rest, p.limit) : value + rest, 0.0f)[0];
  }
}
