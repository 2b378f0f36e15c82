// Runs one launch on the CPU, a fiber to a thread. Linked with a module, and built with ASan and UBSan.
//
// Standard input: kernel, grid x and y, threads, cluster size, dynamic shared bytes, whether to run threads last to
// first, whether a warp runs ahead, the parameters in hex, and for each view that the kernel may touch: a file
// descriptor, that file's address and size, the view's ends, and whether it may be read before the PDL wait.
// It prints when the kernel let the next one start: "before its wait", "after its wait" or "never".
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "cuda.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Queue {
  struct Work {
    void (*run)(const void*);
    std::vector<char> closure;
  };
  std::vector<Work> open;
  std::deque<std::vector<Work>> groups;
};

namespace {

[[noreturn]] void fail(const char* problem) {
  fprintf(stderr, "emulator: %s\n", problem);
  exit(1);
}

std::vector<Kernel*>& kernels() {
  static std::vector<Kernel*> all;
  return all;
}

enum State { UNSTARTED, READY, AT_WARP, AT_BLOCK, AT_CLUSTER, AT_PREVIOUS_KERNEL, DONE };
constexpr int MAX_THREADS = 4096, STACK_BYTES = 1 << 16;

Kernel* kernel;
alignas(64) unsigned char parameters[4096];
int backwards, runs_ahead;
// The blocks of a cluster run together, and their threads are numbered through.
unsigned cluster_size, cluster_threads;
unsigned long first_block;
State state[MAX_THREADS];
bool exchanging[MAX_THREADS];
// A fiber is started with ucontext, but switched to with GCC's own longjmp, which makes no system call.
void *scheduler[5], *fiber[MAX_THREADS][5];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
// Two sets of mailboxes in turn: a thread may post again while others still read.
char mailboxes[2][MAX_THREADS * MAILBOX_BYTES];
int turn[MAX_THREADS];
unsigned step, running;  // the running thread's place in the order, and its number
bool progress;
bool has_waited[MAX_THREADS], any_has_waited, released, released_early;

Queue thread_queues[MAX_THREADS][UNITS];
std::map<const void*, Queue> barrier_queues;
alignas(1024) char shared_memory[8][SHARED_SPACING];
int shared_bytes;
std::set<void*> poisoned;

struct View { unsigned long base, size, low, high, settled; };
std::vector<View> views;
bool previous_kernel_runs;

void let_previous_kernel_run(bool runs) {
  if (runs == previous_kernel_runs) return;
  for (const View& view : views)
    if (!view.settled) mprotect((void*)view.base, view.size, runs ? PROT_NONE : PROT_READ | PROT_WRITE);
  static struct sigaction sanitizers, own = [] {
    struct sigaction action = {};
    action.sa_handler = [](int) { fail("an access to global memory before the wait for the previous kernel"); };
    return action;
  }();
  sigaction(SIGSEGV, runs ? &own : &sanitizers, runs ? &sanitizers : nullptr);
  previous_kernel_runs = runs;
}

[[noreturn, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

unsigned thread_at(unsigned place) { return backwards ? cluster_threads - 1 - place : place; }

void enter(unsigned thread) {
  const unsigned long block = first_block + thread / blockDim.x;
  running = thread;
  threadIdx.x = thread % blockDim.x;
  blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x), 0};
}

// A fiber whose thread ends goes on with the next one, so a kernel with no barriers costs one switch per block.
void run_threads() {
  while (true) {
    state[running] = READY;
    kernel->run(parameters);
    state[running] = DONE;
    progress = true;
    if (step + 1 == cluster_threads || state[thread_at(step + 1)] != UNSTARTED) jump(scheduler);
    enter(thread_at(++step));
  }
}

[[gnu::noipa]] void wait_at(State barrier) {
  state[running] = barrier;
  if (!__builtin_setjmp(fiber[running])) jump(scheduler);
}

// Runs the current thread until it gives way.
[[gnu::noipa]] void resume() {
  if (__builtin_setjmp(scheduler)) return;
  if (state[running] == READY) jump(fiber[running]);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[step], 0, STACK_BYTES};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

// In each run of `count` threads, frees them if all that still run have reached `barrier`.
void release(unsigned count, State barrier) {
  for (unsigned first = 0; first < cluster_threads; first += count) {
    State *begin = state + first, *end = begin + count;
    const auto waiting = std::count(begin, end, barrier), done = std::count(begin, end, DONE);
    if (waiting == 0 || waiting + done < count) continue;
    if (done && std::count(exchanging + first, exchanging + first + count, true))
      fail("a warp shuffles after some of its threads have returned");
    std::replace(begin, end, barrier, READY);
    progress = true;
  }
}

void run_cluster() {
  std::fill_n(state, cluster_threads, UNSTARTED);
  std::fill_n(turn, cluster_threads, 0);
  std::fill_n(has_waited, cluster_threads, false);
  poisoned.clear();
  for (unsigned rank = 0; rank < cluster_size; ++rank) memset(shared_memory[rank], POISON, shared_bytes);
  do {
    progress = false;
    for (step = 0; step < cluster_threads; ++step) {
      if (state[thread_at(step)] == UNSTARTED || state[thread_at(step)] == READY) enter(thread_at(step)), resume();
      State* warp = state + thread_at(step) / 32 * 32;
      if (runs_ahead && step % 32 == 31 && std::count(warp, warp + 32, AT_WARP) == 32)
        std::fill_n(warp, 32, READY), step -= 32, progress = true;
    }
    release(cluster_threads, AT_CLUSTER);
    release(blockDim.x, AT_BLOCK);
    release(32, AT_WARP);
    if (!progress && previous_kernel_runs) {
      let_previous_kernel_run(false);
      std::replace(state, state + cluster_threads, AT_PREVIOUS_KERNEL, READY);
      progress = true;
    }
  } while (progress);
  if (std::count(state, state + cluster_threads, DONE) != cluster_threads) fail("threads wait at different barriers");
  for (auto& [barrier, queue] : barrier_queues)
    if (!queue.groups.empty()) fail("a block has ended with a copy in flight");
  for (unsigned thread = 0; thread < cluster_threads; ++thread)
    for (Queue& queue : thread_queues[thread]) queue.open.clear(), queue.groups.clear();
}

// Near a view, ASan catches a stray access. Further away, nothing is mapped.
void map_views() {
  int file;
  for (View v; scanf("%d %lu %lu %lu %lu %lu", &file, &v.base, &v.size, &v.low, &v.high, &v.settled) == 6;) {
    views.push_back(v);
    if (mmap((void*)v.base, v.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
      fail("cannot map an array");
    const unsigned long margin = 1 << 16;
    ASAN_POISON_MEMORY_REGION((void*)((v.low - margin) & ~7ul), margin + 8);
    ASAN_POISON_MEMORY_REGION((void*)(v.high & ~7ul), margin);
  }
  for (const View& v : views) ASAN_UNPOISON_MEMORY_REGION((void*)v.low, v.high - v.low);
}

}  // namespace

Kernel::Kernel(const char* name, int parameter_bytes, void (*run)(const void*))
    : name(name), parameter_bytes(parameter_bytes), run(run) {
  kernels().push_back(this);
}

void __syncthreads() { wait_at(AT_BLOCK); }
void __syncwarp() { wait_at(AT_WARP); }

void cluster_sync() { wait_at(AT_CLUSTER); }
unsigned cluster_rank() { return running / blockDim.x; }

void give_way() { wait_at(READY); }
void note_progress() { progress = true; }

void wait_for_previous_kernel() {
  if (previous_kernel_runs) wait_at(AT_PREVIOUS_KERNEL);
  has_waited[running] = any_has_waited = true;
}

void launch_dependents() { released = true, released_early |= !has_waited[running]; }

char* dynamic_shared_bytes() { return shared_memory[cluster_rank()]; }

void poison_once_a_block(void* memory, int size) {
  if (poisoned.insert(memory).second) memset(memory, POISON, size);
}

Queue& thread_queue(Unit unit) { return thread_queues[running][unit]; }
Queue& barrier_queue(const void* barrier) { return barrier_queues[barrier]; }

void defer_bytes(Queue& queue, void (*run)(const void*), const void* closure, int size) {
  queue.open.push_back({run, std::vector<char>((const char*)closure, (const char*)closure + size)});
}

void commit_group(Queue& queue) {
  queue.groups.push_back(std::exchange(queue.open, {}));
  progress = true;
}

void finish_groups(Queue& queue, int pending) {
  for (; int(queue.groups.size()) > pending; queue.groups.pop_front(), progress = true)
    for (const Queue::Work& work : queue.groups.front()) work.run(work.closure.data());
}

void hand_over(Queue& from, Queue& to) {
  commit_group(from);
  for (; !from.groups.empty(); from.groups.pop_front()) to.groups.push_back(std::move(from.groups.front()));
}

void expect_in_view(const void* pointer) {
  const auto address = (unsigned long)pointer;
  if (std::none_of(views.begin(), views.end(),
                   [=](const View& view) { return view.low <= address && address < view.high; }))
    fail("a peek or a prefetch outside the arrays");
}

void expect_running(unsigned rank) {
  if (std::count(state + rank * blockDim.x, state + (rank + 1) * blockDim.x, DONE) == blockDim.x)
    fail("an access to the shared memory of a block that has ended");
}

template <class Bits, class Widen>
static void multiply_rows_of(float* products, int count, const Bits* rows, unsigned long b, int panel_bytes, int column,
                             Widen widen) {
  constexpr int DEPTH = 32 / sizeof(Bits);
  float left[2][DEPTH];
  for (int i = 0; i < 2 * DEPTH; ++i) left[i / DEPTH][i % DEPTH] = widen(rows[i]);
  const unsigned long step = panel_bytes ? 128 : sizeof(Bits);
  const unsigned long end = (unsigned long)dynamic_shared_bytes() + shared_bytes;
  for (int i = 0; i < count / 2; ++i) {
    const int n = column + i / 2 * 8 + i % 2;
    unsigned long at = b + (panel_bytes ? n / 64 * panel_bytes + n % 64 * 2 : 128 * n);
    if (at + (DEPTH - 1) * step >= end) fail("a wgmma reads past the shared memory");
    float upper = 0, lower = 0;
    for (int k = 0; k < DEPTH; ++k, at += step) {
      const float right = widen(*(const Bits*)(at ^ (at >> 3 & 0x70)));
      upper += left[0][k] * right, lower += left[1][k] * right;
    }
    products[i / 2 * 4 + i % 2] = upper, products[i / 2 * 4 + 2 + i % 2] = lower;
  }
}

void multiply_rows(float* products, int count, const void* rows, unsigned long b, int panel_bytes, int column,
                   char type) {
  static const auto fp8_values = [] {
    std::vector<float> all(256, NAN);
    for (int code = 0; code < 127; ++code) {
      all[code] = code < 8 ? ldexpf(code, -9) : ldexpf(8 + code % 8, code / 8 - 10);
      all[code + 128] = -all[code];
    }
    return all;
  }();
  static const auto half_values = [] {
    std::vector<float> all(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) all[bits] = half_to_float(bits);
    return all;
  }();
  const auto multiply = [&](auto* typed, auto widen) {
    multiply_rows_of(products, count, typed, b, panel_bytes, column, widen);
  };
  if (type == 'e') multiply((const unsigned char*)rows, [&](int bits) { return fp8_values[bits]; });
  else if (type == 'h') multiply((const unsigned short*)rows, [&](int bits) { return half_values[bits]; });
  else multiply((const unsigned short*)rows, [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); });
}

void add_floats(float* to, const float* from, int count) {
  for (int i = 0; i < count; ++i) to[i] += from[i];
}

const char* exchange(const void* message, int size) {
  const unsigned thread = running;
  char* boxes = mailboxes[turn[thread] ^= 1];
  memcpy(boxes + thread * MAILBOX_BYTES, message, size);
  exchanging[thread] = true;
  wait_at(AT_WARP);
  exchanging[thread] = false;
  return boxes + thread / 32 * 32 * MAILBOX_BYTES;
}

float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const unsigned wide = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float size = exponent ? __builtin_bit_cast(float, wide) : fraction * 0x1p-24f;
  return bits & 0x8000 ? -size : size;
}

unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

void exchange_transposed(unsigned (&words)[4], const uint4& row) {
  struct Row { unsigned short element[8]; };
  const char* rows = exchange(&row, sizeof(row));
  const int top = threadIdx.x % 4 * 2, column = threadIdx.x % 32 / 4;
  for (int i = 0; i < 4; ++i)
    words[i] = message_of<Row>(rows, 8 * i + top).element[column] |
               unsigned(message_of<Row>(rows, 8 * i + top + 1).element[column]) << 16;
}

void mma(float* d, const unsigned (&a)[4], const unsigned (&b)[2], bool bfloat) {
  const auto widen = [=](unsigned bits) {
    return bfloat ? __builtin_bit_cast(float, bits << 16) : half_to_float(bits);
  };
  struct Fragments { float a[4][2], b[2][2]; } own;
  for (int i = 0; i < 8; ++i) own.a[i / 2][i % 2] = widen(a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; ++i) own.b[i / 2][i % 2] = widen(b[i / 2] >> i % 2 * 16);
  const char* warp = exchange(&own, sizeof(own));
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int holder = 0; holder < 4; ++holder) {
    const auto left = message_of<Fragments>(warp, 4 * row + holder);
    for (int i = 0; i < 4; ++i) {
      const auto right = message_of<Fragments>(warp, 4 * (column + i % 2) + holder);
      for (int k = 0; k < 4; ++k) d[i] += left.a[k / 2 * 2 + i / 2][k % 2] * right.b[k / 2][k % 2];
    }
  }
}

