// The sequences of a call: where their queries and keys lie, how many there are, and whether those indices are valid.
//
// Compiled in:
//   QUERY_OFFSETS, KEY_OFFSETS   whether sequences are packed, or else are the entries of a batch axis
//   ANY_START                    whether offsets may start above 0
//   LENGTHS, LEFT_PADS           whether arrays say where a sequence's keys end, and where they start
//   EXTRA, EXTRA_LENGTHS         whether a second list of keys follows the first, and whether an array says its length
//   QueryOffset, KeyOffset, Length, LeftPad, ExtraLength   the types of the index arrays
#pragma once
#include "include/offsets.cuh"
#include "include/search.cuh"

struct Sequence {
  int index, first_query, queries, first_key, keys;

  // In a paged cache, keys are numbered from the first slot, so left padding counts among the keys and is masked.
  __device__ int hidden_keys() const { return PAGE_SIZE && LEFT_PADS ? first_key : 0; }
};

// Padding rows act as further sequences, from `sequences` to `count`, which have no keys. With ANY_START, the last of
// those is the rows before the first offset. For EARLY, see TypedIndices.
template <bool EARLY = false> struct Batch {
  int sequences, count;
  // Per sequence, or in total if sequences are packed. With pages, `keys` is the most that a row of the table holds.
  int queries, keys;
  PackedOffsets<TypedIndices<QueryOffset, 1, EARLY>> query_offsets;
  PackedOffsets<TypedIndices<KeyOffset, 1, EARLY>> key_offsets;
  TypedIndices<Length, 1, EARLY> lengths;
  TypedIndices<LeftPad, 1, EARLY> left_pads;
  TypedIndices<ExtraLength, 1, EARLY> extra_lengths;
  i64 added;       // keys that are added to each length
  i64 extra_keys;  // the most keys that the second list holds
  Fault bad_length, bad_left_pad, bad_extra_length;

  __device__ int extra_keys_of(int index) const {
    if (!EXTRA_LENGTHS) return EXTRA ? extra_keys : 0;
    const ExtraLength length = extra_lengths(u32(index));
    return 0 <= length && length <= ExtraLength(extra_keys) ? length : 0;
  }

  // Whatever the arrays hold, the result lies within the queries, the keys and the table.
  __device__ Sequence operator[](int index) const {
    const bool real = index < sequences;
    Sequence sequence{index, 0, queries, 0, real ? keys : 0};
    if (QUERY_OFFSETS) {
      const bool leads = ANY_START && index > sequences;
      sequence.first_query = leads ? 0 : query_offsets[index];
      const int end = real || leads ? query_offsets[leads ? 0 : index + 1] : queries;
      sequence.queries = greater(end - sequence.first_query, 0);
    }
    if (KEY_OFFSETS && real) {
      sequence.first_key = key_offsets[index];
      sequence.keys = greater(key_offsets[index + 1] - sequence.first_key, 0);
    }
    if (LENGTHS) {
      const Length length = real ? lengths(u32(index)) : -1;
      sequence.keys = 0 <= length && length <= keys - int(added) ? length + int(added) : 0;
    }
    if (LEFT_PADS && real) {
      const LeftPad pad = left_pads(u32(index));
      sequence.first_key = 0 <= pad && pad <= sequence.keys - added ? pad : sequence.keys;
      if (!PAGE_SIZE) sequence.keys -= sequence.first_key;
    }
    if (EXTRA && real) sequence.keys += extra_keys_of(index);
    return sequence;
  }

  // Returns the sequence of a query, whose number counts through the whole batch.
  __device__ Sequence sequence_of(int token) const {
    const auto ends_later = [&](u32 i) { return query_offsets[i + 1] > token; };
    return (*this)[QUERY_OFFSETS ? first_true(0, sequences, ends_later) : token];
  }

  // Reports bad indices. Every thread of a kernel calls it, and checks some of the sequences.
  __device__ void check() const {
#pragma unroll 1
    for (i64 i = thread_index(); i <= sequences; i += i64(gridDim.x) * gridDim.y * blockDim.x) {
      if (QUERY_OFFSETS) query_offsets.check(i, ANY_START);
      if (KEY_OFFSETS) key_offsets.check(i, ANY_START);
      if (i == sequences) break;
      const i64 length = LENGTHS ? lengths(i) : keys - added;
      if (LENGTHS && (length < 0 || length > keys - added)) bad_length.report(i, length);
      else if (LEFT_PADS && !in_range(left_pads(i), length + 1)) bad_left_pad.report(i, left_pads(i));
      if (EXTRA_LENGTHS && !in_range(extra_lengths(i), extra_keys + 1)) bad_extra_length.report(i, extra_lengths(i));
    }
  }
};
