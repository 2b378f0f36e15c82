// As much of CUDA as the kernels use, for g++. Stands in for the compiler's built-ins and for include/ptx.cuh.
#pragma once
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's math.h, since that of C++ takes as long to compile as a small kernel
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <string.h>

#define __device__
#define __global__
#define __forceinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static  // blocks run one after another
#define OFFSET_OF __builtin_offsetof

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Dim3 { unsigned x, y, z; };
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

// Where a thread gives way to the others. See machine.cpp.
void __syncthreads();
void __syncwarp();
void cluster_sync();
inline void cluster_meet() { cluster_sync(); }
inline void cluster_publish() { cluster_sync(); }
void give_way();
void note_progress();  // without which threads that only give way count as deadlocked
constexpr int MAILBOX_BYTES = 64;
// Posts `size` bytes, waits for the whole warp to do so, and returns the 32 mailboxes.
const char* exchange(const void* message, int size);

template <class T> T message_of(const char* mailboxes, int lane) {
  T value;
  memcpy(&value, mailboxes + lane * MAILBOX_BYTES, sizeof(T));
  return value;
}

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  return message_of<T>(exchange(&value, sizeof(T)), lane);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const char* votes = exchange(&vote, 1);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane * MAILBOX_BYTES]) << lane;
  return bits;
}

template <class T> void __stwb(T* to, T value) { *to = value; }
template <class T> void __stcs(T* to, T value) { *to = value; }
inline unsigned atomicAdd(unsigned* counter, unsigned step) { return (*counter += step) - step; }
inline void atomicAdd(unsigned long long* counter, unsigned long long step) { *counter += step; }
inline void add_and_release(unsigned* counter, unsigned step) { *counter += step, note_progress(); }
inline unsigned load_and_acquire(const unsigned* counter) { return *counter; }
inline void sleep_briefly() { give_way(); }
inline unsigned atomicInc(unsigned* counter, unsigned) { return atomicAdd(counter, 1); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline float multiply_subnormal(float a, float b) { return a * b; }
inline float fma_subnormal(float a, float b, float c) { return fmaf(a, b, c); }
// Both only check their address. What the previous kernel may still write is a small number that follows from that.
void expect_in_view(const void* address);
template <class T>
T peek(const T* from) {
  return expect_in_view(from), (unsigned long)from * 2654435761 % 65521 % 90 - 5;
}
inline void prefetch(const void* from) { expect_in_view(from); }
inline unsigned fresh_thread() { return threadIdx.x; }
inline unsigned opaque(unsigned value) { return value; }
inline void keep_alive(unsigned) {}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float fast_exp2(float x) { return exp2f(x); }
#define __log2f log2f
inline float fma_saturated(float a, float b, float c) { return fminf(fmaxf(fmaf(a, b, c), 0), 1); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int bits) { return high << bits | low >> (32 - bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T> T& locate_once(T& object) { return object; }
unsigned cluster_rank();
void expect_running(unsigned rank);
// A thread's `count` results of a wgmma, from its two rows of 32 bytes and the operand in shared memory at `b`. That is
// transposed unless `panel_bytes` is 0. The type is e4m3, half or bfloat16, by its first letter.
void multiply_rows(float* products, int count, const void* rows, unsigned long b, int panel_bytes, int column,
                   char type);
void add_floats(float* to, const float* from, int count);

// The blocks of a cluster have their dynamic shared memory this far apart.
constexpr int SHARED_SPACING = 256 * 1024;
char* dynamic_shared_bytes();
template <class T> T& dynamic_shared() { return *reinterpret_cast<T*>(dynamic_shared_bytes()); }
template <class T> T* pointer_in_block(T* pointer, unsigned rank) {
  expect_running(rank);
  return reinterpret_cast<T*>((unsigned long)pointer + (long(rank) - cluster_rank()) * SHARED_SPACING);
}

// All bits set are NaN in every float type. Shared memory starts so, and so is the target of work that is in flight.
constexpr int POISON = 0xff;
// The build puts this after each declaration of static shared memory.
void poison_once_a_block(void* memory, int size);

// Asynchronous work does nothing until something waits for it. It lies in a queue of its thread or of a barrier.
struct Queue;
enum Unit { COPIES, PRODUCTS, BULK_READS, BULK_WRITES, UNITS };
Queue& thread_queue(Unit);
Queue& barrier_queue(const void* barrier);
void defer_bytes(Queue&, void (*run)(const void*), const void* closure, int size);
template <class Work> void defer(Queue& queue, const Work& work) {
  defer_bytes(queue, [](const void* closure) { (*static_cast<const Work*>(closure))(); }, &work, sizeof(Work));
}
void commit_group(Queue&);
// Does the work of all committed groups but the last `pending`.
void finish_groups(Queue&, int pending);
// Moves all of the work, committed or not, and commits it there.
void hand_over(Queue& from, Queue& to);

// A copy may read its source as soon as it is issued, which has to be allowed by then.
inline void touch(const void* source) { *static_cast<const volatile char*>(source); }

template <int BYTES, bool READ_ONCE> void copy_async(void* to, const void* from, bool wanted) {
  struct alignas(BYTES) Bytes { char bytes[BYTES]; };
  if (wanted) touch(from);
  memset(to, POISON, BYTES);
  defer(thread_queue(COPIES), [=] { *static_cast<Bytes*>(to) = wanted ? *static_cast<const Bytes*>(from) : Bytes{}; });
}

inline void copy_async(float* to, const float* from, bool wanted = true) { copy_async<4, false>(to, from, wanted); }

template <class T> T& as_lane_varying(T& object) { return object; }
inline void commit_copies() { commit_group(thread_queue(COPIES)); }
template <int PENDING> void wait_for_copies() { finish_groups(thread_queue(COPIES), PENDING); }

// Until no thread can go on without it, the previous kernel still runs, and global memory is closed.
void wait_for_previous_kernel();
void launch_dependents();
float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
void mma(float* d, const unsigned (&a)[4], const unsigned (&b)[2], bool bfloat);
template <bool BFLOAT = false> void mma_16x8x16(float* d, const unsigned (&a)[4], const unsigned (&b)[2]) {
  mma(d, a, b, BFLOAT);
}

void exchange_transposed(unsigned (&words)[4], const uint4& row);
inline void load_transposed(unsigned (&words)[4], const void* row) {
  exchange_transposed(words, uint4(*static_cast<const uint4*>(row)));
}

inline void load_matrices(unsigned (&words)[4], const void* row) {
  const uint4 own = *static_cast<const uint4*>(row);
  const char* rows = exchange(&own, sizeof(own));
  for (int i = 0; i < 4; ++i)
    memcpy(&words[i], rows + (8 * i + threadIdx.x % 32 / 4) * MAILBOX_BYTES + threadIdx.x % 4 * 4, 4);
}

// What a compiled module tells the machine about each of its kernels.
struct Kernel {
  Kernel(const char* name, int parameter_bytes, void (*run)(const void*));
  const char* name;
  int parameter_bytes;
  void (*run)(const void*);
};
template <class Params> Params parameters_of(void (*)(Params));
#define REGISTER(kernel)                                                          \
  static Kernel kernel##_entry(#kernel, sizeof(parameters_of(kernel)), [](const void* p) { \
    kernel(*static_cast<const decltype(parameters_of(kernel))*>(p));              \
  });
