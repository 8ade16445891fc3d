// What HIP, clang's AMDGPU builtins and TileLang's HIP headers add to CUDA's language.
#pragma once
#include "amd.h"
#include "tilelang.h"

#define HUGE_VALF CUDART_INF_F
#define HUGE_VAL CUDART_INF
#define __pack_bfloat162 __pack_half2
#define __builtin_amdgcn_wavefrontsize() EMU_LANES
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_perm emu::v_perm_b32

struct bfloat16x2 { bfloat16_t x, y; };
using float32x16 = float __attribute__((vector_size(64)));

inline unsigned long long __ballot(int vote) { return emu::ballot(~0ull, vote); }
inline int __any(int vote) { return __ballot(vote) != 0; }
inline int __all(int vote) { return __ballot(!vote) == 0; }

#define EMU_WAVE_SHUFFLE(name, mode)                                                                             \
  template <class T> inline T __##name(T value, int selector, int width = EMU_LANES) {                           \
    return emu::widened<T>(emu::shuffle(emu::Shuffle::mode, ~0ull, emu::widened<emu::Reg>(value), selector, width)); \
  }                                                                                                              \
  namespace tl {                                                                                                 \
  template <class T> inline T name(T value, int selector, int width = EMU_LANES) { return __##name(value, selector, width); } \
  }
EMU_WAVE_SHUFFLE(shfl, idx) EMU_WAVE_SHUFFLE(shfl_up, up) EMU_WAVE_SHUFFLE(shfl_down, down) EMU_WAVE_SHUFFLE(shfl_xor, bfly)

namespace tl {
using ::max;
using ::min;

// On AMD these are plain copies. The one of 4 bytes is not, and ignores all but the first lane's address.
template <int bytes> inline void cp_async_gs_conditional(void *to, const void *from, bool wanted) {
  static_assert(bytes > 4, "no model: a 4-byte asynchronous copy to LDS");
  using Vector = std::conditional_t<bytes == 16, uint4, uint2>;
  Vector value = {};
  if (wanted) value = *static_cast<const Vector *>(from);
  *static_cast<Vector *>(to) = value;
}
template <int bytes> inline void cp_async_gs(void *to, const void *from) { cp_async_gs_conditional<bytes>(to, from, true); }
inline void cp_async_commit() {}
template <int groups> inline void cp_async_wait() {}
}  // namespace tl

namespace emu {

// HIP's conversion saturates finite values only.
template <Type type> struct Fp8 {
  uchar data;
  Fp8() = default;
  EMU_INLINE Fp8(float value) : data(encode(type, value, Rounding::rn, isfinite(value) ? satfinite : 0)) {}
  EMU_INLINE operator float() const { return decode(type, data); }
};

// The instruction does not saturate at all.
inline int convert_into_half(Type to, float low, float high, uint old, bool upper) {
  const uint pair = convert_two(to, Type::f32, Rounding::rn, 0, __float_as_uint(high), __float_as_uint(low));
  return upper ? old & 0xFFFF | pair << 16 : old & 0xFFFF0000 | pair;
}

template <class Sums> inline Sums multiplied(int lanes, int k, WaveOperand a, WaveOperand b, Sums c) {
  wave_mma({lanes, k, a, b, reinterpret_cast<float *>(&c)});
  return c;
}

constexpr Type MFMA_FORMATS[] = {Type::e4m3, Type::e5m2, Type::e2m3, Type::e3m2, Type::e2m1};

}  // namespace emu

#define EMU_FP8(name, type)                                                                                    \
  using name##_t = emu::Fp8<emu::Type::type>;                                                                  \
  struct alignas(2) name##_2_t { name##_t x, y; };                                                             \
  struct alignas(4) name##_4_t { name##_t x, y, z, w; };                                                       \
  struct alignas(8) name##_8_t { name##_4_t x, y; };                                                           \
  struct alignas(16) name##_16_t { name##_8_t x, y; };                                                         \
  EMU_PACKED(make_##name##_4_t, name##_4_t, 1) EMU_PACKED(make_##name##_8_t, name##_8_t, 1)                    \
  EMU_PACKED(make_##name##_16_t, name##_16_t, 1)
EMU_FP8(fp8_e4, e4m3) EMU_FP8(fp8_e5, e5m2)

inline float __builtin_elementwise_maximum(float a, float b) { return a != a || b != b ? NAN : max(a, b); }
inline float __builtin_elementwise_minimum(float a, float b) { return a != a || b != b ? NAN : min(a, b); }

#define __builtin_amdgcn_cvt_pk_fp8_f32(...) emu::convert_into_half(emu::Type::e4m3, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) emu::convert_into_half(emu::Type::e5m2, __VA_ARGS__)
inline float __builtin_amdgcn_cvt_f32_fp8(uint word, int byte) { return emu::decode(emu::Type::e4m3, word >> 8 * byte); }
inline float __builtin_amdgcn_cvt_f32_bf8(uint word, int byte) { return emu::decode(emu::Type::e5m2, word >> 8 * byte); }
inline uint __builtin_amdgcn_cvt_pkrtz(float low, float high) {
  return emu::convert_two(emu::Type::f16, emu::Type::f32, emu::Rounding::rz, 0, __float_as_uint(high), __float_as_uint(low));
}

template <class Codes, class Sums>
inline Sums __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(Codes a, Codes b, Sums c, int cbsz, int blgp, int opsel_a,
                                                             uint scale_a, int opsel_b, uint scale_b) {
  static_assert(sizeof a == 32 && sizeof c == 16);
  if (uint(cbsz) > 4 || uint(blgp) > 4 || uint(opsel_a) > 3 || uint(opsel_b) > 3) emu::trap("gives an MFMA a format or op_sel that does not exist");
  return emu::multiplied(64, 128, {emu::MFMA_FORMATS[cbsz], &a, scale_a >> 8 * opsel_a},
                         {emu::MFMA_FORMATS[blgp], &b, scale_b >> 8 * opsel_b}, c);
}

#define EMU_WAVE_MMA(name, lanes, k, a_type, b_type)                                                   \
  template <class Codes, class Sums> inline Sums __builtin_amdgcn_##name(Codes a, Codes b, Sums c, ...) { \
    static_assert(sizeof c * lanes == 1024);                                                           \
    return emu::multiplied(lanes, k, {emu::Type::a_type, &a}, {emu::Type::b_type, &b}, c);             \
  }
#define EMU_WMMA(types, a_type, b_type) EMU_WAVE_MMA(wmma_f32_16x16x16_##types##_w32_gfx12, 32, 16, a_type, b_type)
EMU_WAVE_MMA(mfma_f32_16x16x32_bf16, 64, 32, bf16, bf16) EMU_WAVE_MMA(mfma_f32_16x16x32_f16, 64, 32, f16, f16)
EMU_WMMA(fp8_fp8, e4m3, e4m3) EMU_WMMA(fp8_bf8, e4m3, e5m2) EMU_WMMA(bf8_fp8, e5m2, e4m3) EMU_WMMA(bf8_bf8, e5m2, e5m2)
EMU_WMMA(f16, f16, f16) EMU_WMMA(bf16, bf16, bf16)
