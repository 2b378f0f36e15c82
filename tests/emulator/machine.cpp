// Runs one launch on the CPU, a fiber to a thread. Linked with a module, and built with ASan and UBSan.
//
// Standard input: kernel, grid x and y, threads, whether to run them last to first, the parameters in hex, and for each
// view that the kernel may touch: a file descriptor, the address and size of that file, and the view's two ends.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "cuda.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

[[noreturn]] void fail(const char* problem) {
  fprintf(stderr, "emulator: %s\n", problem);
  exit(1);
}

std::vector<Kernel*>& kernels() {
  static std::vector<Kernel*> all;
  return all;
}

enum State { UNSTARTED, READY, AT_WARP, AT_BLOCK, DONE };
constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 15;

Kernel* kernel;
alignas(64) unsigned char parameters[4096];
int backwards;
State state[MAX_THREADS];
bool exchanging[MAX_THREADS];
ucontext_t scheduler, fiber[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
// Two sets of mailboxes in turn: a thread may post again while others still read.
char mailboxes[2][MAX_THREADS * MAILBOX_BYTES];
int turn[MAX_THREADS];
unsigned step;  // the place of the running thread in the order of the block

unsigned thread_at(unsigned place) { return backwards ? blockDim.x - 1 - place : place; }

// A fiber whose thread ends goes on with the next one, so a kernel with no barriers costs one switch per block.
void run_threads() {
  while (true) {
    state[threadIdx.x] = READY;
    kernel->run(parameters);
    state[threadIdx.x] = DONE;
    if (step + 1 == blockDim.x || state[thread_at(step + 1)] != UNSTARTED) return;
    threadIdx.x = thread_at(++step);
  }
}

void wait_at(State barrier) {
  state[threadIdx.x] = barrier;
  swapcontext(&fiber[threadIdx.x], &scheduler);
}

// Frees the threads of [first, first + count) if all that still run have reached `barrier`.
bool release(unsigned first, unsigned count, State barrier) {
  State *begin = state + first, *end = begin + count;
  const auto waiting = std::count(begin, end, barrier), done = std::count(begin, end, DONE);
  if (waiting == 0 || waiting + done < count) return false;
  if (done && std::count(exchanging + first, exchanging + first + count, true))
    fail("a warp shuffles after some of its threads have returned");
  std::replace(begin, end, barrier, READY);
  return true;
}

void run_block() {
  std::fill_n(state, blockDim.x, UNSTARTED);
  std::fill_n(turn, blockDim.x, 0);
  for (bool progress = true; progress;) {
    for (step = 0; step < blockDim.x; ++step) {
      const unsigned thread = threadIdx.x = thread_at(step);
      if (state[thread] == UNSTARTED) {
        getcontext(&fiber[thread]);
        fiber[thread].uc_stack = {stacks[step], 0, STACK_BYTES};
        fiber[thread].uc_link = &scheduler;
        makecontext(&fiber[thread], run_threads, 0);
      }
      if (state[thread] == UNSTARTED || state[thread] == READY) swapcontext(&scheduler, &fiber[thread]);
    }
    progress = release(0, blockDim.x, AT_BLOCK);
    for (unsigned first = 0; first < blockDim.x; first += 32) progress |= release(first, 32, AT_WARP);
  }
  if (std::count(state, state + blockDim.x, DONE) != blockDim.x) fail("threads wait at different barriers");
}

// Near a view, ASan catches a stray access. Further away, nothing is mapped.
void map_views() {
  struct View { unsigned long base, size, low, high; };
  std::vector<View> views;
  int file;
  for (View v; scanf("%d %lu %lu %lu %lu", &file, &v.base, &v.size, &v.low, &v.high) == 5; views.push_back(v)) {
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

const char* exchange(const void* message, int size) {
  const unsigned thread = threadIdx.x;
  char* boxes = mailboxes[turn[thread] ^= 1];
  memcpy(boxes + thread * MAILBOX_BYTES, message, size);
  exchanging[thread] = true;
  wait_at(AT_WARP);
  exchanging[thread] = false;
  return boxes + thread / 32 * 32 * MAILBOX_BYTES;
}

float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

void mma_16x8x16(float* d, const unsigned (&a)[4], const unsigned (&b)[2]) {
  struct Fragments { _Float16 a[4][2], b[2][2]; } own;
  memcpy(own.a, a, sizeof(a));
  memcpy(own.b, b, sizeof(b));
  const char* warp = exchange(&own, sizeof(own));
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int holder = 0; holder < 4; ++holder) {
    const auto left = message_of<Fragments>(warp, 4 * row + holder);
    for (int i = 0; i < 4; ++i) {
      const auto right = message_of<Fragments>(warp, 4 * (column + i % 2) + holder);
      for (int k = 0; k < 4; ++k) d[i] += float(left.a[k / 2 * 2 + i / 2][k % 2]) * float(right.b[k / 2][k % 2]);
    }
  }
}

int main() {
  char name[128];
  int bytes;
  if (scanf("%127s %u %u %u %d %d", name, &gridDim.x, &gridDim.y, &blockDim.x, &backwards, &bytes) != 6)
    fail("cannot read the launch");
  gridDim.z = blockDim.y = blockDim.z = 1;
  for (Kernel* candidate : kernels())
    if (strcmp(candidate->name, name) == 0) kernel = candidate;
  if (!kernel) fail("no such kernel");
  if (bytes != kernel->parameter_bytes) fail("the plan's arguments and the kernel's struct differ in size");
  for (int i = 0; i < bytes; ++i)
    if (scanf("%2hhx", &parameters[i]) != 1) fail("cannot read the parameters");
  map_views();

  const unsigned long blocks = (unsigned long)gridDim.x * gridDim.y;
  for (unsigned long i = 0; i < blocks; ++i) {
    const unsigned long block = backwards ? blocks - 1 - i : i;
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x), 0};
    run_block();
  }
}
