// Paged caches of keys and values, as the appends write them.
//
// Compiled in:
//   Data, KeyStored, ValueStored   the element types of the input and of the two caches; Fp8 from a float quantises
//   KEY_HEADS, HEAD_SIZE, VALUE_HEADS, VALUE_SIZE, PAGE_SIZE
//   KEY_SCALES, VALUE_SCALES       1, or the number of heads if each has its own scale
//   VEC, VALUE_VEC                 elements per access, for keys and for values
#pragma once
#include "cache/slots.cuh"
#include "fp8/static_scale.cuh"

constexpr int VALUE_PIECES = VALUE_HEADS * VALUE_SIZE / VALUE_VEC;

template <class Stored, int SCALES> struct Cache : StaticScale {
  View<Stored, 3> pages;  // [page, slot within it, head]

  // The scale that all heads share, or 1 if each has its own.
  __device__ float scale() const {
    return !is_same<Stored, Data> && SCALES == 1 && in_memory.data ? *in_memory.data : by_value;
  }

  // The host has checked a scale that came by value. Of a token's threads, the one that `reports` records a bad one.
  __device__ bool accepts(float scale, bool reports) const {
    if (SCALES > 1 && reports)
      for (int head = 0; head < SCALES; ++head)
        if (const float own = *in_memory.row(head); !is_usable(own)) bad_scale.report(head, bit_cast<u32>(own));
    const bool usable = is_same<Stored, Data> || is_usable(scale);
    if (!usable && reports) bad_scale.report(0, bit_cast<u32>(scale));
    return usable;
  }

  // A head whose own scale is bad is left as it was.
  template <class T, int N>
  __device__ void put(u64 slot, int head, int element, const Vec<T, N>& values, float scale) const {
    Stored* to = pages.row(slot / PAGE_SIZE, slot % PAGE_SIZE, head) + element;
    if constexpr (is_same<Stored, T>) store(to, values);
    else if constexpr (SCALES == 1) store(to, quantize(values, scale));
    else if (const float own = *in_memory.row(head); is_usable(own)) store(to, quantize(values, own));
  }
};

struct Caches {
  Cache<KeyStored, KEY_SCALES> keys;
  Cache<ValueStored, VALUE_SCALES> values;
  Slots slots;
};

// A token's heads of SIZE elements, cut into pieces of N.
template <int SIZE, int N> struct Piece {
  int head, element;
  __device__ Piece(u32 index) : head(index / (SIZE / N)), element(index % (SIZE / N) * N) {}
};
