// The inline PTX that every GPU from sm_75 on can run, one instruction to a function.
// The CPU emulator in tests/ replaces this file, so nothing else belongs here.
#pragma once

#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)  // NVRTC has no offsetof

// Programmatic dependent launch lets a kernel start while the one before it in the stream still runs. It may
// compute addresses and set up barriers, but has to pass this call before it reads or writes global memory.
__device__ inline void wait_for_previous_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start early. That one still waits until all of this kernel's writes have landed.
__device__ inline void launch_dependents() {
#if ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads what the previous kernel may still be writing. It bypasses the L1 cache, so that no stale line is left there.
template <class T> __device__ T peek(const T* from) { return __ldcg(from); }

// Fetches 128 bytes into the L2 cache. All writes go through that, so this is safe while an earlier kernel still runs.
__device__ inline void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Forces the value to be computed at this point, although nothing uses it.
__device__ inline void keep_alive(unsigned value) {
  asm volatile("{\n.reg .pred rare;\nsetp.eq.u32 rare, %0, 0x12345;\n@rare nanosleep.u32 0;\n}" ::"r"(value));
}

// Reads threadIdx.x again. The compiler hoists what derives from threadIdx.x itself out of loops, which takes
// registers.
__device__ inline unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Forces the value to be computed at this point. Otherwise the compiler may recompute it wherever it is used.
__device__ inline unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Kernels are compiled to flush subnormal floats to zero. These two keep them, at the same speed.
__device__ inline float multiply_subnormal(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float fma_subnormal(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

// Clamped to [0, 1], and 0 for NaN.
__device__ inline float fma_saturated(float a, float b, float c) {
  asm("fma.rn.ftz.sat.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// d += a * b on the tensor cores, for a 16 x 8 tile of float sums over 16 products of 16-bit floats. With g = lane / 4,
// a lane holds: in a[0] and a[2], four elements of row g, and in a[1] and a[3], of row g + 8; in b, the matching four
// of column g; in d, columns 2 * (lane % 4) and the next of row g, then of row g + 8.
template <bool BFLOAT = false> __device__ void mma_16x8x16(float* d, const unsigned (&a)[4], const unsigned (&b)[2]) {
#if ARCH >= 80
#define MMA(types)                                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (BFLOAT) MMA("bf16.bf16");
  else MMA("f16.f16");
#else
  static_assert(!BFLOAT);
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
#endif
}

// The relative error is at most 2^-22.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Conversions of two values at once; `low` is the one at the lower address. numbers.cuh has stand-ins for older GPUs.
#if ARCH >= 80
__device__ inline unsigned floats_to_half2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline unsigned floats_to_bfloat2(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

#if ARCH >= 89
__device__ inline unsigned short floats_to_fp8x2(float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

__device__ inline uint2 fp8x4_to_half4(unsigned codes) {
  uint2 bits;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(bits.x), "=r"(bits.y)
      : "r"(codes));
  return bits;
}
#endif

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of one float from global to shared memory (cp.async), or of a zero if it is not `wanted`. Before sm_80,
// the copy happens at once.
__device__ inline void copy_async(float* to, const float* from, bool wanted = true) {
#if ARCH >= 80
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
#else
  *to = wanted ? *from : 0;
#endif
}

// The same for 8 or 16 bytes. What is READ_ONCE leaves the L2 cache first, and `to` then has to derive from
// `as_lane_varying`.
template <int BYTES, bool READ_ONCE> __device__ void copy_async(void* to, const void* from, bool wanted) {
#if ARCH >= 80
  const unsigned address = shared_address(to), size = wanted ? BYTES : 0;
  if constexpr (BYTES == 8) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  } else if constexpr (READ_ONCE) {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(from),
                 "r"(size), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  }
#else
  if constexpr (BYTES == 8) *static_cast<uint2*>(to) = wanted ? __ldg(static_cast<const uint2*>(from)) : uint2{};
  else *static_cast<uint4*>(to) = wanted ? __ldg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// Returns `object`, which is in shared memory, by an address that the compiler cannot tell to be the same in all lanes.
// Given a cache policy and a uniform part in its address, ptxas 12.9 to 13.3 turns cp.async into an illegal
// instruction.
template <class T> __device__ T& as_lane_varying(T& object) {
  const unsigned neighbours = __shfl_xor_sync(~0u, shared_address(&object) + threadIdx.x, 1);
  return *static_cast<T*>(__cvta_shared_to_generic(neighbours - (threadIdx.x ^ 1)));
}

// Closes a group of this thread's copies.
__device__ inline void commit_copies() {
#if ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's groups are in flight.
template <int PENDING> __device__ void wait_for_copies() {
#if ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ldmatrix: four 8 x 8 matrices of 16-bit elements, whose rows in shared memory the lanes name in turn. Of each, a lane
// gets the elements of column lane / 4 in rows 2 * (lane % 4) and the next.
__device__ inline void load_transposed(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The launch's dynamic shared memory, as a T. Only that kind can exceed 48 KiB.
template <class T> __device__ T& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_bytes[];
  return *reinterpret_cast<T*>(dynamic_bytes);
}

// As load_transposed, but a lane gets the elements 2 * (lane % 4) and the next of row lane / 4.
__device__ inline void load_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Adds to a counter that blocks share. A thread that reads the sum also sees all writes made before the additions.
__device__ inline void add_and_release(unsigned* counter, unsigned step) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(step) : "memory");
}

__device__ inline unsigned load_and_acquire(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Pauses between two reads of such a counter.
__device__ inline void sleep_briefly() { asm volatile("nanosleep.u32 20;"); }
