// Which keys a query sees.
//
// Query i of a sequence stands at position keys - queries + i, and sees from `left` keys before that to `right` after
// it. The causal rule is right = 0. No length or window exceeds 2^30, so the arithmetic fits an int.
//
// A tree mask replaces the causal rule among the last keys of a short sequence. A query and its key then stand at
// their depth in the tree, and not at i.
//
// Compiled in:
//   TREE   whether there is a tree mask
#pragma once
#include "attention/batch.cuh"
#include "include/range.cuh"

struct Mask {
  int left, right;
  int tree_right, tree_width;  // `right` without the causal rule, and the most queries that the tree mask serves
  View<const u8, 3> tree;      // [sequence, token, key]
  int* depths;                 // [token], from tree_depths.cu. Null where no window makes them matter

  __device__ bool has_tree(const Sequence& sequence) const { return TREE && sequence.queries <= tree_width; }

  // The keys that any of the queries from `first` to `last` may see.
  __device__ Range keys_of(const Sequence& sequence, int first, int last) const {
    const int past = sequence.keys - sequence.queries;
    if (has_tree(sequence)) return {greater(past - left, 0), sequence.keys};
    const int first_key = greater(past + first - left, sequence.hidden_keys());
    return {first_key, lesser(past + last + right, sequence.keys - 1) + 1};
  }

  __device__ Range keys_of(const Sequence& sequence) const { return keys_of(sequence, 0, sequence.queries - 1); }

  // The inverse of keys_of, without a tree mask: the queries that see any of these keys. The first key has to exist.
  __device__ Range queries_of(const Sequence& sequence, Range keys) const {
    const int past = sequence.keys - sequence.queries, last = lesser(keys.end, sequence.keys) - 1;
    return {greater(keys.first - past - right, 0), lesser(last - past + left, sequence.queries - 1) + 1};
  }

  // The keys that all of these queries do see, and that so need no mask.
  __device__ Range keys_of_all(const Sequence& sequence, int first, int last) const {
    const int past = sequence.keys - sequence.queries;
    return has_tree(sequence) ? Range{greater(past + last - left, 0), past} : keys_of(sequence, last, first);
  }

  // Whether the tree mask shows a key to a query. The key has to be within the query's keys_of.
  __device__ bool tree_shows(const Sequence& sequence, int query, int key) const {
    if (!has_tree(sequence)) return true;
    const auto depth = [&](int i) { return depths && i >= 0 ? depths[sequence.first_query + i] : i; };
    const int branch = key - (sequence.keys - sequence.queries), distance = depth(query) - depth(branch);
    const bool in_window = -tree_right <= distance && distance <= left;
    return in_window && (branch < 0 || *tree.row(sequence.index, sequence.first_query + query, branch));
  }
};
