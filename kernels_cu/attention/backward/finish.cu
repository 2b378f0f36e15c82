// What comes after the main kernel of a backward pass. Many calls need neither of its two jobs, and it returns at once.
//
//   - Where the splits of a group have stored their dK and dV apart, it adds those up, in the order of their heads.
//   - If some gradient is not finite, it repairs the rows that see no cause for that (redo.cuh).
//
// Compiled in, beside the constants of the headers:
//   THREADS, MOST_SPLITS
#include "attention/backward/redo.cuh"
#include "attention/backward/steps.cuh"

struct Params : Backward {
  View<const Data, 4> given_d_out;  // [sequence, token, head, element]
  i64 entries;                      // of the arrays' first axis
  Pdl pdl;
};

constexpr int WARPS = THREADS / 32;

// A task that no query sees has stored nothing, and its gradients are zeros already.
__device__ inline bool has_parts(const Params& p, const Task& task) {
  return p.stores_apart(task.splits) && find_visible(p, task, {task.first_head, NEVER}).exists();
}

// Writes these rows of a task's dK and dV. COUNT threads share the work.
template <int COUNT> __device__ void add_parts(const Params& p, const Task& task, Range rows) {
  constexpr int VECTORS = (HEAD_SIZE + VALUE_SIZE) / 4;
  const Sequence& sequence = task.sequence;
#pragma unroll 1
  for (u32 i = rows.first * VECTORS + threadIdx.x % COUNT; i < rows.end * VECTORS; i += COUNT) {
    const int row = i / VECTORS, column = i % VECTORS * 4, token = sequence.first_key + task.first_key + row;
    Vec<float, 4> parts[MOST_SPLITS] = {}, sum = {};
#pragma unroll
    for (int split = 0; split < MOST_SPLITS; ++split)
      if (split < task.splits) parts[split] = load<4>(p.key_sums_of(task, split, row) + column);
#pragma unroll
    for (int j = 0; j < 4 * MOST_SPLITS; ++j) sum[j % 4] += parts[j / 4][j % 4];
    Data* result = column < HEAD_SIZE ? p.d_key.row(sequence.index, token, task.key_head()) + column
                                      : p.d_value.row(sequence.index, token, task.key_head()) + (column - HEAD_SIZE);
    store<4, true>(result, narrow<Data>(sum));
  }
}

// A block takes one split's task from the list, and adds up an equal share of the tile's rows.
__device__ inline void add_all_parts(const Params& p, u32 tasks) {
  for (u32 i = blockIdx.x; i < tasks; i += gridDim.x) {
    const Task task = p.tasks()[i];
    const int rows = task.key_rows();
    if (has_parts(p, task))
      add_parts<THREADS>(p, task, {rows * task.split / task.splits, rows * (task.split + 1) / task.splits});
  }
}

// The rows that need much work lie close together, so the warps of all blocks take them in turn.
__device__ inline void repair_all_rows(const Params& p, u32 tasks) {
  const i64 first = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = WARPS * gridDim.x;
  for (i64 i = first; i < i64(tasks) * TILE_KEYS; i += warps) {
    const Task task = p.tasks()[i / TILE_KEYS];
    const int row = i % TILE_KEYS;
    if (!task.ends_group() || row >= task.key_rows()) continue;
    if (has_parts(p, task)) add_parts<32>(p, task, {row, row + 1});
    __syncwarp();
    GradientRow<D_KEY>{p, p.given_d_out, task.sequence, task.key_head(), task.first_key + row}.redo_if_spoiled();
    GradientRow<D_VALUE>{p, p.given_d_out, task.sequence, task.key_head(), task.first_key + row}.redo_if_spoiled();
  }
  for (u32 i = first; i < p.entries * p.batch.queries * HEADS; i += warps) {
    const u32 token = i / HEADS, each = p.batch.queries;
    const Sequence sequence = p.batch.sequence_of(QUERY_OFFSETS ? token : token / each);
    const int query = token % each - sequence.first_query;
    if (in_range(query, sequence.queries))
      GradientRow<D_QUERY>{p, p.given_d_out, sequence, int(i % HEADS), query}.redo_if_spoiled();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) finish(const __grid_constant__ Params p) {
  prefetch_parameters(p);
  begin_kernel(p.pdl);
  const TaskList list = p.tasks();
  if (REPAIRS && list.is_spoiled) repair_all_rows(p, list.count);
  else if (p.stores_apart(MOST_SPLITS)) add_all_parts(p, list.count);
}
