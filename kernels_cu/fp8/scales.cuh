// Block scales as inputs, in any of three formats: float; u8, an exponent (UE8M0); or int, four such bytes.
#pragma once
#include "include/numbers.cuh"

constexpr int BLOCK = 128;  // the elements of a row that share a scale

__device__ inline float decode_exponent(u32 exponent) {
  return exponent == 255 ? not_a_number() : bit_cast<float>(exponent ? exponent << 23 : 1 << 22);
}

// The scales of one row's blocks.
template <class Format> struct ScaleRow {
  const Format* data;
  i64 stride;

  __device__ float operator[](int block) const {
    if constexpr (is_same<Format, float>) {
      return data[block * stride];
    } else {
      const u32 exponent =
          sizeof(Format) == 1 ? data[block * stride] : data[block / 4 * stride] >> block % 4 * 8 & 0xff;
      return decode_exponent(exponent);
    }
  }
};

template <class Format, int AXES> struct Scales {
  View<const Format, AXES> rows;
  i64 block_stride;

  template <class... Index> __device__ ScaleRow<Format> row(Index... index) const {
    return {rows.row(index...), block_stride};
  }
};
