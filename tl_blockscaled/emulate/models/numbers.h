// Number formats, and the instructions that need only one thread's registers. For the CPU and the GPU.
#pragma once
#include <math.h>
#include <string.h>

#include "types.h"

namespace emu {

struct Format {
  int bits, exponent_bits, mantissa_bits;
  unsigned largest;  // The code of the largest finite value.
  bool has_infinity, has_nan;
};

EMU_MODEL Format format_of(Type type) {
  switch (type) {
    case Type::e2m1: return {4, 2, 1, 0x7, false, false};
    case Type::e2m3: return {6, 2, 3, 0x1F, false, false};
    case Type::e3m2: return {6, 3, 2, 0x1F, false, false};
    case Type::e4m3:
    case Type::ue4m3: return {8, 4, 3, 0x7E, false, true};
    case Type::e5m2: return {8, 5, 2, 0x7B, true, true};
    case Type::f16: return {16, 5, 10, 0x7BFF, true, true};
    case Type::bf16: return {16, 8, 7, 0x7F7F, true, true};
    case Type::tf32: return {19, 8, 10, 0x3FBFF, true, true};
    default: return {32, 8, 23, 0x7F7FFFFF, true, true};
  }
}

template <class To, class From> EMU_MODEL To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

EMU_MODEL double power_of_two(int exponent) { return same_bits<double>(Reg(exponent + 1023) << 52); }

EMU_MODEL double decode(Type type, Reg code) {
  switch (type) {
    case Type::s4: return int(code & 7) - int(code & 8);
    case Type::u4: return code & 15;
    case Type::s8: return static_cast<signed char>(code);
    case Type::u8: return code & 255;
    case Type::s32: return int(code);
    case Type::f64: return same_bits<double>(code);
    case Type::f32: return same_bits<float>(unsigned(code));
    case Type::tf32: return same_bits<float>(unsigned(code) & 0xFFFFE000);
    case Type::bf16: return same_bits<float>(unsigned(code) << 16);
    case Type::ue8m0: return (code & 255) == 255 ? NAN : power_of_two(int(code & 255) - 127);
    // Nobody has confirmed what a set top bit does, so no result may depend on it.
    case Type::ue4m3: if (code & 0x80) return NAN;
    default: break;
  }
  const Format format = format_of(type);
  const unsigned sign = 1u << (format.bits - 1), magnitude = code & (sign - 1), one = 1u << format.mantissa_bits;
  const int exponent = magnitude / one, lowest = 2 - (1 << (format.exponent_bits - 1)) - format.mantissa_bits;
  double value = exponent ? (one + magnitude % one) * power_of_two(lowest + exponent - 1)
                          : magnitude * power_of_two(lowest);
  if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  return code & sign ? -value : value;
}

EMU_MODEL double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::rn: return rint(value);
    case Rounding::rna: return round(value);
    case Rounding::rz: return trunc(value);
    case Rounding::rm: return floor(value);
    default: return ceil(value);
  }
}

EMU_MODEL Reg encode_ue8m0(double magnitude, Rounding rounding, bool finite) {
  if (magnitude != magnitude) return 255;
  if (magnitude <= power_of_two(-127)) return 0;
  const int exponent = ilogb(fmin(magnitude, power_of_two(128)));
  const int code = exponent + 127 + (rounding == Rounding::rp && magnitude > power_of_two(exponent));
  return code < 255 ? code : finite ? 254 : 255;
}

EMU_MODEL Reg encode(Type type, double value, Rounding rounding, int modifiers) {
  if (modifiers & relu && value <= 0) value = 0;
  if (modifiers & sat) value = value > 0 ? fmin(value, 1.0) : 0;
  if (type == Type::f64) return same_bits<Reg>(value);
  if (type == Type::ue8m0) return encode_ue8m0(fabs(value), rounding, modifiers & satfinite);
  const Format format = format_of(type);
  const Reg sign = Reg(1) << (format.bits - 1);
  const int padding = type == Type::tf32 ? 13 : 0, least = 2 - (1 << (format.exponent_bits - 1));
  // All ones: the canonical NaN, or the largest value of a format that has none.
  if (value != value) return (sign - 1) << padding;
  const bool negative = same_bits<Reg>(value) >> 63, infinite = fabs(value) == INFINITY;
  Reg code = sign;
  if (!infinite) {
    const int exponent = fabs(value) < power_of_two(least) ? least : ilogb(value);
    const double steps = round_to_integer(value * power_of_two(format.mantissa_bits - exponent), rounding);
    code = (Reg(exponent - least) << format.mantissa_bits) + Reg(fabs(steps));
  }
  if (code > format.largest) {
    const bool inwards = rounding == Rounding::rz || rounding == (negative ? Rounding::rp : Rounding::rm);
    code = format.largest + (format.has_nan && !(modifiers & satfinite) && (infinite || !inwards));
  }
  if (modifiers & ftz && code >> format.mantissa_bits == 0) code = 0;
  return (code | (negative ? sign : 0)) << padding;
}

