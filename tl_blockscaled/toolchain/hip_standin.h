// Stands in for HIP's headers, as far as TileLang's templates and generated source use them.
#pragma once
#include <cstddef>
#include <cstdint>

#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define HIP_INLINE __device__ __forceinline__

#define HUGE_VALF __builtin_inff()
#define HUGE_VAL __builtin_inf()
#define NAN __builtin_nanf("")
constexpr int warpSize = __AMDGCN_WAVEFRONT_SIZE;

// Declared for TileLang's debug.h. A kernel that prints needs HIP's own headers, and fails to link without.
extern "C" __device__ int printf(const char *, ...);

#define HIP_VECTORS(name, T)                                                     \
  struct name##1 { T x; };                                                       \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  HIP_INLINE name##1 make_##name##1(T x) { return {x}; }                         \
  HIP_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  HIP_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
HIP_VECTORS(char, signed char) HIP_VECTORS(uchar, unsigned char) HIP_VECTORS(short, short)
HIP_VECTORS(ushort, unsigned short) HIP_VECTORS(int, int) HIP_VECTORS(uint, unsigned) HIP_VECTORS(float, float)
HIP_VECTORS(longlong, long long) HIP_VECTORS(ulonglong, unsigned long long) HIP_VECTORS(double, double)
struct __align__(4) half2 { _Float16 x, y; };

struct dim3 { unsigned x, y, z; };
#define HIP_INDEX(name, builtin)                                                        \
  extern const __device__ __attribute__((weak)) struct name##_t {                       \
    __declspec(property(get = get_x)) unsigned x;                                       \
    __declspec(property(get = get_y)) unsigned y;                                       \
    __declspec(property(get = get_z)) unsigned z;                                       \
    static HIP_INLINE unsigned get_x() { return builtin(x); }                           \
    static HIP_INLINE unsigned get_y() { return builtin(y); }                           \
    static HIP_INLINE unsigned get_z() { return builtin(z); }                           \
  } name;
#define HIP_THREAD(axis) __builtin_amdgcn_workitem_id_##axis()
#define HIP_BLOCK(axis) __builtin_amdgcn_workgroup_id_##axis()
#define HIP_THREADS(axis) __builtin_amdgcn_workgroup_size_##axis()
#define HIP_BLOCKS(axis) __builtin_amdgcn_grid_size_##axis() / HIP_THREADS(axis)
HIP_INDEX(threadIdx, HIP_THREAD) HIP_INDEX(blockIdx, HIP_BLOCK) HIP_INDEX(blockDim, HIP_THREADS) HIP_INDEX(gridDim, HIP_BLOCKS)

HIP_INLINE void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
HIP_INLINE void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
HIP_INLINE unsigned long long __ballot(int vote) { return __builtin_amdgcn_ballot_w64(vote != 0); }
HIP_INLINE int __any(int vote) { return __ballot(vote) != 0; }
HIP_INLINE int __all(int vote) { return __ballot(!vote) == 0; }
HIP_INLINE int __lane_id() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }

// A lane whose `source` lies outside its group of `width` keeps its own value.
#define HIP_SHUFFLE(name, Step, source)                                                          \
  template <class T> HIP_INLINE T name(T value, Step step, int width = warpSize) {               \
    const int lane = __lane_id(), from = ((source) ^ lane) & -width ? lane : (source);           \
    int words[(sizeof(T) + 3) / 4] = {};                                                         \
    __builtin_memcpy(words, &value, sizeof value);                                               \
    for (int &word : words) word = __builtin_amdgcn_ds_bpermute(4 * from, word);                 \
    __builtin_memcpy(&value, words, sizeof value);                                               \
    return value;                                                                                \
  }
HIP_SHUFFLE(__shfl, int, (lane & -width) + (step & width - 1)) HIP_SHUFFLE(__shfl_xor, int, lane ^ step)
HIP_SHUFFLE(__shfl_up, unsigned, lane - step) HIP_SHUFFLE(__shfl_down, unsigned, lane + step)

#define HIP_ATOMIC(name, operation)                                                                   \
  template <class T> HIP_INLINE T atomic##name(T *target, T value) {                                  \
    return __hip_atomic_fetch_##operation(target, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
  }
HIP_ATOMIC(Add, add) HIP_ATOMIC(Max, max) HIP_ATOMIC(Min, min) HIP_ATOMIC(Or, or)

