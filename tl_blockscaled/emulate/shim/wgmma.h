// TileLang reaches wgmma through CUTLASS, so its wrappers are bound by name.
#pragma once
#include "language.h"

namespace tl {

union GmmaDescriptor {
  uint64_t desc_ = 0;
  uint32_t reg32_[2];

  operator uint64_t() const { return desc_; }
  template <class T> GmmaDescriptor operator+(T pieces) const {
    GmmaDescriptor moved = *this;
    moved.reg32_[0] += uint32_t(pieces);
    return moved;
  }
};

template <int swizzle = 0, int leading = 0, int stride = 0> inline void initialize_wgmma_descriptor(GmmaDescriptor &descriptor, const void *start) {
  constexpr uint64_t field = 0x3FFF;
  descriptor.desc_ = (emu::to_shared(start) >> 4 & field) | (leading & field) << 16 | (stride & field) << 32 | uint64_t(swizzle) << 62;
}

template <class T> inline void increase_descriptor_offset(GmmaDescriptor &descriptor, T bytes) { descriptor.reg32_[0] += bytes >> 4; }

#define EMU_WGMMA(name, A, a_operand, ...)                                                                                       \
  template <emu::Type a, emu::Type b, emu::Type c, int m, int n, int k, bool a_transposed, bool b_transposed, int a_sign = 1,    \
            int b_sign = 1>                                                                                                      \
  inline void name(A a_operand, uint64_t b_descriptor, uint32_t *accumulator, bool accumulates) {                                \
    constexpr int bits = emu::operand_bits(a);                                                                                   \
    static_assert(m == 64 && n % 8 == 0 && n <= 256 && k * bits == 256 && (bits == 16 || !(a_transposed || b_transposed)),       \
                  "no model: this shape of wgmma");                                                                              \
    emu::wgmma({n, a, b, c, a_transposed, b_transposed, a_sign != b_sign},                                                       \
               {{accumulator}, __VA_ARGS__, b_descriptor, accumulates, __builtin_frame_address(0)});                             \
  }
EMU_WGMMA(wgmma_ss, uint64_t, a_descriptor, {}, a_descriptor)
EMU_WGMMA(wgmma_rs, const uint32_t *, a_registers, {a_registers}, 0)

}  // namespace tl

namespace cute {
inline void warpgroup_arrive() {}
inline void warpgroup_commit_batch() { emu::wgmma_commit(); }
template <int groups_left> inline void warpgroup_wait() { emu::wgmma_wait(groups_left); }
}
