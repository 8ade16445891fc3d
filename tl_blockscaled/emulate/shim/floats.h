// The floats narrower than 32 bits, under the names that CUDA, CUTLASS and TileLang give them.
#pragma once
#include "language.h"

namespace emu {

template <Type kind, class Storage, int modifiers = 0, Rounding rounding = Rounding::rn> struct Narrow {
  static constexpr Type type = kind;
  Storage __x;

  Narrow() = default;
  EMU_INLINE explicit Narrow(double value) : __x(encode(type, value, rounding, modifiers)) {}
  EMU_INLINE operator float() const { return decode(type, __x); }
  EMU_INLINE Narrow &operator=(float value) { return *this = Narrow(value); }

  EMU_INLINE static Narrow bitcast(Storage bits) { Narrow value; value.__x = bits; return value; }
  Storage raw() const { return __x; }
  Narrow to_half() const { return *this; }
  Narrow to_nv_bfloat16() const { return *this; }

  EMU_INLINE static Narrow of(Operation operation, Narrow a, Narrow b = {}, Narrow c = {}, int extra = 0) {
    return bitcast(compute(operation, type, 1, Rounding::rn, modifiers | extra, a.__x, b.__x, c.__x));
  }
#define EMU_OPERATOR(symbol, operation)                                                                \
  EMU_INLINE friend Narrow operator symbol(Narrow a, Narrow b) { return of(Operation::operation, a, b); } \
  Narrow &operator symbol##=(Narrow other) { return *this = *this symbol other; }
  EMU_OPERATOR(+, add) EMU_OPERATOR(-, sub) EMU_OPERATOR(*, mul) EMU_OPERATOR(/, div)
  EMU_INLINE friend Narrow operator-(Narrow a) { return of(Operation::neg, a); }
};

template <class Half> struct alignas(4) Pair { Half x, y; };

}  // namespace emu

using half_t = emu::Narrow<emu::Type::f16, ushort>;
using bfloat16_t = emu::Narrow<emu::Type::bf16, ushort>;
using tfloat32_t = emu::Narrow<emu::Type::tf32, uint>;
using half = half_t;
using __half = half_t;
using nv_bfloat16 = bfloat16_t;
using __nv_bfloat16 = bfloat16_t;
using half2 = emu::Pair<half_t>;
using __half2 = half2;
using nv_bfloat162 = emu::Pair<bfloat16_t>;
using __nv_bfloat162 = nv_bfloat162;

namespace cutlass {
using ::bfloat16_t;
using ::half_t;
using ::tfloat32_t;
}

#define EMU_HALF_ARITHMETIC(H, name, name2, tl_name, operation, extra)                                                \
  EMU_INLINE H name(H a, H b = {}, H c = {}) { return H::of(emu::Operation::operation, a, b, c, extra); }             \
  EMU_INLINE emu::Pair<H> name2(emu::Pair<H> a, emu::Pair<H> b = {}, emu::Pair<H> c = {}) {                           \
    return {name(a.x, b.x, c.x), name(a.y, b.y, c.y)};                                                                \
  }                                                                                                                   \
  namespace tl {                                                                                                      \
  EMU_INLINE emu::Pair<H> tl_name(emu::Pair<H> a, emu::Pair<H> b = {}, emu::Pair<H> c = {}) { return name2(a, b, c); } \
  }
#define EMU_ARITHMETIC(name, name2, tl_name, operation, extra)                                                 \
  EMU_HALF_ARITHMETIC(half_t, name, name2, tl_name, operation, extra)                                          \
  EMU_HALF_ARITHMETIC(bfloat16_t, name, name2, tl_name, operation, extra)                                      \
  namespace tl {                                                                                               \
  EMU_INLINE float2 tl_name(float2 a, float2 b = {}, float2 c = {}) {                                          \
    return {emu::compute_f32(emu::Operation::operation, emu::Rounding::rn, a.x, b.x, c.x),                     \
            emu::compute_f32(emu::Operation::operation, emu::Rounding::rn, a.y, b.y, c.y)};                    \
  }                                                                                                            \
  }
EMU_ARITHMETIC(__hadd, __hadd2, add2, add, 0) EMU_ARITHMETIC(__hsub, __hsub2, sub2, sub, 0)
EMU_ARITHMETIC(__hmul, __hmul2, mul2, mul, 0) EMU_ARITHMETIC(__hfma, __hfma2, fma2, fma, 0)
EMU_ARITHMETIC(__hdiv, __h2div, div2, div, 0) EMU_ARITHMETIC(__habs, __habs2, abs2, abs, 0)
EMU_ARITHMETIC(__hmax, __hmax2, max2, max, 0) EMU_ARITHMETIC(__hmax_nan, __hmax2_nan, max2_nan, max, emu::NaN)
EMU_ARITHMETIC(__hmin, __hmin2, min2, min, 0) EMU_ARITHMETIC(__hmin_nan, __hmin2_nan, min2_nan, min, emu::NaN)
#define __hadd_rn __hadd
#define __hsub_rn __hsub
#define __hmul_rn __hmul

#define EMU_HALF_MATH(name) template <class H> EMU_INLINE H h##name(H x) { return H(name##f(x)); }
EMU_HALF_MATH(exp) EMU_HALF_MATH(exp2) EMU_HALF_MATH(log) EMU_HALF_MATH(log2) EMU_HALF_MATH(sqrt) EMU_HALF_MATH(rsqrt)
EMU_HALF_MATH(sin) EMU_HALF_MATH(cos) EMU_HALF_MATH(tanh) EMU_HALF_MATH(erf) EMU_HALF_MATH(floor) EMU_HALF_MATH(ceil)
EMU_HALF_MATH(rint) EMU_HALF_MATH(nearbyint) EMU_HALF_MATH(trunc)

#define EMU_CONVERSIONS(H, name, pair)                                                                      \
  EMU_INLINE H __float2##name(float x) { return H(x); }                                                     \
  EMU_INLINE H __float2##name##_rn(float x) { return H(x); }                                                \
  EMU_INLINE float __##name##2float(H x) { return x; }                                                      \
  EMU_INLINE emu::Pair<H> __floats2##pair##_rn(float x, float y) { return {H(x), H(y)}; }                   \
  EMU_INLINE emu::Pair<H> __float22##pair##_rn(float2 both) { return {H(both.x), H(both.y)}; }              \
  EMU_INLINE float2 __##pair##2float2(emu::Pair<H> both) { return {both.x, both.y}; }                       \
  EMU_INLINE ushort __##name##_as_ushort(H x) { return x.__x; }                                             \
  EMU_INLINE H __ushort_as_##name(ushort bits) { return H::bitcast(bits); }                                 \
  EMU_INLINE H max(H a, H b) { return __hmax(a, b); }                                                       \
  EMU_INLINE H min(H a, H b) { return __hmin(a, b); }                                                       \
  inline uint __pack_half2(H low, H high) { return low.__x | uint(high.__x) << 16; }
EMU_CONVERSIONS(half_t, half, half2) EMU_CONVERSIONS(bfloat16_t, bfloat16, bfloat162)
#define __pack_nv_bfloat162 __pack_half2
namespace tl {
EMU_INLINE float2 __tl_cvt_bf16x2_to_f32x2(nv_bfloat162 both) { return __bfloat1622float2(both); }
}
#define CUDART_INF_FP16 half_t(INFINITY)
#define CUDART_INF_BF16 bfloat16_t(INFINITY)
#define CUDART_NAN_FP16 half_t(NAN)
#define CUDART_NAN_BF16 bfloat16_t(NAN)
