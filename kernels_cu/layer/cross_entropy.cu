// The cross entropy of each row of logits with its label, in one pass over memory.
//
//   for row:
//     peak = max(logits),  log_sum = log(sum(exp(scale * (logits - peak))))
//     loss = log_sum - scale * (logits[label] - peak),  or 0 if the label is ignored
//
// A block takes a row. Each thread keeps a running maximum, and rescales its sum when that grows, as an online softmax
// does. The backward pass gets peak and log_sum apart, since their sum would lose bits where the logits are large.
//
// Compiled in, beside the constants of row_team.cuh:
//   Data     the element type
//   COPIES   whether it also copies the logits
#include "include/numbers.cuh"
#include "include/team.cuh"
#include "layer/row_team.cuh"

struct Params {
  View<const Data, 1> logits;
  Indices<1> labels;
  float* losses;
  View<float, 1> statistics;  // peak and log_sum
  View<Data, 1> copy;
  i64 rows, ignore_index;
  float scale;
  Fault bad_label;
  Pdl pdl;
};

using Block = Team<THREADS, 1>;
constexpr float LOWEST = -0x1.fffffep127f;  // a peak of -inf would turn logits of -inf into NaN

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK) cross_entropy(const __grid_constant__ Params p) {
  __shared__ Block::Mailboxes mailboxes;
  const i64 row = block_index();
  if (row >= p.rows) return;
  const Data* logits = p.logits.row(row);
  const float gain = p.scale * LOG2_E;
  begin_kernel(p.pdl);
  const i64 label = p.labels(row);

  float peak = LOWEST, sum = 0;
  for (int start = 0; start < WIDTH; start += ROUND) {
    Vec<Data, VEC> values[HELD];
    for_each_held(start, [&](int i, int column) { values[i] = load<VEC>(logits + column); });
    const float earlier_peak = peak;
    for_each_held(start, [&](int i, int column) {
      if (COPIES) store(p.copy.row(row) + column, values[i]);
      for (int j = 0; j < VEC; ++j) peak = fmaxf(peak, widen(values[i][j]));
    });
    float added = 0;
    for_each_held(start, [&](int i, int) {
      for (int j = 0; j < VEC; ++j) added += fast_exp2((widen(values[i][j]) - peak) * gain);
    });
    sum = sum * fast_exp2((earlier_peak - peak) * gain) + added;
  }

  Block block = {mailboxes};
  const float row_peak = block.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  sum = block.reduce(sum * fast_exp2((peak - row_peak) * gain), [](float a, float b) { return a + b; });
  if (threadIdx.x > 0) return;

  float log_sum = logf(sum), loss = 0;
  if (label != p.ignore_index) {
    if (in_range(label, WIDTH)) {
      loss = log_sum - p.scale * (widen(logits[label]) - row_peak);
    } else {  // NaN in the loss and in the row's gradient, so that training cannot go on unnoticed
      p.bad_label.report(row, label);
      loss = log_sum = not_a_number();
    }
  }
  p.losses[row] = loss;
  p.statistics.row(row)[0] = row_peak;
  p.statistics.row(row)[1] = log_sum;
}
