// Rotary embedding in registers: from a token to its position, its angles, and the rotated pairs.
//
// Compiled in:
//   Data, Table            the element types of the heads and of the table
//   ROTARY_DIM             how many elements of a head rotate
//   TABLE_WIDTH            the table's alignment, in elements
//   NEOX, INVERSE, EAGER   the pairing, the direction, and whether each step rounds to Data
//   MROPE_T, MROPE_H, MROPE_W, MROPE_INTERLEAVED   the pairs that follow each of three positions; all 0 without mrope
#pragma once
#include "include/numbers.cuh"

using Real = Arithmetic<Data>::Type;

constexpr int PAIRS = ROTARY_DIM / 2;
constexpr int POSITION_AXES = MROPE_T + MROPE_H + MROPE_W > 0 ? 3 : 1;

using Position = Vec<i64, POSITION_AXES>;

template <int N> struct Angles { Vec<Real, N> cos, sin; };

// The table row of a pair. Selects, because indexing `position` at run time would move it out of registers.
template <int AXES> __device__ i64 row_of_pair(const Vec<i64, AXES>& position, int pair) {
  const bool height = MROPE_INTERLEAVED ? pair % 3 == 1 && pair < 3 * MROPE_H : pair >= MROPE_T;
  const bool width = MROPE_INTERLEAVED ? pair % 3 == 2 && pair < 3 * MROPE_W : pair >= MROPE_T + MROPE_H;
  return width ? position[2] : height ? position[1] : position[0];
}

struct Rope {
  Indices<3> positions;  // [axis, batch, token]
  View<const Table, 1> cos, sin;
  i64 rows;
  Fault bad_position;

  __device__ Position position(i64 batch, i64 token) const {
    Position result;
#pragma unroll
    for (int axis = 0; axis < POSITION_AXES; ++axis) result[axis] = positions(axis, batch, token);
    return result;
  }

  // Whether the table has this position. Of a token's threads, the one that `reports` records it if not.
  __device__ bool accepts(const Position& position, i64 token, bool reports) const {
#pragma unroll
    for (int axis = 0; axis < POSITION_AXES; ++axis) {
      if (PAIRS == 0 || in_range(position[axis], rows)) continue;
      if (reports) bad_position.report(token, position[axis]);
      return false;
    }
    return true;
  }

  // The angles of the N pairs from `first` on.
  template <int N> __device__ Angles<N> angles(const Position& position, int first) const {
    Vec<Table, N> cosines, sines;
    if constexpr (POSITION_AXES == 1) {
      cosines = load<N, TABLE_WIDTH>(cos.row(position[0]) + first);
      sines = load<N, TABLE_WIDTH>(sin.row(position[0]) + first);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const i64 row = row_of_pair(position, first + i);
        cosines[i] = cos.row(row)[first + i];
        sines[i] = sin.row(row)[first + i];
      }
    }
    return {widen<Real>(cosines), widen<Real>(sines)};
  }
};

__device__ inline void rotate_pair(Real& x, Real& y, Real cos, Real sin) {
  const auto step = [](Real value) { return EAGER ? round_to<Data>(value) : value; };
  cos = step(cos);
  sin = step(INVERSE ? -sin : sin);
  const Real new_x = step(multiply(x, cos)) - step(multiply(y, sin));
  y = step(multiply(y, cos)) + step(multiply(x, sin));
  x = new_x;
}

// Rotates N pairs of neighbours.
template <int N> __device__ void rotate_interleaved(Real* values, const Angles<N>& angles) {
#pragma unroll
  for (int i = 0; i < N; ++i) rotate_pair(values[2 * i], values[2 * i + 1], angles.cos[i], angles.sin[i]);
}

// One thread's share of a head's rotation: VEC elements from each half of the rotated part. In the neox pairing the two
// vectors pair up with each other, and in the interleaved one each holds whole pairs. Both so get the same coalesced
// accesses, and no thread needs another's data. Single elements (VEC = 1) are always the two of one pair.
template <int VEC> struct Rotor {
  static constexpr int PER_HEAD = PAIRS / VEC;
  static constexpr bool ACROSS = NEOX || VEC == 1;

  Angles<ACROSS ? VEC : VEC / 2> angles[ACROSS ? 1 : 2];

  // Where vector `side` (0 or 1) of rotor `index` starts within the rotated part.
  __device__ static int start(int index, int side) {
    return !NEOX && VEC == 1 ? 2 * index + side : index * VEC + side * PAIRS;
  }

  Rotor() = default;
  __device__ Rotor(const Rope& rope, const Position& position, int index) {
    if constexpr (ACROSS) {
      angles[0] = rope.angles<VEC>(position, index * VEC);
    } else {
#pragma unroll
      for (int side = 0; side < 2; ++side) angles[side] = rope.angles<VEC / 2>(position, start(index, side) / 2);
    }
  }

  __device__ void rotate(Vec<Real, VEC>& x, Vec<Real, VEC>& y) const {
    if constexpr (ACROSS) {
#pragma unroll
      for (int i = 0; i < VEC; ++i) rotate_pair(x[i], y[i], angles[0].cos[i], angles[0].sin[i]);
    } else {
      rotate_interleaved(x.element, angles[0]);
      rotate_interleaved(y.element, angles[1]);
    }
  }

  __device__ void rotate(Vec<Data, VEC> (&sides)[2]) const {
    Vec<Real, VEC> x = widen<Real>(sides[0]), y = widen<Real>(sides[1]);
    rotate(x, y);
    sides[0] = narrow<Data>(x);
    sides[1] = narrow<Data>(y);
  }
};