int main() {
  char name[128];
  int bytes;
  if (scanf("%127s %u %u %u", name, &gridDim.x, &gridDim.y, &blockDim.x) != 4 ||
      scanf("%u %d %d %d %d", &cluster_size, &shared_bytes, &backwards, &runs_ahead, &bytes) != 5)
    fail("cannot read the launch");
  gridDim.z = blockDim.y = blockDim.z = 1;
  for (Kernel* candidate : kernels())
    if (strcmp(candidate->name, name) == 0) kernel = candidate;
  if (!kernel) fail("no such kernel");
  if (bytes != kernel->parameter_bytes) fail("the plan's arguments and the kernel's struct differ in size");
  for (int i = 0; i < bytes; ++i)
    if (scanf("%2hhx", &parameters[i]) != 1) fail("cannot read the parameters");
  map_views();
  for (auto& memory : shared_memory) ASAN_POISON_MEMORY_REGION(memory + shared_bytes, SHARED_SPACING - shared_bytes);

  const unsigned long blocks = (unsigned long)gridDim.x * gridDim.y;
  cluster_threads = cluster_size * blockDim.x;
  for (unsigned long i = 0; i < blocks; i += cluster_size) {
    first_block = backwards ? blocks - cluster_size - i : i;
    let_previous_kernel_run(i < 8 || blocks - i <= 8);  // for the blocks at either end, since it is slow
    run_cluster();
  }
  if (!any_has_waited) fail("the kernel ends without waiting for the previous one, which the next could so overtake");
  puts(released_early ? "before its wait" : released ? "after its wait" : "never");
}
