// The descriptor that TileLang's tcgen05 wrappers take. The wrappers themselves are compiled as they are.
#pragma once
#include "language.h"

namespace emu {
#ifdef __CUDA_ARCH__
constexpr int ARCH = __CUDA_ARCH__;
#endif
}

namespace tl {

union Tcgen05SMemDescriptor {
  uint64_t desc_ = 0;
  uint32_t reg32_[2];

  operator uint64_t() const { return desc_; }
  template <class T> Tcgen05SMemDescriptor operator+(T bytes) const {
    Tcgen05SMemDescriptor moved = *this;
    moved.reg32_[0] += uint32_t(bytes) >> 4;
    return moved;
  }
};

inline void initialize_tcgen05_descriptor(Tcgen05SMemDescriptor &descriptor, const void *start, uint64_t leading, uint64_t stride,
                                          uint64_t base_offset, bool leading_is_address, uint64_t swizzle) {
  constexpr uint64_t field = 0x3FFF;
  descriptor.desc_ = (emu::to_shared(start) >> 4 & field) | (leading & field) << 16 | (stride & field) << 32 | uint64_t(1) << 46 |
                     (base_offset & 7) << 49 | uint64_t(leading_is_address) << 52 | swizzle << 61;
}

template <class T> inline void increase_descriptor_offset(Tcgen05SMemDescriptor &descriptor, T bytes) { descriptor.reg32_[0] += bytes >> 4; }

}  // namespace tl