// The room that one of a packed pair takes.
EMU_MODEL int packed_bits(Type type) {
  return type == Type::e2m1 ? 4 : type == Type::f16 || type == Type::bf16 ? 16 : type == Type::f32 ? 32 : 8;
}

EMU_MODEL double operand(Type type, Reg code, int modifiers) {
  const double value = decode(type, code);
  return modifiers & ftz && fabs(value) < power_of_two(type == Type::f16 ? -14 : -126) ? value * 0 : value;
}

EMU_MODEL Reg convert(Type to, Type from, Rounding rounding, int modifiers, Reg value) {
  const double exact = operand(from, value, from == Type::f32 ? modifiers : 0);
  return encode(to, exact, rounding, to == Type::f32 ? modifiers : modifiers & ~ftz);
}

EMU_MODEL Reg convert_two(Type to, Type from, Rounding rounding, int modifiers, Reg high, Reg low) {
  return convert(to, from, rounding, modifiers, high) << packed_bits(to) |
         convert(to, from, rounding, modifiers, low);
}

EMU_MODEL Reg convert_pair(Type to, Type from, Rounding rounding, int modifiers, Reg pair) {
  return convert_two(to, from, rounding, modifiers, pair >> packed_bits(from), pair);
}

EMU_MODEL Reg convert_to_integer(Type from, Rounding rounding, double least, double most, Reg value) {
  const double whole = round_to_integer(decode(from, value), rounding);
  return whole != whole ? 0 : static_cast<long long>(fmin(fmax(whole, least), most));
}

// An inexact sum is made odd, so that rounding it again gives what one rounding would.
EMU_MODEL double add_to_odd(double a, double b) {
  const double sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  if (!(fabs(error) > 0) || same_bits<Reg>(sum) & 1) return sum;
  return same_bits<double>(same_bits<Reg>(sum) + ((error > 0) == (sum > 0) ? 1 : -1));
}

EMU_MODEL double extreme(bool larger, int modifiers, double a, double b) {
  if (modifiers & xorsign)
    return copysign(1.0, a) * copysign(1.0, b) * extreme(larger, modifiers & NaN, fabs(a), fabs(b));
  if (a != a || b != b) return modifiers & NaN ? NAN : a != a ? b : a;
  return (a == b ? copysign(1.0, a) > 0 : a > b) == larger ? a : b;
}

EMU_MODEL double evaluate(Operation operation, int modifiers, double a, double b, double c) {
  switch (operation) {
    case Operation::add: return add_to_odd(a, b);
    case Operation::sub: return add_to_odd(a, -b);
    case Operation::mul: return a * b;
    case Operation::fma: return add_to_odd(a * b, c);
    case Operation::div: return a / b;
    case Operation::min: return extreme(false, modifiers, a, b);
    case Operation::max: return extreme(true, modifiers, a, b);
    case Operation::neg: return -a;
    case Operation::abs: return fabs(a);
    case Operation::rcp: return 1 / a;
    case Operation::sqrt: return ::sqrt(a);
    case Operation::rsqrt: return 1 / ::sqrt(a);
    case Operation::ex2: return exp2(a);
    case Operation::lg2: return log2(a);
    default: return ::tanh(a);
  }
}

// On `count` packed floats of at most 32 bits.
EMU_MODEL Reg compute(Operation operation, Type type, int count, Rounding rounding, int modifiers, Reg a, Reg b, Reg c) {
  Reg result = 0;
  for (int shift = 0; count--; shift += packed_bits(type)) {
    const double exact = evaluate(operation, modifiers, operand(type, a >> shift, modifiers),
                                  operand(type, b >> shift, modifiers), operand(type, c >> shift, modifiers));
    result |= encode(type, exact, rounding, modifiers) << shift;
  }
  return result;
}

EMU_MODEL Reg prmt(Reg low, Reg high, Reg selector) {
  const Reg pool = high << 32 | unsigned(low);
  Reg result = 0;
  for (int place = 0; place < 4; ++place, selector >>= 4) {
    const Reg byte = pool >> 8 * (selector & 7) & 255;
    result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

EMU_MODEL Reg lop3(Reg a, Reg b, Reg c, Reg table) {
  Reg result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

}  // namespace emu
