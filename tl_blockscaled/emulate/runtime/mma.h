// mma.sync, plain and block-scaled. Products are summed in double and rounded once, which hardware need not do.
#pragma once
#include "warp.h"

namespace emu {

// Gives the value of each of the 256 codes of a type, in a container of `bits`, which is 8 or fewer.
const double *value_table(Type type, int bits) {
  static double tables[int(Type::s32)][2][256];
  static bool filled[int(Type::s32)][2];
  double *table = tables[int(type)][bits == 8];
  if (!std::exchange(filled[int(type)][bits == 8], true))
    for (int code = 0; code < 256; ++code) table[code] = element_value(type, bits, code);
  return table;
}

// A sum as an accumulator of `type` holds it.
inline Reg accumulated(Type type, double total) {
  return type == Type::s32   ? static_cast<long long>(total)
         : type == Type::f32 ? same_bits<unsigned>(float(total))
                             : encode(type, total, Rounding::rn, 0);
}

struct MatrixProduct {
  const Mma &shape;
  const MmaLane &own;

  using Lanes = MatrixProduct *const *;
  static constexpr int M = 16, N = 8, MAX_K = 64;

  static void check_selector(Lanes lanes, char side, const Reg *MmaLane::*selector, unsigned thread_ids) {
    const Reg *first = lanes[0]->own.*selector;
    const unsigned short byte_id = first[0], thread_id = first[1];
    const int scales = lanes[0]->shape.scales;
    if (byte_id > 3 || byte_id % scales || thread_id >= thread_ids)
      fault("illegal operand", text("gives scale_vec::%dX the byte id %d and thread id %d for %c; a byte id is a multiple "
                                    "of %d below 4, and this thread id is below %u", scales, byte_id, thread_id, side, scales, thread_ids));
    for (int lane = 1; lane < 32; ++lane)
      if (const Reg *other = lanes[lane]->own.*selector; (other[0] ^ first[0] | other[1] ^ first[1]) & 0xFFFF)
        fault("illegal operand", text("executes an MMA whose selectors for %c differ between lanes 0 and %d", side, lane));
  }

  // Fills values[k][row], scales included.
  template <bool is_a, int rows> static void unpack(Lanes lanes, double (*values)[rows]) {
    const Mma &shape = lanes[0]->shape;
    const Type type = is_a ? shape.a : shape.b;
    const int bits = shape.bits, per_register = 32 / bits, registers = rows * shape.k / per_register / 32;
    const double *table = bits <= 8 ? value_table(type, bits) : nullptr;
    const double *scale_table = shape.scales ? value_table(shape.scale, 8) : nullptr;
    const Reg *selector = is_a ? lanes[0]->own.a_selector : lanes[0]->own.b_selector;
    for (int lane = 0; lane < 32; ++lane)
      for (int reg = 0; reg < registers; ++reg) {
        const Place place = is_a ? a_place(lane, reg, per_register) : b_place(lane, reg, per_register);
        double scale = 1;
        if (shape.scales) {
          const int thread_id = selector[1] & 3, byte = (selector[0] & 3) + place.column * shape.scales / shape.k;
          const Reg word = is_a ? lanes[a_scale_lane(place.row, thread_id)]->own.a_scales
                                : lanes[b_scale_lane(place.row, thread_id)]->own.b_scales;
          scale = scale_table[word >> 8 * byte & 255];
        }
        Reg word = is_a ? lanes[lane]->own.a[reg] : lanes[lane]->own.b[reg];
        for (int element = 0; element < per_register; ++element, word >>= bits)
          values[place.column + element][place.row] = scale * (table ? table[word & ((1 << bits) - 1)] : decode(type, word));
      }
  }

  static void run(Lanes lanes) {
    const Mma &shape = lanes[0]->shape;
    if (shape.scales) {
      check_selector(lanes, 'A', &MmaLane::a_selector, 2);
      check_selector(lanes, 'B', &MmaLane::b_selector, 4);
    }
    double a[MAX_K][M], b[MAX_K][N], sums[N][M];
    unpack<true>(lanes, a);
    unpack<false>(lanes, b);
    for (int column = 0; column < N; ++column) {
      double partial[M] = {};
      for (int k = 0; k < shape.k; ++k)
#pragma GCC unroll 16
        for (int row = 0; row < M; ++row) partial[row] += a[k][row] * b[k][column];
      memcpy(sums[column], partial, sizeof partial);
    }
    for (int lane = 0; lane < 32; ++lane) {
      const MmaLane &own = lanes[lane]->own;
      Reg d[4];
      for (int element = 0; element < 4; ++element) {
        const Place place = c_place(lane, element);
        const Reg c = shape.c == Type::f16 ? own.c[element / 2] >> 16 * (element % 2) : own.c[element];
        d[element] = accumulated(shape.c, sums[place.column][place.row] + decode(shape.c, c));
      }
      if (shape.c == Type::f16) own.d[0] = d[0] | d[1] << 16, own.d[1] = d[2] | d[3] << 16;
      else memcpy(own.d, d, sizeof d);
    }
  }
};

void mma(const Mma &shape, const MmaLane &lane) {
  MatrixProduct operands{shape, lane};
  together("mma.sync", true, WHOLE_WARP, operands);
}

}  // namespace emu
