// The narrow floating-point types, as storage only: arithmetic happens in float.
// CUDA's headers for them take several times as long to compile as a kernel does, so they are not used.
#pragma once
#include "include/core.cuh"

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
struct Fp8 { u8 bits; };  // e4m3fn: no infinity, 0x7F is NaN, and 448 is the largest value

constexpr float FP8_MAX = 448.0f, LOG2_E = 1.442695041f, LN_2 = 0.693147181f;
constexpr u32 INFINITY_BITS = 0x7f800000;

__device__ inline float infinity() { return bit_cast<float>(INFINITY_BITS); }
__device__ inline float not_a_number() { return bit_cast<float>(0x7fffffff); }
__device__ inline bool is_finite(float x) { return fabsf(x) < infinity(); }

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

__device__ inline uint2 fp8x4_to_half4(u32 codes) {
  constexpr u32 TOP_BITS = 0x80808080;
  const u32 sizes = codes & ~TOP_BITS;
  const u32 nans = (sizes + 0x01010101) & TOP_BITS;  // only 0x7F carries, into what becomes the exponent's top bit
  const u32 high_bytes = (codes & TOP_BITS) | ((nans | sizes) >> 1 & ~TOP_BITS), low_bytes = codes << 7 & TOP_BITS;
  return {__byte_perm(low_bytes, high_bytes, 0x5140), __byte_perm(low_bytes, high_bytes, 0x7362)};
}
#else
constexpr float FP8_GAIN = 1.0f;
#endif

// The type in which elements of T are computed.
template <class T> struct Arithmetic { using Type = float; };
template <> struct Arithmetic<double> { using Type = double; };

__device__ inline float widen(Half x) { return half_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return bit_cast<float>(u32(x.bits) << 16); }
__device__ inline float widen(Fp8 x) { return half_to_float(fp8x4_to_half4(x.bits).x) * FP8_GAIN; }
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
