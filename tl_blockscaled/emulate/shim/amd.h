// What a kernel for an AMD GPU can ask of the runtime besides.
#pragma once
#include "../models/types.h"

namespace emu {

struct WaveOperand {
  Type type;
  const void *registers;
  unsigned scale = 127;  // In the low byte.
};

// What one lane gives to a 16 x 16 x k matrix instruction. The sums are updated in place.
struct WaveMma {
  int lanes, k;
  WaveOperand a, b;
  float *c;
};

void wave_mma(const WaveMma &lane);
unsigned v_perm_b32(unsigned s0, unsigned s1, unsigned selectors);

}  // namespace emu