// Those that the compiler expands by itself, with no device library.
#define HIP_EXACT(name)                                          \
  HIP_INLINE float name##f(float x) { return __builtin_##name##f(x); } \
  HIP_INLINE double name(double x) { return __builtin_##name(x); }     \
  HIP_INLINE _Float16 h##name(_Float16 x) { return name##f(x); }
#define HIP_SINGLE(name)                                                    \
  HIP_INLINE float name##f(float x) { return __builtin_elementwise_##name(x); } \
  HIP_INLINE float __##name##f(float x) { return name##f(x); }              \
  HIP_INLINE _Float16 h##name(_Float16 x) { return name##f(x); }
HIP_EXACT(fabs) HIP_EXACT(floor) HIP_EXACT(ceil) HIP_EXACT(trunc) HIP_EXACT(round) HIP_EXACT(rint) HIP_EXACT(nearbyint)
HIP_SINGLE(exp) HIP_SINGLE(exp2) HIP_SINGLE(log) HIP_SINGLE(log2) HIP_SINGLE(log10) HIP_SINGLE(sqrt)
#include "hip_math.h"
HIP_INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
HIP_INLINE float copysignf(float x, float sign) { return __builtin_copysignf(x, sign); }
HIP_INLINE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
HIP_INLINE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
HIP_INLINE float __fadd_rn(float a, float b) { return a + b; }
HIP_INLINE float __fsub_rn(float a, float b) { return a - b; }
HIP_INLINE float __fmul_rn(float a, float b) { return a * b; }
HIP_INLINE float __fdiv_rn(float a, float b) { return a / b; }
HIP_INLINE float __frcp_rn(float x) { return 1 / x; }
HIP_INLINE float __fsqrt_rn(float x) { return sqrtf(x); }
HIP_INLINE float __saturatef(float x) { return __builtin_fminf(__builtin_fmaxf(x, 0), 1); }

template <class A, class B> HIP_INLINE auto max(A a, B b) {
  using Both = decltype(a + b);
  return __builtin_elementwise_max(Both(a), Both(b));
}
template <class A, class B> HIP_INLINE auto min(A a, B b) {
  using Both = decltype(a + b);
  return __builtin_elementwise_min(Both(a), Both(b));
}
HIP_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
HIP_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) { return __builtin_elementwise_fshl(high, low, shift); }
HIP_INLINE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
HIP_INLINE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
HIP_INLINE long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

struct hip_bfloat16 {
  __bf16 value;
  hip_bfloat16() = default;
  HIP_INLINE explicit hip_bfloat16(float x) : value(x) {}
  HIP_INLINE operator float() const { return value; }
  HIP_INLINE hip_bfloat16 &operator=(float x) { return *this = hip_bfloat16(x); }
};
#define HIP_BFLOAT16(symbol) \
  HIP_INLINE hip_bfloat16 operator symbol(hip_bfloat16 a, hip_bfloat16 b) { return hip_bfloat16(float(a) symbol float(b)); }
HIP_BFLOAT16(+) HIP_BFLOAT16(-) HIP_BFLOAT16(*) HIP_BFLOAT16(/)
HIP_INLINE hip_bfloat16 max(hip_bfloat16 a, hip_bfloat16 b) { return hip_bfloat16(max(float(a), float(b))); }
HIP_INLINE hip_bfloat16 min(hip_bfloat16 a, hip_bfloat16 b) { return hip_bfloat16(min(float(a), float(b))); }

enum __hip_fp8_interpretation_t { __HIP_E4M3, __HIP_E5M2 };
enum __hip_saturation_t { __HIP_SATFINITE };
HIP_INLINE unsigned char __hip_cvt_float_to_fp8(float x, __hip_saturation_t, __hip_fp8_interpretation_t type) {
  const float most = type == __HIP_E4M3 ? 448 : 57344;
  if (fabsf(x) < HUGE_VALF) x = __builtin_amdgcn_fmed3f(x, most, -most);
  return type == __HIP_E4M3 ? __builtin_amdgcn_cvt_pk_fp8_f32(x, x, 0, false) : __builtin_amdgcn_cvt_pk_bf8_f32(x, x, 0, false);
}
#define HIP_FP8(name, widen)                                            \
  struct __hip_fp8_##name {                                             \
    unsigned char __x;                                                  \
    HIP_INLINE operator float() const { return __builtin_amdgcn_cvt_f32_##widen(__x, 0); } \
  };                                                                    \
  struct __hip_fp8x2_##name { unsigned short __x; };                    \
  struct __hip_fp8x4_##name { unsigned __x; };
HIP_FP8(e4m3, fp8) HIP_FP8(e5m2, bf8)
