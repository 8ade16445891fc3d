// Stands in for those of TileLang's headers that need CUDA's or CUTLASS's. The rest are compiled as they are.
#pragma once
#include <limits>

#include "minifloats.h"
#include "tcgen05.h"
#include "threads.h"
#include "wgmma.h"

#define TL_DEVICE inline
#define TL_DEVICE_NOINLINE inline
#define CUTE_INVALID_CONTROL_PATH(why) emu::trap(why)
#define TILELANG_UNREACHABLE(why) emu::trap(why)

namespace cuda::std {
using ::std::numeric_limits;
}
namespace cutlass::platform {
using ::std::numeric_limits;
}

inline uint smem_ptr_to_uint(const void *pointer) { return emu::to_shared(pointer); }
#define cast_smem_ptr_to_int smem_ptr_to_uint

inline void device_assert(bool holds) { if (!holds) emu::trap("fails an assertion"); }
inline void device_assert_with_msg(bool holds, const char *message) { if (!holds) emu::trap(message); }

namespace emu {

// A vector of `parts`, each cut to an equal share of it.
template <class Vector, class... Parts> EMU_INLINE Vector packed(Parts... parts) {
  constexpr size_t share = sizeof(Vector) / sizeof...(parts);
  Vector vector;
  char *next = reinterpret_cast<char *>(&vector) - share;
  (memcpy(next += share, &parts, share), ...);
  return vector;
}

}  // namespace emu

#define EMU_PACKED(name, Vector, natural)                       \
  template <class... Parts> requires(sizeof...(Parts) > natural) \
  EMU_INLINE Vector name(Parts... parts) { return emu::packed<Vector>(parts...); }
EMU_PACKED(make_int, int, 1) EMU_PACKED(make_int2, int2, 2) EMU_PACKED(make_int4, int4, 4)
EMU_PACKED(make_uint, uint, 1) EMU_PACKED(make_uint2, uint2, 2) EMU_PACKED(make_uint4, uint4, 4)
EMU_PACKED(make_longlong4, longlong4, 4) EMU_PACKED(make_ulonglong4, ulonglong4, 4) EMU_PACKED(pack_b8x4, uint, 1)

namespace tl {

template <class Vector, class Part, class... Parts> EMU_INLINE Vector make_vec(Part first, Parts... rest) {
  return emu::packed<Vector>(first, Part(rest)...);
}
template <class Vector, class Part> EMU_INLINE Vector broadcast(Part part) {
  Vector vector;
  for (size_t each = 0; each < sizeof vector / sizeof part; ++each) reinterpret_cast<Part *>(&vector)[each] = part;
  return vector;
}
template <class T> EMU_INLINE T from_uint1(uint1 word) { return __builtin_bit_cast(T, word); }
template <class T> EMU_INLINE uint1 to_uint1(T pair) { return __builtin_bit_cast(uint1, pair); }
template <class H> EMU_INLINE uint1 pack_half2(H low, H high) { return {__pack_half2(low, high)}; }
template <class T> EMU_INLINE T fast_max(T a, T b) { return T(::max(a, b)); }
template <class T> EMU_INLINE T fast_min(T a, T b) { return T(::min(a, b)); }
template <class T> EMU_INLINE T RoundTiesAwayFromZero(T x) { return T(round(x)); }
template <int power, class T> inline T pow_of_int(T x) {
  if constexpr (power > 1) return x * pow_of_int<power - 1>(x);
  else return x;
}
inline float fast_rcp(float x) { return 1 / x; }

inline void __sync_thread_partial(int id = 0, int threads = 0) { emu::barrier(id, threads, true, false); }
inline void __named_barrier_arrive(int id, int threads) { emu::barrier(id, threads, false, false); }

struct DataType {
  using Type = emu::Type;
  static constexpr Type kInt4 = Type::s4, kUInt4 = Type::u4, kInt8 = Type::s8, kUInt8 = Type::u8, kInt32 = Type::s32,
                        kFloat8_e4m3 = Type::e4m3, kFloat8_e5m2 = Type::e5m2, kFloat16 = Type::f16, kBFloat16 = Type::bf16,
                        kTensorFloat32 = Type::tf32, kFloat32 = Type::f32, kFloat6_e2m3fn = Type::e2m3, kFloat6_e3m2fn = Type::e3m2,
                        kFloat4_e2m1fn = Type::e2m1;
};

// TileLang reaches the plain instruction through CUTLASS, so this one is bound by name.
template <emu::Type a, emu::Type b, emu::Type c, int m, int n, int k, bool a_transposed, bool b_transposed, bool saturates = false>
inline void mma_sync(void *accumulator, const void *a_words, const void *b_words) {
  static_assert(m == 16 && n == 8 && !a_transposed && b_transposed && !saturates, "no model: this shape of mma.sync");
  using enum emu::Type;
  constexpr int bits = emu::operand_bits(a), sums = c == f16 ? 2 : 4;
  emu::Reg a_registers[4], b_registers[2], c_registers[4];
  for (int each = 0; each < k * bits / 64; ++each) a_registers[each] = static_cast<const uint *>(a_words)[each];
  for (int each = 0; each < k * bits / 128; ++each) b_registers[each] = static_cast<const uint *>(b_words)[each];
  for (int each = 0; each < sums; ++each) c_registers[each] = static_cast<uint *>(accumulator)[each];
  emu::mma({k, bits, a, b, c}, {c_registers, a_registers, b_registers, c_registers});
  for (int each = 0; each < sums; ++each) static_cast<uint *>(accumulator)[each] = c_registers[each];
}

}  // namespace tl

namespace cutlass {
using tl::fast_max;
using tl::fast_min;
}
