// The slots of a paged cache that tokens go to.
#pragma once
#include "include/core.cuh"

struct Slots {
  Indices<1> mapping;
  i64 count, capacity, skipped;
  Fault bad_slot;

  // Negative for padding.
  __device__ i64 of(i64 token) const {
    const i64 slot = token < count ? mapping(token) : -1;
    return slot == skipped ? -1 : slot;
  }

  // Of a token's threads, the one that `reports` records a slot past the cache.
  __device__ bool accepts(i64 slot, i64 token, bool reports) const {
    if (slot >= capacity && reports) bad_slot.report(token, slot);
    return slot < capacity;
  }
};
