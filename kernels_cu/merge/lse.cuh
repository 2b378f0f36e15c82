// Compiled in:
//   BASE_2   whether exp and log are to base 2
#pragma once

__device__ inline float power(float x) { return BASE_2 ? exp2f(x) : expf(x); }
__device__ inline double power(double x) { return BASE_2 ? exp2(x) : exp(x); }
