// Stands in for include/sm90/. A copy or a product happens only when something waits for it, and its target is poison
// until then. This models the pipeline's order and its addresses, and not the tensor cores' short accumulator.


template <class T> T* address_in_block(T* pointer, u32 rank) { return pointer_in_block(pointer, rank); }

// Between publish_barriers and the block's next barrier, other threads could find a barrier that is not initialised.
inline bool barriers_are_new;
inline void publish_barriers() { barriers_are_new = true; }
#define __syncthreads() (__syncthreads(), barriers_are_new = false)
#define cluster_meet() (cluster_meet(), barriers_are_new = false)

inline bool is_elected() { return threadIdx.x % 32 == 0; }

struct Barrier {
  int bytes;
  u32 pending : 10, arrivals : 10, phase : 1;

  void initialize(u32 count) { *this = {0, count, count, 0}; }

  void update(int arrived, int expected_bytes) {
    if (pending < arrived) __builtin_trap();
    pending -= arrived;
    bytes += expected_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1, note_progress();
  }

  void arrive(u32 count = 1) { update(count, 0); }
  void arrive_if(bool condition) { update(condition, 0); }
  void arrive_in_block(u32 rank) { address_in_block(this, rank)->arrive(); }
  void arrive_and_expect(u32 count) { update(1, count); }

  void arrive_after_copies() {
    defer(thread_queue(COPIES), [this] { arrive(); });
    hand_over(thread_queue(COPIES), barrier_queue(this));
  }

  void wait(u32 parity) {
    if (barriers_are_new) __builtin_trap();
    while (phase == parity) {
      finish_groups(barrier_queue(this), 0);
      if (phase == parity) give_way();
    }
    note_progress();
  }
};

inline void send_to_block(u32 rank, float* to, const float* four, Barrier& done) {
  Barrier* const there = address_in_block(&done, rank);
  defer(barrier_queue(there), [there, to = address_in_block(to, rank), values = load<4, 1>(four)] {
    memcpy(to, &values, 16), there->update(0, -16);
  });
  commit_group(barrier_queue(there));
}

inline void fence_for_wgmma() {}  // not modelled: there is only one path to shared memory here

struct NamedBarrierState { u32 arrived, phase; };
inline NamedBarrierState named_barriers[8][16];  // for each of the blocks that run together

inline void arrive_at(u32 name, u32 threads) {
  __syncwarp();
  NamedBarrierState& barrier = named_barriers[cluster_rank()][name];
  if (++barrier.arrived == threads) barrier = {0, barrier.phase + 1};
  note_progress();
}

inline void meet_at(u32 name, u32 threads) {
  const u32 phase = named_barriers[cluster_rank()][name].phase;
  arrive_at(name, threads);
  while (named_barriers[cluster_rank()][name].phase == phase) give_way();
  note_progress();
}

// Where the 16 bytes at this address are really kept.
inline u8* swizzled(u64 address) { return reinterpret_cast<u8*>(address ^ (address >> 3 & 0x70)); }

template <int RANK> using Coordinates = Vec<int, RANK>;

// See `tensor_map_encoder` in __init__.py. Axes come innermost first, and strides count bytes.
template <int RANK> struct alignas(64) TensorMap {
  union {
    u64 opaque[16];
    struct {
      const u8* data;
      i64 shape[5], stride[5];
      int box[5];
    };
  };

  void prefetch_map() const {}
  void prefetch(Coordinates<RANK>) const {}

  void copy(void* to, Barrier& done, Coordinates<RANK> at, bool read_once = false) const {
    int rows = 1;
    for (int axis = 1; axis < RANK; ++axis) rows *= box[axis];
    touch(data);
    memset(to, POISON, 128 * rows);
    defer(barrier_queue(&done), [=, &done] {
      for (int row = 0; row < rows; ++row) copy_row(u64(to) + 128 * row, at, row);
      done.update(0, -128 * rows);
    });
    commit_group(barrier_queue(&done));
  }

  void copy_row(u64 to, Coordinates<RANK> at, int row) const {
    const u8* from = data;
    bool inside = true;
    for (int axis = 1; axis < RANK; row /= box[axis++]) {
      inside &= in_range(at[axis] + row % box[axis], shape[axis]);
      if (inside) from += (at[axis] + row % box[axis]) * stride[axis];
    }
    for (i64 i = 0, byte = at[0] * stride[0]; i < 128; i += 16)
      if (inside && byte + i < shape[0] * stride[0]) memcpy(swizzled(to + i), from + byte + i, 16);
      else memset(swizzled(to + i), 0, 16);
  }

  void multicast(void* to, Barrier& done, Coordinates<RANK> at, u16 ranks) const {
    for (u32 rank = 0; rank < 16; ++rank)
      if (ranks >> rank & 1) copy(address_in_block(static_cast<u8*>(to), rank), *address_in_block(&done, rank), at);
  }
};

