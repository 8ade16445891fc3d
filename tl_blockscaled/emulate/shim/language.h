// CUDA's keywords, vector types and scalar intrinsics for a host compiler. No heavy header: each costs every build.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include <type_traits>

#include "../models/operands.h"
#include "machine.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition)
// g++ does not report the store of a call's result, unless the call is inlined.
#define EMU_INLINE __attribute__((always_inline)) inline

using uint = unsigned;
using uchar = unsigned char;
using ushort = unsigned short;

#define EMU_VECTORS(name, T)                                                         \
  struct name##1 { T x; };                                                           \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                               \
  struct name##3 { T x, y, z; };                                                     \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };    \
  EMU_INLINE name##1 make_##name##1(T x) { return {x}; }                             \
  EMU_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  EMU_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
  EMU_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(char, signed char) EMU_VECTORS(uchar, uchar) EMU_VECTORS(short, short) EMU_VECTORS(ushort, ushort)
EMU_VECTORS(int, int) EMU_VECTORS(uint, uint) EMU_VECTORS(longlong, long long)
EMU_VECTORS(ulonglong, unsigned long long) EMU_VECTORS(float, float) EMU_VECTORS(double, double)

using dim3 = emu::Index;
extern const dim3 threadIdx, blockIdx, blockDim, gridDim;

struct alignas(64) CUtensorMap { char opaque[128]; };

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define INFINITY CUDART_INF_F
#define NAN CUDART_NAN_F
#define assert(condition) ((condition) ? void() : emu::trap("fails the assertion " #condition))

extern "C" int printf(const char *, ...);
inline void __trap() { emu::trap("traps"); }

inline void *memcpy(void *to, const void *from, size_t bytes) {
  for (size_t byte = 0; byte < bytes; ++byte) static_cast<char *>(to)[byte] = static_cast<const char *>(from)[byte];
  return to;
}

#define EMU_UNARY(name) extern "C" { float name##f(float) noexcept; double name(double) noexcept; }
EMU_UNARY(exp) EMU_UNARY(exp2) EMU_UNARY(exp10) EMU_UNARY(expm1) EMU_UNARY(log) EMU_UNARY(log2) EMU_UNARY(log10)
EMU_UNARY(log1p) EMU_UNARY(sqrt) EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos)
EMU_UNARY(atan) EMU_UNARY(sinh) EMU_UNARY(cosh) EMU_UNARY(tanh) EMU_UNARY(erf) EMU_UNARY(fabs) EMU_UNARY(floor)
EMU_UNARY(ceil) EMU_UNARY(trunc) EMU_UNARY(round) EMU_UNARY(rint) EMU_UNARY(nearbyint)
#define EMU_BINARY(name) extern "C" { float name##f(float, float) noexcept; double name(double, double) noexcept; }
EMU_BINARY(pow) EMU_BINARY(fmod) EMU_BINARY(atan2) EMU_BINARY(copysign) EMU_BINARY(hypot)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
extern "C" float ldexpf(float, int) noexcept;

#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf
#define __fsqrt_rn sqrtf
#define __fmaf_rn fmaf
#define __frsqrt_rn rsqrtf
#define __fdividef __fdiv_rn
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }

inline uint __float_as_uint(float x) { return __builtin_bit_cast(uint, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(uint x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

namespace emu {
inline float compute_f32(Operation operation, Rounding rounding, float a, float b = 0, float c = 0) {
  return __uint_as_float(compute(operation, Type::f32, 1, rounding, 0, to_register(a), to_register(b), to_register(c)));
}
}  // namespace emu

#define EMU_ROUNDED(suffix, mode)                                                                                      \
  inline float __fadd_##suffix(float a, float b) { return emu::compute_f32(emu::Operation::add, emu::Rounding::mode, a, b); } \
  inline float __fsub_##suffix(float a, float b) { return emu::compute_f32(emu::Operation::sub, emu::Rounding::mode, a, b); } \
  inline float __fmul_##suffix(float a, float b) { return emu::compute_f32(emu::Operation::mul, emu::Rounding::mode, a, b); } \
  inline float __fdiv_##suffix(float a, float b) { return emu::compute_f32(emu::Operation::div, emu::Rounding::mode, a, b); } \
  inline float __fmaf_##suffix(float a, float b, float c) { return emu::compute_f32(emu::Operation::fma, emu::Rounding::mode, a, b, c); }
EMU_ROUNDED(rz, rz) EMU_ROUNDED(ru, rp) EMU_ROUNDED(rd, rm)

#define EMU_TO_INTEGER(suffix, mode)                                                                              \
  inline int __float2int_##suffix(float x) {                                                                      \
    return emu::convert_to_integer(emu::Type::f32, emu::Rounding::mode, INT32_MIN, INT32_MAX, __float_as_uint(x)); \
  }                                                                                                               \
  inline uint __float2uint_##suffix(float x) {                                                                    \
    return emu::convert_to_integer(emu::Type::f32, emu::Rounding::mode, 0, UINT32_MAX, __float_as_uint(x));        \
  }
EMU_TO_INTEGER(rn, rn) EMU_TO_INTEGER(rz, rz) EMU_TO_INTEGER(ru, rp) EMU_TO_INTEGER(rd, rm)

// A NaN loses, and -0 is less than +0.
template <class A, class B, class Both = decltype(A() + B())> inline Both max(A a, B b) {
  if constexpr (std::is_floating_point_v<Both>) return a != a || (a == b && signbit(a)) || a < b ? b : a;
  else return Both(a) < Both(b) ? b : a;
}
template <class A, class B, class Both = decltype(A() + B())> inline Both min(A a, B b) {
  if constexpr (std::is_floating_point_v<Both>) return a != a || (a == b && signbit(b)) || b < a ? b : a;
  else return Both(b) < Both(a) ? b : a;
}
inline float fmaxf(float a, float b) { return max(a, b); }
inline float fminf(float a, float b) { return min(a, b); }
template <class T> inline T abs(T x) { return x <= T(0) ? T(0) - x : x; }

inline int __popc(uint x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(uint x) { return __builtin_ffs(x); }
inline uint __umulhi(uint a, uint b) { return uint64_t(a) * b >> 32; }
inline uint __byte_perm(uint low, uint high, uint selector) { return emu::prmt(low, high, selector & 0x7777); }
inline uint __funnelshift_l(uint low, uint high, uint shift) { return (uint64_t(high) << 32 | low) << shift % 32 >> 32; }
inline uint __funnelshift_r(uint low, uint high, uint shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }
inline uint __vimin3_u32(uint a, uint b, uint c) { return min(min(a, b), c); }
inline uint __vimax3_u32(uint a, uint b, uint c) { return max(max(a, b), c); }
template <class T> EMU_INLINE T __ldg(const T *pointer) { return *pointer; }

inline size_t __cvta_generic_to_shared(const void *pointer) { return emu::to_shared(pointer); }
inline void *__cvta_shared_to_generic(size_t address) { return emu::from_shared(address); }
inline size_t __cvta_generic_to_global(const void *pointer) { return size_t(pointer); }
inline size_t __cvta_generic_to_local(const void *pointer) { return size_t(pointer); }

namespace emu {

template <class To, class From> inline To widened(From from) {
  union { To to; char bytes[sizeof(To)]; } both = {};
  memcpy(both.bytes, &from, sizeof from < sizeof(To) ? sizeof from : sizeof(To));
  return both.to;
}

// Becomes whatever parameter it is passed to.
struct Argument {
  const char *bytes;
  template <class T> operator T() const { return *reinterpret_cast<const T *>(bytes); }
};

}  // namespace emu
