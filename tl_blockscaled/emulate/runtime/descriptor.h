// Where a matrix lies in shared memory, as wgmma and tcgen05 are told in 64 bits.
#pragma once
#include "state.h"

namespace emu {

struct Descriptor {
  unsigned start, leading, stride, width;  // In bytes. A width of 16 is no swizzle.

  explicit Descriptor(Reg bits)
      : start(bits % 0x4000 * 16), leading((bits >> 16) % 0x4000 * 16), stride((bits >> 32) % 0x4000 * 16),
        width(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits >> 49 & 7) no_model("a descriptor with a base offset");
  }

  // Gives the address of one 16-byte piece of a row. Rows count along M or N, or if transposed, along K.
  unsigned address(unsigned row, unsigned piece, bool transposed) const {
    const unsigned across = width / 16;
    const bool swapped = transposed && across == 1;
    const unsigned plain = start + row % 8 * width + row / 8 * (swapped ? leading : stride) + piece % across * 16 +
                           piece / across * (swapped ? stride : leading);
    return plain ^ plain / 128 % across * 16;
  }
};

}  // namespace emu
