// CUDA's intrinsics that involve other threads.
#pragma once
#include "floats.h"

inline void __syncthreads() { emu::barrier(0, 0, true, false); }
inline int __syncthreads_count(int vote) { return emu::barrier(0, 0, true, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(uint mask = ~0u) { emu::sync_warp(mask); }
inline uint __ballot_sync(uint mask, int vote) { return emu::ballot(mask, vote); }
inline int __any_sync(uint mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(uint mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// Memory is sequentially consistent here, and a launch starts after the one before it has ended.
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(uint) {}
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

#define EMU_SHUFFLE(name, mode)                                                                                  \
  template <class T> inline T __##name(uint mask, T value, int selector, int width = 32) {                       \
    return emu::widened<T>(emu::shuffle(emu::Shuffle::mode, mask, emu::widened<emu::Reg>(value), selector, width)); \
  }                                                                                                              \
  namespace tl {                                                                                                 \
  template <class T> inline T name(uint mask, T value, int selector) { return __##name(mask, value, selector); } \
  }
EMU_SHUFFLE(shfl_sync, idx) EMU_SHUFFLE(shfl_up_sync, up) EMU_SHUFFLE(shfl_down_sync, down) EMU_SHUFFLE(shfl_xor_sync, bfly)

#define EMU_REDUCE(name, how)                                                 \
  template <class T> inline T __reduce_##name##_sync(uint mask, T value) {    \
    return emu::reduce_warp(emu::Combine::how, std::is_signed_v<T>, mask, value); \
  }
EMU_REDUCE(add, add) EMU_REDUCE(min, min) EMU_REDUCE(max, max)
EMU_REDUCE(and, bit_and) EMU_REDUCE(or, bit_or) EMU_REDUCE(xor, bit_xor)

namespace emu {

template <class T> constexpr Type type_of() {
  if constexpr (std::is_integral_v<T>) return std::is_signed_v<T> ? Type::s32 : Type::u8;
  else if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? Type::f32 : Type::f64;
  else return T::type;
}

template <class T> inline T update(T *target, Combine how, T value, T swap = T()) {
  return widened<T>(atomic(Space::generic, Reg(target), how, type_of<T>(), sizeof(T), widened<Reg>(value), widened<Reg>(swap)));
}

}  // namespace emu

// CUDA's spelling and TileLang's two. The last parameter is a memory order.
#define EMU_ATOMIC(name, how)                                                                                         \
  template <class T, class V> inline T atomic##name(T *target, V value) { return emu::update(target, emu::Combine::how, T(value)); } \
  template <class T, class V> inline void Atomic##name(T *target, V value, int = 0) { atomic##name(target, value); }  \
  template <class T, class V> inline T Atomic##name##Ret(T *target, V value, int = 0) { return atomic##name(target, value); }
EMU_ATOMIC(Add, add) EMU_ATOMIC(Min, min) EMU_ATOMIC(Max, max) EMU_ATOMIC(Exch, exch)
EMU_ATOMIC(And, bit_and) EMU_ATOMIC(Or, bit_or) EMU_ATOMIC(Xor, bit_xor)

template <class T, class V> inline T atomicCAS(T *target, V expected, V value) {
  return emu::update(target, emu::Combine::cas, T(expected), T(value));
}

#define EMU_VECTOR_ATOMIC(count)                                                                                    \
  template <class T, class V> inline void AtomicAddx##count(T *target, V *values, int = 0) {                        \
    for (int each = 0; each < count; ++each) atomicAdd(target + each, values[each]);                                \
  }                                                                                                                 \
  template <class T, class V> requires(sizeof(V) == count * sizeof(T) && !std::is_pointer_v<V>)                     \
  inline void AtomicAddx##count(T *target, V values, int = 0) { AtomicAddx##count(target, reinterpret_cast<T *>(&values)); }
EMU_VECTOR_ATOMIC(2) EMU_VECTOR_ATOMIC(4)

template <class T> inline T AtomicLoad(T *source, int = 0) {
  emu::Reg value;
  emu::load(emu::Space::generic, emu::Reg(source), sizeof(T), 1, &value, true);
  return emu::widened<T>(value);
}
template <class T, class V> inline void AtomicStore(T *target, V value, int = 0) { atomicExch(target, value); }

namespace cute {
inline bool elect_one_sync() { return emu::elect(~0u); }
}
namespace cutlass {
inline int canonical_warp_idx() { return emu::warp_index(); }
}
