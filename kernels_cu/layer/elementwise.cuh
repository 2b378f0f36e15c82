// For kernels in which each thread takes one vector of one row, at the same place in all arrays.
//
// Compiled in:
//   Data          the element type
//   AXES, WIDTH   the axes before the last, and the length of that
//   VEC           elements per access, and per thread
#pragma once
#include "include/axes.cuh"
#include "include/numbers.cuh"

using Floats = Vec<float, VEC>;

struct Place {
  Vec<u32, AXES> index;
  int column;

  __device__ Floats read(const View<const Data, AXES>& array) const {
    return widen<float>(load<VEC>(row_at(array, index) + column));
  }

  __device__ void write(const View<Data, AXES>& array, const Floats& values) const {
    store(row_at(array, index) + column, narrow<Data>(values));
  }
};

// Begins the kernel and calls visit(place), unless this thread is a spare one.
template <class Params, class Visit> __device__ void at_own_place(const Params& p, Visit visit) {
  constexpr int PER_ROW = WIDTH / VEC;
  const u64 thread = thread_index();
  const i64 row = thread / PER_ROW;
  if (row >= p.rows) return;
  const int column = thread % PER_ROW * VEC;
  const Place place = {p.axes.index_of(row), column};
  begin_kernel(p.pdl);
  visit(place);
}
