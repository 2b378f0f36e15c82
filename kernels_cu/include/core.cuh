// What every kernel uses: vector accesses, views of strided arrays, and the report of a bad index.
//
// Each .cu file has one struct, Params, which all of its kernels take. The plan in Python fills it by field name, and
// declares the constants that the top of the file lists. Headers in this folder read no constant but ARCH.
#pragma once
#include "include/ptx.cuh"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 FULL_WARP = 0xffffffff;

// Values for minBlocksPerMultiprocessor in __launch_bounds__. To fit more blocks, ptxas saves registers: it delays
// loads until others have arrived, and for Blackwell it readily spills. With 1 it stops doing so, and 0 is no bound.
constexpr int ONE_BLOCK = 1, ONE_BLOCK_ON_BLACKWELL = ARCH >= 100 ? 1 : 0;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B> struct ChoiceOf { using Type = A; };
template <class A, class B> struct ChoiceOf<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Choice = typename ChoiceOf<FIRST, A, B>::Type;

// A plan ends the compiled text with one of these for each field that it packs, so the two sides cannot disagree.
#define CHECK_FIELD(field, offset, type) \
  static_assert(OFFSET_OF(Params, field) == offset && is_same<decltype(+((Params*)0)->field), type>, #field)
#define CHECK_POINTER(field, offset, element_bytes) \
  static_assert(OFFSET_OF(Params, field) == offset && sizeof(*((Params*)0)->field) == element_bytes, #field)

template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> __device__ constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> __device__ constexpr T greater(T a, T b) { return a < b ? b : a; }

template <class To, class From> __device__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Plans split more than 65535 blocks over two grid dimensions, and may round their number up to do so.
__device__ inline i64 block_index() { return i64(blockIdx.y) * gridDim.x + blockIdx.x; }
__device__ inline i64 thread_index() { return block_index() * blockDim.x + threadIdx.x; }

// N elements in registers.
template <class T, int N> struct Vec {
  T element[N];
  __device__ T& operator[](int i) { return element[i]; }
  __device__ const T& operator[](int i) const { return element[i]; }
};

// The type that moves BYTES bytes with one instruction. Only the widest, 16, reaches the full memory bandwidth.
template <int BYTES> struct Access { using Type = uint4; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<4> { using Type = u32; };
template <> struct Access<2> { using Type = u16; };
template <> struct Access<1> { using Type = u8; };

// Reads N elements, at most WIDTH per instruction. The plan picks a WIDTH to which the address is aligned.
template <int N, int WIDTH = N, class T> __device__ Vec<T, N> load(const T* from) {
  using Word = typename Access<lesser(N, WIDTH) * sizeof(T)>::Type;
  Vec<Word, N * sizeof(T) / sizeof(Word)> words;
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / sizeof(Word)); ++i) words[i] = reinterpret_cast<const Word*>(from)[i];
  return bit_cast<Vec<T, N>>(words);
}

// Most results are too large to stay in the L2 cache. So unless they are to be KEPT, they are marked to be evicted
// first, and the tables that all tokens share stay cached. The compiler also cannot split these stores, as it does some
// plain assignments.
template <int WIDTH = 16, bool KEPT = false, class T, int N> __device__ void store(T* to, const Vec<T, N>& values) {
  using Word = typename Access<lesser(N, WIDTH) * sizeof(T)>::Type;
  const auto words = bit_cast<Vec<Word, N * sizeof(T) / sizeof(Word)>>(values);
#pragma unroll
  for (int i = 0; i < int(sizeof(words) / sizeof(Word)); ++i)
    KEPT ? __stwb(reinterpret_cast<Word*>(to) + i, words[i]) : __stcs(reinterpret_cast<Word*>(to) + i, words[i]);
}

// An array of contiguous rows, reached through AXES indices. Strides count elements, and may be zero or negative.
template <class T, int AXES> struct View {
  T* data;
  i64 stride[AXES];

  template <class... Index> __device__ T* row(Index... index) const {
    static_assert(sizeof...(index) == AXES);
    i64 offset = 0;
    int axis = 0;
    ((offset += i64(index) * stride[axis++]), ...);
    return data + offset;
  }
};

// An array of int32 or int64. The width is not compiled in, which saves a kernel per mix of types.
template <int AXES> struct Indices {
  View<const u8, AXES> bytes;
  i64 width;

  template <class... Index> __device__ i64 operator()(Index... index) const {
    const u8* address = bytes.row(index...);
    // There is no branch, since later loads would wait behind it. An int32 is read twice, and the copy gives the sign.
    const int low = *reinterpret_cast<const int*>(address), high = *reinterpret_cast<const int*>(address + width - 4);
    return i64(u64(high >> (width == 4 ? 31 : 0)) << 32 | u32(low));
  }
};

// An index array whose type is compiled in. A load is then one instruction, and nothing has to wait for it at once.
// With EARLY, the load may come before the PDL wait, and may then give any value.
template <class T, int AXES, bool EARLY = false> struct TypedIndices : View<const T, AXES> {
  template <class... Index> __device__ T operator()(Index... index) const {
    return EARLY ? peek(this->row(index...)) : *this->row(index...);
  }
};

// One comparison for both ends: a negative index becomes a huge unsigned one.
__device__ inline bool in_range(i64 index, i64 size) { return u64(index) < u64(size); }

// A rule about the values of an index argument, and the record in mapped host memory where a violation is reported.
struct Fault {
  uint4* record;
  i64 rule;

  // A single 16-byte store, so that the reports of different threads do not mix.
  __device__ void report(i64 index, i64 value) const {
    *record = uint4{u32(rule), u32(index), u32(value), u32(u64(value) >> 32)};
  }
};

// Programmatic dependent launch (PDL), as `cuops.set_pdl` configures it. It is the last field of every Params.
//
// By default, a kernel releases only the next kernel of the same call, since another library's kernel may read without
// waiting. It does so only after its own wait, or the next kernel could overtake the previous one too.
struct Pdl {
  enum { OFF, NEVER, AFTER_WAIT, BEFORE_WAIT };
  i64 release;

  __device__ bool may_start_early() const { return release != OFF; }

  __device__ void release_before_wait() const {
    if (release == BEFORE_WAIT) launch_dependents();
  }

  __device__ void wait_and_release() const {
    wait_for_previous_kernel();
    if (release >= AFTER_WAIT) launch_dependents();
  }
};

// Has to come before a kernel's first access to global memory. The next kernel's blocks take up room while they wait,
// and crowd onto the multiprocessors that become free first. So a kernel with long-running blocks calls only
// wait_and_release.
__device__ inline void begin_kernel(const Pdl& pdl) {
  pdl.release_before_wait();
  pdl.wait_and_release();
}

// A kernel's parameters come through the constant cache, which misses once for every 64 bytes. For a large struct those
// misses add up, so a kernel that is idle before its PDL wait reads its parameters then. A warp's misses come one after
// another, so a block's WARPS warps can divide them up.
template <int WARPS = 1, class Params> __device__ void prefetch_parameters(const Params& p) {
  constexpr u32 WORDS = sizeof(Params) / 4;
  const u32 first = threadIdx.x / 32 % WARPS * 16;
  u32 mixed = 0;
#pragma unroll
  for (u32 i = 0; i < WORDS; i += 16 * WARPS) mixed ^= reinterpret_cast<const u32*>(&p)[lesser(first + i, WORDS - 1)];
  keep_alive(mixed);
}

// A warp's number in its block. The shuffle tells the compiler that it, and all that is derived from it, is uniform.
__device__ inline u32 uniform_warp() { return __shfl_sync(FULL_WARP, threadIdx.x / 32, 0); }

// Another lane's value, of any type that is made of words.
template <class T> __device__ T shuffle(const T& own, u32 lane) {
  auto words = bit_cast<Vec<u32, sizeof(T) / 4>>(own);
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / 4); ++i) words[i] = __shfl_sync(FULL_WARP, words[i], lane);
  return bit_cast<T>(words);
}

