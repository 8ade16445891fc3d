// AMD's matrix instructions and byte permute. Products are summed in double and rounded once, which hardware need not do.
#pragma once
#include "../shim/amd.h"
#include "warp.h"

namespace emu {

unsigned v_perm_b32(unsigned s0, unsigned s1, unsigned selectors) {
  const Reg pool = Reg(s0) << 32 | s1;
  unsigned result = 0;
  for (int place = 0; place < 32; place += 8) {
    const unsigned selector = selectors >> place & 255;
    const unsigned byte = selector < 8    ? pool >> 8 * selector & 255
                          : selector < 12 ? (pool >> (16 * (selector - 8) + 15) & 1) * 255
                                          : (selector > 12) * 255;
    result |= byte << place;
  }
  return result;
}

// Lane l has row l % 16 of A and column l % 16 of B and C. Its group l / 16 says which part of each.
struct WaveProduct {
  const WaveMma &own;

  using Lanes = WaveProduct *const *;
  static constexpr int SIDE = 16, MAX_K = 128;

  static int k_of(int k, int bits, int group, int element) {
    const int elements = k * SIDE / launch.lanes;
    if (k == 128 && bits == 8) return 16 * group + element % 16 + 64 * (element / 16);
    if (k == 16 && bits == 16) return 4 * group + element % 4 + 8 * (element / 4);
    return elements * group + element;
  }

  static Reg field(const void *registers, int first, int bits) {
    Reg window = 0;
    memcpy(&window, static_cast<const char *>(registers) + first / 8, (first % 8 + bits + 7) / 8);
    return window >> first % 8 & (Reg(1) << bits) - 1;
  }

  static void unpack(Lanes lanes, WaveOperand WaveMma::*side, double (*values)[SIDE]) {
    const int k = lanes[0]->own.k;
    for (int lane = 0; lane < launch.lanes; ++lane) {
      const WaveOperand &operand = lanes[lane]->own.*side;
      const int bits = format_of(operand.type).bits, row = lane % SIDE;
      for (int element = 0; element < k * SIDE / launch.lanes; ++element) {
        const int along = k_of(k, bits, lane / SIDE, element);
        // An element's scale need not lie in its own lane.
        const unsigned scale = (lanes[along / 32 * SIDE + row]->own.*side).scale;
        values[along][row] = decode(operand.type, field(operand.registers, element * bits, bits)) * decode(Type::ue8m0, scale);
      }
    }
  }

  static void run(Lanes lanes) {
    double a[MAX_K][SIDE], b[MAX_K][SIDE];
    unpack(lanes, &WaveMma::a, a);
    unpack(lanes, &WaveMma::b, b);
    const int sums = SIDE * SIDE / launch.lanes, k = lanes[0]->own.k;
    for (int lane = 0; lane < launch.lanes; ++lane)
      for (int each = 0; each < sums; ++each) {
        double total = 0;
        for (int along = 0; along < k; ++along) total += a[along][lane / SIDE * sums + each] * b[along][lane % SIDE];
        lanes[lane]->own.c[each] += total;
      }
  }
};

void wave_mma(const WaveMma &lane) {
  if (lane.lanes != launch.lanes) fault("illegal operand", text("executes a matrix instruction of a GPU with %d lanes", lane.lanes));
  WaveProduct operands{lane};
  together("a matrix instruction", true, WHOLE_WARP, operands);
}

}  // namespace emu
