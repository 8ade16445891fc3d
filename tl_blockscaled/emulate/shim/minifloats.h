// What TileLang's own FP8 and FP4 headers use of CUDA's.
#pragma once
#include "floats.h"

#define __CUDA_ALIGN__ __align__

using __nv_fp8_storage_t = uchar;
using __nv_fp6_storage_t = uchar;
using __nv_fp4_storage_t = uchar;
using __nv_fp4x2_storage_t = uchar;
using __nv_fp8x2_storage_t = ushort;
using __nv_fp4x4_storage_t = ushort;
using __nv_fp8x4_storage_t = uint;

using __nv_fp8_interpretation_t = emu::Type;
using __nv_fp4_interpretation_t = emu::Type;
constexpr emu::Type __NV_E4M3 = emu::Type::e4m3, __NV_E5M2 = emu::Type::e5m2, __NV_E2M1 = emu::Type::e2m1,
                    __NV_E2M3 = emu::Type::e2m3, __NV_E3M2 = emu::Type::e3m2;
constexpr int __NV_NOSAT = 0, __NV_SATFINITE = emu::satfinite;
constexpr emu::Rounding cudaRoundNearest = emu::Rounding::rn, cudaRoundZero = emu::Rounding::rz,
                        cudaRoundPosInf = emu::Rounding::rp;

namespace tl {
using float_e4m3_t = emu::Narrow<emu::Type::e4m3, uchar, emu::satfinite>;
using float_e5m2_t = emu::Narrow<emu::Type::e5m2, uchar, emu::satfinite>;
}
using __nv_fp8_e8m0 = emu::Narrow<emu::Type::ue8m0, uchar, emu::satfinite, emu::Rounding::rp>;
using __nv_fp4_e2m1 = emu::Narrow<emu::Type::e2m1, uchar, emu::satfinite>;
struct __nv_fp4x2_e2m1 { uchar __x; };

namespace emu {

template <class Half> struct Raw {
  ushort x;
  operator Half() const { return Half::bitcast(x); }
};
template <class Half> struct RawPair {
  ushort x, y;
  operator Pair<Half>() const { return {Half::bitcast(x), Half::bitcast(y)}; }
};

inline double value_of(double value) { return value; }
template <class Half> inline double value_of(Raw<Half> raw) { return decode(Half::type, raw.x); }
template <class Both> inline double2 values_of(Both both) { return {both.x, both.y}; }
template <class Half> inline double2 values_of(RawPair<Half> raw) { return {decode(Half::type, raw.x), decode(Half::type, raw.y)}; }

template <class T> inline uchar narrow(T source, int modifiers, Type to, Rounding rounding = Rounding::rn) {
  return encode(to, value_of(source), rounding, modifiers);
}
template <class T> inline ushort narrow_pair(T source, int modifiers, Type to, Rounding rounding = Rounding::rn) {
  const double2 both = values_of(source);
  return narrow(both.x, modifiers, to, rounding) | narrow(both.y, modifiers, to, rounding) << (to == Type::e2m1 ? 4 : 8);
}
template <class Half> inline Raw<Half> widen(Reg code, Type from) { return {ushort(convert(Half::type, from, Rounding::rn, 0, code))}; }
template <class Half> inline RawPair<Half> widen_pair(Reg codes, Type from) {
  return widened<RawPair<Half>>(convert_pair(Half::type, from, Rounding::rn, 0, codes));
}

}  // namespace emu

using __half_raw = emu::Raw<half_t>;
using __half2_raw = emu::RawPair<half_t>;
using __nv_bfloat16_raw = emu::Raw<bfloat16_t>;
using __nv_bfloat162_raw = emu::RawPair<bfloat16_t>;

#define EMU_NARROWING(source, suffix, narrow)                                                                        \
  template <class T> inline auto __nv_cvt_##source##_to_fp8##suffix(T x, int saturation, emu::Type to) {             \
    return emu::narrow(x, saturation, to);                                                                           \
  }                                                                                                                  \
  template <class T> inline auto __nv_cvt_##source##_to_fp4##suffix(T x, emu::Type to, emu::Rounding rounding) {     \
    return emu::narrow(x, emu::satfinite, to, rounding);                                                             \
  }                                                                                                                  \
  template <class T> inline auto __nv_cvt_##source##_to_e8m0##suffix(T x, int saturation, emu::Rounding rounding) {  \
    return emu::narrow(x, saturation, emu::Type::ue8m0, rounding);                                                   \
  }
EMU_NARROWING(float, , narrow) EMU_NARROWING(double, , narrow) EMU_NARROWING(halfraw, , narrow)
EMU_NARROWING(bfloat16raw, , narrow) EMU_NARROWING(float2, x2, narrow_pair) EMU_NARROWING(double2, x2, narrow_pair)
EMU_NARROWING(halfraw2, x2, narrow_pair) EMU_NARROWING(bfloat16raw2, x2, narrow_pair)
EMU_NARROWING(bfloat162raw, x2, narrow_pair)

#define __nv_cvt_fp8_to_halfraw emu::widen<half_t>
#define __nv_cvt_fp6_to_halfraw emu::widen<half_t>
#define __nv_cvt_fp4_to_halfraw emu::widen<half_t>
#define __nv_cvt_fp8x2_to_halfraw2 emu::widen_pair<half_t>
#define __nv_cvt_fp4x2_to_halfraw2 emu::widen_pair<half_t>
#define __nv_cvt_e8m0_to_bf16raw(code) emu::widen<bfloat16_t>(code, emu::Type::ue8m0)
#define __nv_cvt_e8m0x2_to_bf162raw(codes) emu::widen_pair<bfloat16_t>(codes, emu::Type::ue8m0)
