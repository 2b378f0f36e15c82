// Every probability of an attention call, with its sign set where dropout drops it. FlashAttention returns this matrix
// so that tests can see its mask. It need not be fast, and so a thread computes one element.
//
// Compiled in, beside the constants of the headers:
//   Data, HEADS, GROUP, HEAD_SIZE, THREADS
#include "attention/mask.cuh"
#include "attention/softmax.cuh"

struct Params {
  Batch<> batch;
  Mask mask;
  Scoring scoring;
  View<const Data, 3> query, key;  // [sequence, token, head]
  View<const float, 3> lse;
  Data* matrix;  // [sequence, head, query, key]
  i64 rows, columns;
  Pdl pdl;
};

__device__ inline float signed_probability(const Params& p, const Sequence& sequence, int head, int query, int key) {
  if (query >= sequence.queries || !p.mask.keys_of(sequence, query, query).holds(key)) return 0;
  const Data* own_query = p.query.row(sequence.index, sequence.first_query + query, head);
  const Data* own_key = p.key.row(sequence.index, sequence.first_key + key, head / GROUP);
  float score = 0;
#pragma unroll 1
  for (int first = 0; first < HEAD_SIZE; first += 8) {
    const Vec<float, 8> a = widen<float>(load<8>(own_query + first)), b = widen<float>(load<8>(own_key + first));
    for (int i = 0; i < 8; ++i) score += a[i] * b[i];
  }
  const Bias bias = p.scoring.alibi.of(sequence, head).moved(query, key);
  const float logit = bias.add_to(p.scoring.logit(score, p.scoring.factor(1)), 0, 0);
  const float probability = fast_exp2(logit - *p.lse.row(sequence.index, sequence.first_query + query, head) * LOG2_E);
  const Dropout& dropout = p.scoring.dropout;
  return dropout.keeps(dropout.of(sequence.index, head), query, key) ? probability : -probability;
}

extern "C" __global__ void __launch_bounds__(THREADS) probabilities(const __grid_constant__ Params p) {
  const i64 element = thread_index(), row = element / p.columns, head = row / p.rows;
  begin_kernel(p.pdl);
  if (head / HEADS >= p.batch.sequences) return;
  const float own = signed_probability(p, p.batch[head / HEADS], head % HEADS, row % p.rows, element % p.columns);
  p.matrix[element] = narrow<Data>(own, own)[0];
}
