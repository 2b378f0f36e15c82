// RotaryAppend: RMSNorm of each query and key head, the rotation, and the append to the cache, in one pass.
//
// A head belongs to LANES lanes of one warp, so that its sum of squares takes a few shuffles. It is cut into units of
// two vectors: first the rotors of rope.cuh, then what does not rotate. A token's threads also share out its values.
//
// Compiled in, beside the constants of rope.cuh and cache.cuh:
//   QUERY_HEADS, ROTARY_OFFSET
//   QUERY_NORM, KEY_NORM, Weight, WEIGHT_WIDTH   which heads are normalised, and the weights' type and alignment
//   ROUND_ONCE                                   the norm's result is rotated unrounded; all heads have to have a norm
//   LANES                                        a power of two, at most 32
//   THREADS, LONG_HEADS                          the block size, and the heads per thread of rotary_append_long
#include "cache/cache.cuh"
#include "rotary/rope.cuh"

struct Params {
  View<Data, 2> query, key;  // [token, head]
  View<const Data, 2> value;
  const Weight *query_weight, *key_weight;
  Rope rope;
  Caches caches;
  i64 tokens;
  float epsilon;
  Pdl pdl;
};

static_assert(!ROUND_ONCE || (QUERY_NORM && KEY_NORM));
constexpr int HEADS = QUERY_HEADS + KEY_HEADS;
constexpr int ROTORS = Rotor<VEC>::PER_HEAD;
constexpr int UNITS = ceil_div(HEAD_SIZE / VEC, 2), LANE_UNITS = ceil_div(UNITS, LANES);

// Where a vector of a unit starts within the head, or -1 if the head ends before it.
__device__ inline int start_of(int unit, int side) {
  if (UNITS == ROTORS && UNITS % LANES == 0) return Rotor<VEC>::start(unit, side);  // the usual case, without branches
  if (unit < ROTORS) return ROTARY_OFFSET + Rotor<VEC>::start(unit, side);
  const int unrotated = (2 * (unit - ROTORS) + side) * VEC;
  return unrotated >= HEAD_SIZE - ROTARY_DIM ? -1 : unrotated < ROTARY_OFFSET ? unrotated : unrotated + ROTARY_DIM;
}

// One lane's part of a head, or of a norm's weights. Zeros where the head has nothing.
template <class T> struct Part {
  Vec<T, VEC> units[LANE_UNITS][2] = {};

  // Calls visit(vector, its start) for each vector that the head has.
  template <class Visit> __device__ void for_each(Visit visit) {
#pragma unroll
    for (int u = 0; u < LANE_UNITS; ++u)
#pragma unroll
      for (int side = 0; side < 2; ++side)
        if (const int start = start_of(threadIdx.x % LANES + u * LANES, side); start >= 0) visit(units[u][side], start);
  }

  template <int WIDTH> __device__ void read(const T* head) {
    for_each([&](auto& vector, int start) { vector = load<VEC, WIDTH>(head + start); });
  }
};

// The reciprocal of a head's root mean square. The whole warp has to call it, also for heads that are left alone.
__device__ inline Real norm_gain(Part<Data>& head, float epsilon) {
  Real squares = 0;
  head.for_each([&](auto& vector, int) {
    const Vec<Real, VEC> x = widen<Real>(vector);
    for (int i = 0; i < VEC; ++i) squares += x[i] * x[i];
  });
  squares = reduce_lanes<LANES>(squares, [](Real a, Real b) { return a + b; });
  const Real mean = squares * (Real(1) / HEAD_SIZE) + epsilon;
  return is_same<Real, float> ? rsqrtf(mean) : rsqrt(double(mean));
}

__device__ inline Vec<Real, VEC> normalized(const Vec<Data, VEC>& vector, const Vec<Weight, VEC>& weight, Real gain) {
  Vec<Real, VEC> x = widen<Real>(vector);
  const Vec<Real, VEC> w = widen<Real>(weight);
  for (int i = 0; i < VEC; ++i) x[i] = multiply(x[i] * gain, w[i]);
  return x;
}

__device__ inline void normalize(Part<Data>& head, const Part<Weight>& weight, float epsilon, bool wanted) {
  const Real gain = norm_gain(head, epsilon);
  if (!wanted) return;
#pragma unroll
  for (int u = 0; u < LANE_UNITS; ++u)
#pragma unroll
    for (int side = 0; side < 2; ++side)
      head.units[u][side] = narrow<Data>(normalized(head.units[u][side], weight.units[u][side], gain));
}

