// The order in which tiles of keys add to a tile's dQ.
//
// Tasks take turns, so that the additions come in the same order on every run. That also saves two passes over the
// float32 sums: the first task stores where the others add, and the last one rounds the total and writes the result.
//
// Compiled in:
//   ORDERED   false if the tasks between the first and the last may add in any order
#pragma once
#include "attention/backward/steps.cuh"

// The turn at a tile's dQ is a counter: twice the number of the tile of keys that is next, plus 1 while that is the
// first. Each passes it on to the next one that has a step there, so those that a mask hides cost nothing.
struct Turn {
  u32* counter;
  u32 own, distance;
  bool is_last, is_first;

  __device__ static u32 start_at(int key_tile) { return 2 * key_tile + 1; }

  __device__ Turn(const Backward& p, const Step& step, int round = 0)
      : counter(p.turns_of(step.task.sequence, step.head, step.first_query) + round),
        own(step.task.key_tile()), distance(step.distance), is_last(step.flags & COMPLETES) {}

  // Waits until this task may add. One thread calls it.
  __device__ void take() {
    for (;; sleep_briefly()) {
      const u32 value = load_and_acquire(counter);
      is_first = value % 2;
      if (value / 2 == own || !(ORDERED || is_first || is_last)) return;
    }
  }

  __device__ void pass() const { add_and_release(counter, 2 * distance - is_first); }
};
