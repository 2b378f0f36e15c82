// The barriers of a ring of buffers in shared memory, which some warps fill and others read. Needs sm_90.
#pragma once
#include "include/sm90/mbarrier.cuh"

// The n-th use of the ring, counted from the start of the kernel, takes buffer n % SIZE.
template <u32 SIZE> struct Ring {
  Barrier filled[SIZE], emptied[SIZE];

  __device__ void initialize(int fillers, int readers) {
    for (u32 i = 0; i < SIZE; ++i) filled[i].initialize(fillers), emptied[i].initialize(readers);
  }

  // The warps that fill the ring call this. It returns the barrier on which to announce the new contents.
  __device__ Barrier& wait_until_empty(u32 n) { return emptied[n % SIZE].wait(n / SIZE % 2 ^ 1), filled[n % SIZE]; }

  // Each reading thread waits and releases. One arrival per warp would be no faster, and racecheck cannot follow it.
  __device__ void wait_until_filled(u32 n) { filled[n % SIZE].wait(n / SIZE % 2); }
  __device__ void release(u32 n) { emptied[n % SIZE].arrive(); }
};
