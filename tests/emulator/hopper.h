// Stands in for hopper.cuh. Copies and products happen at once, so this models the pipeline's order and its addresses,
// and neither the timing of the hardware nor its short accumulator.

template <class T> T& locate_once(T& object) { return object; }

template <class T> T* address_in_block(T* pointer, u32 rank) {
  expect_running(rank);
  return reinterpret_cast<T*>(u64(pointer) + (i64(rank) - cluster_rank()) * SHARED_SPACING);
}

inline void store_in_cluster(float* address, const float* four) { memcpy(address, four, 16); }
inline void cluster_meet() { cluster_sync(); }

struct Barrier {
  int bytes : 18;
  u32 pending : 7, arrivals : 7;
  u32 phase;

  void initialize(u32 count) { *this = {0, count, count, 0}; }

  void update(int arrived, int expected_bytes) {
    if (pending < arrived) __builtin_trap();
    pending -= arrived;
    bytes += expected_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }

  void arrive() { update(1, 0); }
  void arrive_after_copies() { arrive(); }
  void arrive_in_block(u32 rank) { address_in_block(this, rank)->arrive(); }
  void arrive_and_expect(u32 count) { update(1, count); }
  void wait(u32 parity) { wait_for_change(phase, parity); }
};

inline void publish_barriers() {}
inline void copy_float(float* to, const float* from) { *to = *from; }

// Where the 16 bytes at this address are really kept.
inline u8* swizzled(u64 address) { return reinterpret_cast<u8*>(address ^ (address >> 3 & 0x70)); }

struct alignas(64) TensorMap {
  const u8* data;
  i64 shape[3], stride[3], tile_rows, unused[8];

  void prefetch_map() const {}
  void prefetch(int, int, int) const {}

  void copy(void* to, Barrier& done, int group, int top, int byte) const {
    for (int row = 0; row < tile_rows; ++row)
      for (int i = 0; i < 128; i += 16) {
        u8* piece = swizzled(u64(to) + row * 128 + i);
        if (top + row < shape[1]) memcpy(piece, data + group * stride[0] + (top + row) * stride[1] + byte + i, 16);
        else memset(piece, 0, 16);
      }
    done.update(0, -128 * tile_rows);
  }

  void copy_to_pair(void* to, Barrier& done, int group, int top, int byte) const {
    for (u32 rank = 0; rank < 2; ++rank)
      copy(address_in_block(static_cast<u8*>(to), rank), *address_in_block(&done, rank), group, top, byte);
  }
};

template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

inline u64 describe_rows(const void* rows) { return u64(rows) / 16; }

template <bool ADD, int N> void wgmma(float (&d)[N], u64 a, u64 w) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < N; ++i) {
    const u64 left = 16 * a + 128 * (row + i / 2 % 2 * 8), right = 16 * w + 128 * (column + i / 4 * 8 + i % 2);
    if (!ADD) d[i] = 0;
    for (int k = 0; k < 32; k += 16) d[i] += fp8_dot(swizzled(left + k), swizzled(right + k));
  }
}

template <int N> void pin_registers(float (&)[N]) {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() { __syncwarp(); }
