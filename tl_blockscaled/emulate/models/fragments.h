// Which lane holds what in NVIDIA's warp-wide matrix instructions, from the PTX ISA. For the CPU and the GPU.
#pragma once
#include "numbers.h"

namespace emu {

struct Place {
  int row, column;
};

// The first element of a register. B's rows are columns of the product, so both have k for a column.
EMU_MODEL Place a_place(int lane, int reg, int per_register) {
  return {lane / 4 + 8 * (reg % 2), per_register * (lane % 4 + 4 * (reg / 2))};
}
EMU_MODEL Place b_place(int lane, int reg, int per_register) {
  return {lane / 4, per_register * (lane % 4 + 4 * reg)};
}
EMU_MODEL Place c_place(int lane, int element) {
  return {lane / 4 + 8 * (element / 2), 2 * (lane % 4) + element % 2};
}

EMU_MODEL int a_scale_lane(int row, int thread_id) { return 4 * (row % 8) + 2 * thread_id + row / 8; }
EMU_MODEL int b_scale_lane(int column, int thread_id) { return 4 * column + thread_id; }

// The value in the low `bits` of a register. Whether hardware ignores padding is unconfirmed, so a set bit is NaN.
EMU_MODEL double element_value(Type type, int bits, unsigned container) {
  if (bits == 8 && type == Type::e2m1) return container & 0xC3 ? NAN : decode(type, container >> 2);
  if (type == Type::e2m3 || type == Type::e3m2) return container & 0xC0 ? NAN : decode(type, container);
  return decode(type, container);
}

// Four bytes, one for each element that `lane` takes from a row of 16 dense elements of `bits`.
EMU_MODEL unsigned widened_elements(const unsigned char *row, int lane, int bits) {
  unsigned dense = 0, wide = 0;
  for (int byte = 0; byte < bits / 2; ++byte) dense |= unsigned(row[lane % 4 * bits / 2 + byte]) << 8 * byte;
  for (int element = 0; element < 4; ++element) wide |= (dense >> bits * element) % (1u << bits) << 8 * element;
  return wide;
}

}  // namespace emu
