"""Spells for AMD the instructions that macros call on every GPU, under the same names."""

from ...formats import E4M3, E5M2

_TO_FOUR_BYTES = r"""
// The conversion does not saturate by itself. Clamped this way, a NaN stays one.
__device__ __forceinline__ float bs_clamp_TYPE(float x) {
  return __builtin_elementwise_minimum(__builtin_elementwise_maximum(x, -MOST), MOST);
}
__device__ __forceinline__ unsigned bs_cvt_TYPEx4(float a, float b, float c, float d) {
  const int low = __builtin_amdgcn_cvt_pk_NAME_f32(bs_clamp_TYPE(a), bs_clamp_TYPE(b), 0, false);
  return __builtin_amdgcn_cvt_pk_NAME_f32(bs_clamp_TYPE(c), bs_clamp_TYPE(d), low, true);
}
template <int upper> __device__ __forceinline__ unsigned bs_widen_TYPEx2(unsigned word) {
  const float low = __builtin_amdgcn_cvt_f32_NAME(word, 2 * upper);
  const float high = __builtin_amdgcn_cvt_f32_NAME(word, 2 * upper + 1);
  return __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_pkrtz(low, high));
}"""

CODES = (
    "".join(
        _TO_FOUR_BYTES.replace("TYPE", kind.name).replace("NAME", name).replace("MOST", f"{kind.max}f")
        for kind, name in ((E4M3, "fp8"), (E5M2, "bf8"))
    )
    + "\n#define __vimin3_u32(a, b, c) min(min(a, b), c)"
)

MAX_OR_NAN = r"""
__device__ __forceinline__ float bs_max_or_nan(float a, float b) {
  return __builtin_elementwise_maximum(a, b);
}"""

HALF_PAIRS = r"""
__device__ __forceinline__ unsigned bs_mul_f16x2(unsigned a, unsigned b) {
  unsigned d;
  asm("v_pk_mul_f16 %0, %1, %2" : "=v"(d) : "v"(a), "v"(b));
  return d;
}
__device__ __forceinline__ unsigned bs_max_f16x2(unsigned a, unsigned b) {
  unsigned d;
  asm("v_pk_max_f16 %0, %1, %2" : "=v"(d) : "v"(a), "v"(b));
  return d;
}
__device__ __forceinline__ unsigned bs_fma_f16x2(unsigned a, unsigned b, unsigned c) {
  unsigned d;
  asm("v_pk_fma_f16 %0, %1, %2, %3" : "=v"(d) : "v"(a), "v"(b), "v"(c));
  return d;
}"""