inline void expect_bulk(const void* to, const void* from, u32 bytes) {
  if ((u64(to) | u64(from) | bytes) % 16 || bytes == 0) __builtin_trap();
}

inline void load_bulk(void* to, const void* from, u32 bytes, Barrier& done) {
  expect_bulk(to, from, bytes), touch(from);
  // The source has to be final by now.
  void* copy = memcpy(__builtin_malloc(bytes), from, bytes);
  memset(to, POISON, bytes);
  defer(barrier_queue(&done), [=, &done] { memcpy(to, copy, bytes), __builtin_free(copy), done.update(0, -bytes); });
  commit_group(barrier_queue(&done));
}

inline void send_bulk(void* to, const void* from, u32 bytes, Barrier& done, u32 rank) {
  // The source has to stay as it is until the copy has landed.
  void* given = memcpy(__builtin_malloc(bytes), from, bytes);
  Barrier& there = *address_in_block(&done, rank);
  there.arrive_and_expect(bytes);
  load_bulk(address_in_block(static_cast<u8*>(to), rank), from, bytes, there);
  defer(barrier_queue(&there), [=] { memcmp(given, from, bytes) ? __builtin_trap() : __builtin_free(given); });
  commit_group(barrier_queue(&there));
}

// It is read at one wait, and written at the other.
inline void write_bulk(float* to, const float* from, u32 bytes, bool adds) {
  expect_bulk(to, from, bytes), touch(to), touch(to + bytes / 4 - 1);
  defer(thread_queue(BULK_READS), [=] {
    float* copy = static_cast<float*>(memcpy(__builtin_malloc(bytes), from, bytes));
    defer(thread_queue(BULK_WRITES), [=] {
      adds ? add_floats(to, copy, bytes / 4) : void(memcpy(to, copy, bytes));
      __builtin_free(copy);
    });
  });
}

inline void store_bulk(float* to, const float* from, u32 bytes) { write_bulk(to, from, bytes, false); }
inline void add_bulk(float* to, const float* from, u32 bytes) { write_bulk(to, from, bytes, true); }

template <int PENDING> void wait_for_bulk_reads() {
  commit_group(thread_queue(BULK_READS));
  finish_groups(thread_queue(BULK_READS), PENDING);
}

inline void wait_for_bulk_writes() {
  finish_groups(thread_queue(BULK_READS), 0);
  commit_group(thread_queue(BULK_WRITES));
  give_way();
  finish_groups(thread_queue(BULK_WRITES), 0);
}

inline void fence_for_bulk() {}  // not modelled

template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

// The address, and above it the distance between panels.
inline u64 describe_rows(const void* rows, u32 panel_bytes = 0, u32 offset = 0) {
  return (u64(rows) + offset) / 16 | u64(panel_bytes) << 44;
}
inline u64 address_of(u64 descriptor) { return descriptor << 20 >> 16; }

// Whether this thread has called wgmma_fence since its last group of products.
inline bool& is_fenced() {
  static bool fenced[16][1024];
  return fenced[cluster_rank()][threadIdx.x];
}

