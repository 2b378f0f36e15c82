// The gradient of the cross entropy, from the logits and the statistics of the forward pass. A block takes a row.
//
//   for row, column:
//     softmax = exp(scale * (logit - peak) - log_sum)
//     d_logit = scale * (d_loss * (softmax - (column == label)) + d_lse * softmax + d_sum)
//
// d_loss counts as 0 if the label is ignored. d_lse and d_sum are the gradients of the log-sum-exp and of the sum of
// the scaled logits, which a z-loss and label smoothing use.
//
// Compiled in, beside the constants of row_team.cuh:
//   Data   the element type
#include "include/numbers.cuh"
#include "layer/row_team.cuh"

struct Params {
  View<const Data, 1> logits;
  Indices<1> labels;
  View<const float, 1> statistics, d_losses, d_lse, d_sum;  // the last two may be null
  View<Data, 1> d_logits;                                   // may be the logits
  i64 rows, ignore_index;
  float scale;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS, ONE_BLOCK)
    cross_entropy_backward(const __grid_constant__ Params p) {
  const i64 row = block_index();
  if (row >= p.rows) return;
  begin_kernel(p.pdl);

  const auto scaled = [&](const View<const float, 1>& array) { return array.data ? p.scale * *array.row(row) : 0.0f; };
  const i64 label = p.labels(row);
  const int label_column = in_range(label, WIDTH) ? label : -1;
  const float d_loss = label == p.ignore_index ? 0.0f : scaled(p.d_losses);
  const float d_softmax = d_loss + scaled(p.d_lse), d_sum = scaled(p.d_sum);
  const float peak = p.statistics.row(row)[0], log2_sum = p.statistics.row(row)[1] * LOG2_E, gain = p.scale * LOG2_E;

  for (int start = 0; start < WIDTH; start += ROUND) {
    Vec<Data, VEC> values[HELD];
    for_each_held(start, [&](int i, int column) { values[i] = load<VEC>(p.logits.row(row) + column); });
    for_each_held(start, [&](int i, int column) {
      Vec<float, VEC> result;
      for (int j = 0; j < VEC; ++j) {
        const float softmax = fast_exp2((widen(values[i][j]) - peak) * gain - log2_sum);
        result[j] = d_softmax * softmax + (column + j == label_column ? d_sum - d_loss : d_sum);
      }
      store(p.d_logits.row(row) + column, narrow<Data>(result));
    });
  }
}
