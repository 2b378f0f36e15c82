// Warpgroups: four warps that share a register budget, and issue asynchronous matrix products (wgmma) together.
#pragma once
#include "include/numbers.cuh"

template <int COUNT> __device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// How wgmma finds rows of 128 bytes as the TMA leaves them: in groups of eight, 1024 bytes apart, with the 16-byte
// pieces of row r permuted by xor with r % 8. Adding n to the descriptor moves it on by 16 n bytes. An operand that is
// transposed can be wider than that, and then goes on in the next panel of such rows.
__device__ inline u64 describe_rows(const void* rows, u32 panel_bytes = 0, u32 offset = 0) {
  constexpr u64 GROUP_STRIDE = u64(1024 / 16) << 32, SWIZZLE_128 = 1ull << 62;
  const u32 low = (shared_address(rows) & 0x3ffff) / 16 + (offset / 16 + (panel_bytes / 16 << 16));
  return low | GROUP_STRIDE | SWIZZLE_128;
}

// The instruction names its width and lists each register of the sums, so it is spelled for each width. The macros take
// the width, the sums' placeholders, the numbers of the next six operands, and the sums.
#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_40 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FIRST_48 FIRST_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_64 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define EACH_WIDTH(WGMMA, types, options)                                                          \
  static_assert(N == 16 || N == 32 || N == 40 || N == 48 || N == 64);                              \
  WGMMA(types, options, 32, FIRST_16, 16, 17, 18, 19, 20, 21, SUMS_8(0), SUMS_8(8));               \
  WGMMA(types, options, 64, FIRST_32, 32, 33, 34, 35, 36, 37, SUMS_32(0));                         \
  WGMMA(types, options, 80, FIRST_40, 40, 41, 42, 43, 44, 45, SUMS_32(0), SUMS_8(32));             \
  WGMMA(types, options, 96, FIRST_48, 48, 49, 50, 51, 52, 53, SUMS_32(0), SUMS_8(32), SUMS_8(40)); \
  WGMMA(types, options, 128, FIRST_64, 64, 65, 66, 67, 68, 69, SUMS_32(0), SUMS_32(32))
#define OPENING(types, width, sums) "wgmma.mma_async.sync.aligned.m64n" #width types " {" sums "}, "
#define FROM_SHARED(types, options, width, sums, A, B, PLUS, UNUSED_3, UNUSED_4, UNUSED_5, ...) \
  if constexpr (2 * N == width)                                                                 \
  asm volatile(OPENING(types, width, sums) "%" #A ", %" #B ", %" #PLUS ", 1, 1" options ";"     \
               : __VA_ARGS__ : "l"(a), "l"(b), "n"(int(ADD)))
#define FROM_REGISTERS(types, options, width, sums, A0, A1, A2, A3, B, PLUS, ...)                    \
  if constexpr (2 * N == width)                                                                      \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.u32 adds, %" #PLUS ", 0;\n" OPENING(types, width, sums) \
               "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", adds, 1, 1" options ";\n}"           \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(u32(add)))

// Starts d = a * b^T, or with ADD d += that, for 64 rows of `a` and 2 N rows of `b`, each 32 bytes of elements of T.
template <class T, bool ADD, int N> __device__ void wgmma(float (&d)[N], u64 a, u64 b) {
  if constexpr (is_same<T, Fp8>) {
    EACH_WIDTH(FROM_SHARED, "k32.f32.e4m3.e4m3", "");
  } else if constexpr (is_same<T, Half>) {
    EACH_WIDTH(FROM_SHARED, "k16.f32.f16.f16", ", 0, 0");
  } else {
    EACH_WIDTH(FROM_SHARED, "k16.f32.bf16.bf16", ", 0, 0");
  }
}

// Starts d = a * b, or d += that, for 16 rows of `b` of 2 N elements each. A warp has its 16 rows of `a` in registers,
// as mma_16x8x16 takes them, and they have to stay there until the product ends.
template <class T, int N> __device__ void wgmma_transposed(float (&d)[N], const Vec<u32, 4>& a, u64 b, bool add) {
  if constexpr (is_same<T, Half>) {
    EACH_WIDTH(FROM_REGISTERS, "k16.f32.f16.f16", ", 1");
  } else {
    EACH_WIDTH(FROM_REGISTERS, "k16.f32.bf16.bf16", ", 1");
  }
}

// The same with `a` in shared memory: 64 rows of 16 elements, or if it is transposed as well, 16 rows of 64.
template <class T, bool ADD, bool A_TOO, int N> __device__ void wgmma_transposed(float (&d)[N], u64 a, u64 b) {
  if constexpr (is_same<T, Half> && A_TOO) {
    EACH_WIDTH(FROM_SHARED, "k16.f32.f16.f16", ", 1, 1");
  } else if constexpr (is_same<T, Half>) {
    EACH_WIDTH(FROM_SHARED, "k16.f32.f16.f16", ", 0, 1");
  } else if constexpr (A_TOO) {
    EACH_WIDTH(FROM_SHARED, "k16.f32.bf16.bf16", ", 1, 1");
  } else {
    EACH_WIDTH(FROM_SHARED, "k16.f32.bf16.bf16", ", 0, 1");
  }
}

// stmatrix, the reverse of load_matrices.
__device__ inline void store_matrices(void* row, const Vec<u32, 4>& words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The compiler treats wgmma as finished once it is issued. This keeps uses of `d` from moving across a fence or a wait.
template <int N> __device__ void pin_registers(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups still run.
template <int PENDING> __device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