// A thread takes the same part of COUNT heads, which share one read of the table.
template <int COUNT> __device__ void process_heads(const Params& p) {
  constexpr int GROUPS = greater(ceil_div(HEADS, COUNT), 1), TOKEN_THREADS = GROUPS * LANES;
  constexpr int VALUE_STEPS = greater(ceil_div(VALUE_PIECES, TOKEN_THREADS), 1);
  const u64 thread = thread_index();
  const bool live = thread / TOKEN_THREADS < p.tokens;  // spare threads stay for the shuffles, and store nothing
  const u32 token = live ? thread / TOKEN_THREADS : 0;
  const int within_token = thread % TOKEN_THREADS, group = within_token / LANES;
  const Caches& caches = p.caches;

  // Key heads are numbered after query heads.
  const auto key_head = [&](int i) { return group + i * GROUPS - QUERY_HEADS; };
  const auto is_query = [&](int i) { return (i + 1) * GROUPS <= QUERY_HEADS || key_head(i) < 0; };
  const auto exists = [&](int i) { return (i + 1) * GROUPS <= HEADS || key_head(i) < KEY_HEADS; };
  const auto has_norm = [&](int i) { return is_query(i) ? QUERY_NORM : KEY_NORM; };
  const auto address = [&](int i) {
    return is_query(i) ? p.query.row(token, group + i * GROUPS) : p.key.row(token, key_head(i));
  };
  const auto for_each_value = [&](auto visit) {
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; ++step)
      if (const int piece = within_token + step * TOKEN_THREADS; piece < VALUE_PIECES)
        visit(step, Piece<VALUE_SIZE, VALUE_VEC>(piece));
  };
  begin_kernel(p.pdl);

  // Everything that does not depend on the position goes out at once.
  const Position position = p.rope.position(0, token);
  const i64 slot = caches.slots.of(token);
  Part<Data> heads[COUNT];
  Part<Weight> weights[COUNT];
  Vec<Data, VALUE_VEC> values[VALUE_STEPS];
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (exists(i)) heads[i].template read<VEC>(address(i));
  for_each_value([&](int step, auto v) { values[step] = load<VALUE_VEC>(p.value.row(token, v.head) + v.element); });
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (has_norm(i)) weights[i].template read<WEIGHT_WIDTH>(is_query(i) ? p.query_weight : p.key_weight);
  const float key_scale = caches.keys.scale(), value_scale = caches.values.scale();

  const bool reports = live && within_token == 0;
  const bool valid = live & p.rope.accepts(position, token, reports) & caches.slots.accepts(slot, token, reports) &
                     caches.keys.accepts(key_scale, reports) & caches.values.accepts(value_scale, reports);
  Real gains[COUNT];
#pragma unroll
  for (int u = 0; u < LANE_UNITS; ++u) {
    // The table is read before the norm, so that the trip to memory and the arithmetic overlap.
    const int unit = threadIdx.x % LANES + u * LANES;
    Rotor<VEC> rotor;
    if (unit < ROTORS) rotor = Rotor<VEC>(p.rope, valid ? position : Position{}, unit);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      Vec<Data, VEC> (&sides)[2] = heads[i].units[u];
      if constexpr (ROUND_ONCE) {
        if (u == 0) gains[i] = norm_gain(heads[i], p.epsilon);
        Vec<Real, VEC> x = normalized(sides[0], weights[i].units[u][0], gains[i]);
        Vec<Real, VEC> y = normalized(sides[1], weights[i].units[u][1], gains[i]);
        if (unit < ROTORS) rotor.rotate(x, y);
        sides[0] = narrow<Data>(x);
        sides[1] = narrow<Data>(y);
      } else {
        if (u == 0 && (QUERY_NORM || KEY_NORM)) normalize(heads[i], weights[i], p.epsilon, has_norm(i));
        if (unit < ROTORS) rotor.rotate(sides);
      }
    }
  }
  if (!valid) return;

#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (!exists(i)) continue;
    heads[i].for_each([&](const auto& vector, int start) {
      store(address(i) + start, vector);
      if (!is_query(i) && slot >= 0) caches.keys.put(slot, key_head(i), start, vector, key_scale);
    });
  }
  if (slot >= 0)
    for_each_value([&](int step, auto v) { caches.values.put(slot, v.head, v.element, values[step], value_scale); });
}

// Two kernels in one module, for the reason given in rotary.cu.
extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) rotary_append_short(const __grid_constant__ Params p) {
  process_heads<1>(p);
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK_ON_BLACKWELL)
    rotary_append_long(const __grid_constant__ Params p) {
  process_heads<LONG_HEADS>(p);
}
