// UsedRows: cuts each sequence of a packed batch into four, so that plain offsets can leave some of its rows out.
//
//   part      0              1           2                3
//   queries   none           used ones   unused ones      none
//   keys      left padding   used ones   none             unused ones
#include "include/offsets.cuh"

// An optional array with a number of rows for each sequence.
struct Counts {
  Indices<1> values;
  Fault bad_count;

  // A count outside [0, most] is reported, and taken as 0.
  __device__ int checked(i64 sequence, int most, int if_absent) const {
    const i64 count = values.bytes.data ? values(sequence) : if_absent;
    return in_range(count, most + 1) ? count : (bad_count.report(sequence, count), 0);
  }
};

struct Params {
  PackedOffsets<Indices<1>> query_offsets, key_offsets;
  Counts used_queries, used_keys, pads;
  int *query_parts, *key_parts;  // [4 * sequences + 1]
  i64 sequences;
  Pdl pdl;
};

extern "C" __global__ void __launch_bounds__(THREADS) used_rows(const __grid_constant__ Params p) {
  const i64 i = thread_index();
  begin_kernel(p.pdl);
  if (i > p.sequences) return;
  p.query_offsets.check(i, true);
  p.key_offsets.check(i, true);
  const int first_query = p.query_offsets[i], first_key = p.key_offsets[i];
  int *const query_parts = p.query_parts + 4 * i, *const key_parts = p.key_parts + 4 * i;
  query_parts[0] = first_query, key_parts[0] = first_key;
  if (i == p.sequences) return;

  const int queries = greater(p.query_offsets[i + 1] - first_query, 0);
  const int keys = greater(p.key_offsets[i + 1] - first_key, 0);
  const int used_queries = p.used_queries.checked(i, queries, queries), used_keys = p.used_keys.checked(i, keys, keys);
  const int pad = p.pads.checked(i, used_keys, 0);
  query_parts[1] = first_query, key_parts[1] = first_key + pad;
  query_parts[2] = first_query + used_queries, key_parts[2] = first_key + used_keys;
  query_parts[3] = first_query + queries, key_parts[3] = first_key + used_keys;
}