// Holds a value that is the same in all lanes in a single register, with one word in each lane, until it is needed.
template <class T> struct Parked {
  static constexpr int WORDS = sizeof(T) / 4;
  u32 word;

  __device__ Parked(const T& value) {
    const auto words = bit_cast<Vec<u32, WORDS>>(value);
    const u32 lane = fresh_thread() % 32;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) word = i == 0 || lane == i ? words[i] : word;
    word = opaque(word);
  }

  __device__ T operator*() const {
    Vec<u32, WORDS> words;
#pragma unroll
    for (int i = 0; i < WORDS; ++i) words[i] = __shfl_sync(FULL_WARP, word, i);
    return bit_cast<T>(words);
  }
};

// Combines a value of any type that is made of words over each aligned run of LANES lanes, a power of two. The whole
// warp has to call it.
template <int LANES, class T, class Combine> __device__ T reduce_lanes(T value, Combine combine) {
  constexpr int WORDS = sizeof(T) / 4;
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    auto other = bit_cast<Vec<u32, WORDS>>(value);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) other[i] = __shfl_xor_sync(FULL_WARP, other[i], distance);
    value = combine(value, bit_cast<T>(other));
  }
  return value;
}

// Computes N sums over each group of COUNT threads. COUNT is a power of two up to 32, or the whole block, and alone
// decides the order of the additions. `of_warp` is shared memory.
template <int COUNT, int N, int WARPS>
__device__ Vec<float, N> sum_over_threads(Vec<float, N> values, float (&of_warp)[N][WARPS]) {
  const auto add = [](float a, float b) { return a + b; };
  for (int i = 0; i < N; ++i) values[i] = reduce_lanes<lesser(COUNT, 32)>(values[i], add);
  if constexpr (COUNT > 32) {
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < N && lane == 0; ++i) of_warp[i][threadIdx.x / 32] = values[i];
    __syncthreads();
    for (int i = 0; i < N; ++i) values[i] = reduce_lanes<32>(lane < WARPS ? of_warp[i][lane] : 0.0f, add);
  }
  return values;
}
