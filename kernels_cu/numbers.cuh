// The narrow floating-point types, as storage only: arithmetic happens in float.
// CUDA's headers for them take several times as long to compile as a kernel does, so they are not used.
#pragma once
#include "common.cuh"

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
struct Fp8 { u8 bits; };  // e4m3fn: no infinity, 0x7F is NaN, and 448 is the largest value

constexpr float FP8_MAX = 448.0f;
constexpr u32 INFINITY_BITS = 0x7f800000;

__device__ inline float infinity() { return bit_cast<float>(INFINITY_BITS); }
__device__ inline float not_a_number() { return bit_cast<float>(0x7fffffff); }

#if ARCH < 80
__device__ inline u32 floats_to_half2(float low, float high) {
  return float_to_half(low) | u32(float_to_half(high)) << 16;
}

__device__ inline u32 floats_to_bfloat2(float low, float high) {
  const auto convert = [](float value) -> u32 {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return convert(low) | convert(high) << 16;
}
#endif

#if ARCH < 89
__device__ inline u16 floats_to_fp8x2(float low, float high) {
  const auto convert = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80;
    const float size = fminf(fabsf(value), FP8_MAX);
    // Subnormals are 2^-9 apart, and so are the floats just above 2^14: the addition does the rounding.
    if (size < 0x1p-6f) return sign | (bit_cast<u32>(size + 0x1p14f) & 0xf);
    const u32 bits = bit_cast<u32>(size);
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
  };
  return convert(low) | convert(high) << 8;
}

// Moving the fields into place leaves the exponent's bias 8 too large. The caller makes up for it with FP8_GAIN.
constexpr float FP8_GAIN = 256.0f;

__device__ inline u32 fp8x2_to_half2(u16 codes) {
  const u32 spread = __byte_perm(codes, 0, 0x1404);  // each code in the top byte of its half
  const u32 size = spread >> 1 & 0x3f803f80;
  const u32 nan = (size + 0x00800080) & 0x40004000;  // only 0x7F carries into the exponent's top bit
  return (spread & 0x80008000) | size | nan;
}
#else
constexpr float FP8_GAIN = 1.0f;
#endif

// The type in which elements of T are computed.
template <class T> struct Arithmetic { using Type = float; };
template <> struct Arithmetic<double> { using Type = double; };

__device__ inline float widen(Half x) { return half_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return bit_cast<float>(u32(x.bits) << 16); }
__device__ inline float widen(Fp8 x) { return half_to_float(fp8x2_to_half2(x.bits)) * FP8_GAIN; }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

template <class Real, class T, int N> __device__ Vec<Real, N> widen(const Vec<T, N>& narrow) {
  Vec<Real, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide[i] = Real(widen(narrow[i]));
  return wide;
}

// Rounds to nearest even, two at a time as the hardware does. Fp8 saturates, infinities included.
template <class T, class Real> __device__ Vec<T, 2> narrow(Real low, Real high) {
  if constexpr (is_same<T, Half>) return bit_cast<Vec<T, 2>>(floats_to_half2(low, high));
  else if constexpr (is_same<T, BFloat16>) return bit_cast<Vec<T, 2>>(floats_to_bfloat2(low, high));
  else if constexpr (is_same<T, Fp8>) return bit_cast<Vec<T, 2>>(floats_to_fp8x2(low, high));
  else return {T(low), T(high)};
}

template <class T, class Real, int N> __device__ Vec<T, N> narrow(const Vec<Real, N>& wide) {
  if constexpr (N == 1) {
    return {narrow<T>(wide[0], wide[0])[0]};
  } else {
    Vec<Vec<T, 2>, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow<T>(wide[2 * i], wide[2 * i + 1]);
    return bit_cast<Vec<T, N>>(pairs);
  }
}

template <class T, class Real> __device__ Real round_to(Real x) { return widen(narrow<T>(x, x)[0]); }

// A product that the compiler may not fuse into the next addition, so that results equal NumPy's bit for bit.
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double multiply(double a, double b) { return __dmul_rn(a, b); }
