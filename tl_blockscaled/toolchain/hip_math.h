// The functions of activations that HIP takes from AMD's device library. They need only `expf`.
#pragma once

HIP_INLINE float tanhf(float x) {
  const float magnitude = __builtin_fabsf(x), square = x * x;
  if (!(magnitude < 0.25f)) return __builtin_copysignf(1 - 2 / (expf(2 * magnitude) + 1), x);
  // That would cancel near zero, where five terms of the series are enough.
  return x * (1 + square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835)))));
}

HIP_INLINE float erff(float x) {
  const float magnitude = __builtin_fabsf(x), square = x * x;
  if (magnitude < 1) {
    float series = 1;
#pragma unroll
    for (int n = 10; n > 0; --n) series = 1 - square * series * ((2.0f * n - 1) / (n * (2.0f * n + 1)));
    return 1.12837917f * x * series;
  }
  // Abramowitz and Stegun, 7.1.26.
  const float t = 1 / (1 + 0.3275911f * magnitude);
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return __builtin_copysignf(1 - tail * expf(-square), x);
}
