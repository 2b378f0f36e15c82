// The rotation that transformers models write out, whose cosines and sines already have a row for each token.
//
//   for batch, token, head, pair:
//     x, y = x * cos_x - y * sin_x, y * cos_y + x * sin_y
//
// Models differ in where the two members of a pair lie: in the input, in the result, and in the cosines and sines. Most
// hold each angle twice. Both copies are read, so that the result is the model's whatever they hold.
// The backward pass is the transpose, in which each sine is negated and takes the other's place.
//
// Compiled in:
//   Data, Table              element types
//   SOURCE, TARGET, ANGLES   a Pairing each
//   TRANSPOSED
//   QUERY_HEADS, KEY_HEADS, HEAD_SIZE
//   PAIRS                    of a head. The elements after them are copied
//   VEC, TABLE_VEC           elements per access. A thread takes VEC pairs
#include "include/axes.cuh"
#include "include/numbers.cuh"

struct Params {
  View<const Data, 3> query, key;  // [batch, token, head]
  View<Data, 3> query_out, key_out;
  View<const Table, 2> cos, sin;  // [batch, token]
  Axes<2> axes;
  i64 tokens;
  Pdl pdl;
};

enum Pairing { HALVES, NEIGHBOURS, SHARED };  // pair i is at (i, i + PAIRS), at (2i, 2i + 1), or at (i, i)

struct Pairs { Vec<float, VEC> x, y; };

template <int PAIRING, int WIDTH, class T> __device__ Pairs load_pairs(const T* row, int first) {
  if constexpr (PAIRING == NEIGHBOURS) {
    const Vec<float, 2 * VEC> both = widen<float>(load<2 * VEC, WIDTH>(row + 2 * first));
    Pairs pairs;
    for (int i = 0; i < VEC; ++i) pairs.x[i] = both[2 * i], pairs.y[i] = both[2 * i + 1];
    return pairs;
  } else {
    const int second = PAIRING == HALVES ? first + PAIRS : first;
    return {widen<float>(load<VEC, WIDTH>(row + first)), widen<float>(load<VEC, WIDTH>(row + second))};
  }
}

__device__ inline void store_pairs(Data* row, int first, const Pairs& pairs) {
  if (TARGET == NEIGHBOURS) {
    Vec<float, 2 * VEC> both;
    for (int i = 0; i < VEC; ++i) both[2 * i] = pairs.x[i], both[2 * i + 1] = pairs.y[i];
    store<VEC>(row + 2 * first, narrow<Data>(both));
  } else {
    store(row + first, narrow<Data>(pairs.x));
    store(row + first + PAIRS, narrow<Data>(pairs.y));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) rotary_by_token(const __grid_constant__ Params p) {
  constexpr int LANES = PAIRS / VEC, PER_TOKEN = LANES * (QUERY_HEADS + KEY_HEADS);
  const u64 thread = thread_index();
  if (i64(thread / PER_TOKEN) >= p.tokens) return;
  const Vec<u32, 2> index = p.axes.index_of(thread / PER_TOKEN);
  const int first = thread % PER_TOKEN % LANES * VEC, head = thread % PER_TOKEN / LANES;
  const auto head_of = [&](const auto& query, const auto& key) {
    return head < QUERY_HEADS ? query.row(index[0], index[1], head) : key.row(index[0], index[1], head - QUERY_HEADS);
  };
  const Data* from = head_of(p.query, p.key);
  Data* to = head_of(p.query_out, p.key_out);
  begin_kernel(p.pdl);

  const Pairs in = load_pairs<SOURCE, VEC>(from, first);
  const Pairs cos = load_pairs<ANGLES, TABLE_VEC>(row_at(p.cos, index), first);
  const Pairs sin = load_pairs<ANGLES, TABLE_VEC>(row_at(p.sin, index), first);
  Pairs out;
#pragma unroll
  for (int i = 0; i < VEC; ++i) {
    out.x[i] = multiply(in.x[i], cos.x[i]) - multiply(in.y[i], TRANSPOSED ? -sin.y[i] : sin.x[i]);
    out.y[i] = multiply(in.y[i], cos.y[i]) + multiply(in.x[i], TRANSPOSED ? -sin.x[i] : sin.y[i]);
  }
  store_pairs(to, first, out);
  for (int i = 2 * PAIRS + first; i < HEAD_SIZE; i += PAIRS) store(to + i, load<VEC>(from + i));
}