// Defers d = or += what `dot` gives for this thread's two rows and its columns.
template <int N, class Dot> void start_product(float (&d)[N], bool add, Dot dot) {
  if (!is_fenced()) __builtin_trap();
  const int column = threadIdx.x % 4 * 2;
  const auto before = bit_cast<Vec<float, N>>(d);
  const bool in_flight = bit_cast<int>(d[0]) == -1;  // then an earlier product brings the sums to add to
  memset(d, POISON, sizeof(d));
  defer(thread_queue(PRODUCTS), [=, &d] {
    float products[N];
    dot(products, column);
    if (add) add_floats(products, in_flight ? d : before.element, N);
    memcpy(d, products, sizeof(d));
  });
}

template <class T, bool ADD, int N> void wgmma(float (&d)[N], u64 a, u64 b) {
  const u64 top = address_of(a) + 128 * (threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4);
  start_product(d, ADD, [=](float* products, int column) {
    uint4 rows[2][2];
    for (int i = 0; i < 4; ++i) memcpy(&rows[i / 2][i % 2], swizzled(top + i / 2 * 1024 + i % 2 * 16), 16);
    multiply_rows(products, N, rows, address_of(b), 0, column, sizeof(T) == 1 ? 'e' : is_same<T, Half> ? 'h' : 'b');
  });
}

template <class T, int N> void wgmma_transposed(float (&d)[N], const Vec<u32, 4>& a, u64 b, bool add) {
  // Each lane watches some of the first panel of `b`, which like `a` has to stay as it is while the product runs.
  const auto* const piece = reinterpret_cast<const Vec<u32, 16>*>(address_of(b)) + threadIdx.x % 32;
  const auto seen = *piece;
  const char* warp = exchange(&a, sizeof(a));
  u32 rows[2][8];
  for (int i = 0; i < 16; ++i)
    rows[i / 8][i % 8] = message_of<Vec<u32, 4>>(warp, threadIdx.x % 32 / 4 * 4 + i % 4)[i % 8 / 4 * 2 + i / 8];
  start_product(d, add, [=, &a, given = a](float* products, int column) {
    if (memcmp(&a, &given, sizeof(a)) || memcmp(piece, &seen, sizeof(seen))) __builtin_trap();
    multiply_rows(products, N, rows, address_of(b), b >> 44, column, is_same<T, Half> ? 'h' : 'b');
  });
}

template <class T, bool ADD, bool A_TOO, int N> void wgmma_transposed(float (&d)[N], u64 a, u64 b) {
  const u64 row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  const auto read = [=] {
    Vec<u16, 32> rows;
    for (int i = 0; i < 32; i += A_TOO ? 1 : 8) {
      const u64 own = row + i / 16 * 8, k = i % 16, offset = A_TOO ? 128 * k + 2 * own : 128 * own + 2 * k;
      memcpy(&rows[i], swizzled(address_of(a) + offset), A_TOO ? 2 : 16);
    }
    return rows;
  };
  // Threads write `a`, which has to be whole when the product starts, and stay so.
  start_product(d, ADD, [=, given = read()](float* products, int column) {
    if (const auto rows = read(); memcmp(&rows, &given, sizeof(rows))) __builtin_trap();
    multiply_rows(products, N, &given, address_of(b), b >> 44, column, is_same<T, Half> ? 'h' : 'b');
  });
}

inline void store_matrices(void* row, const Vec<u32, 4>& words) {
  const char* warp = exchange(&words, sizeof(words));
  const int lane = threadIdx.x % 32;
  const auto word = [&](int i) { return message_of<Vec<u32, 4>>(warp, lane % 8 * 4 + i)[lane / 8]; };
  *static_cast<uint4*>(row) = {word(0), word(1), word(2), word(3)};
}

template <int N> void pin_registers(float (&)[N]) {}
inline void wgmma_fence() { is_fenced() = true; }
inline void wgmma_commit() { is_fenced() = false, commit_group(thread_queue(PRODUCTS)); }
template <int PENDING> void wgmma_wait() {
  note_progress(), give_way();  // so that whoever was told too early that an operand is free overwrites it
  finish_groups(thread_queue(PRODUCTS), PENDING);
  __syncwarp();
}
