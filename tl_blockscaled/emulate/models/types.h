// The types that translated assembly and the models have in common.
#pragma once

#ifdef __CUDACC__
#define EMU_MODEL __device__ inline
#else
#define EMU_MODEL
#endif

namespace emu {

// Any register. Bits above its width may hold anything, so whoever reads one cuts them off.
using Reg = unsigned long long;

enum class Type { e2m1, e2m3, e3m2, e4m3, e5m2, ue4m3, f16, bf16, tf32, f32, f64, ue8m0, s4, u4, s8, u8, s32 };
enum class Rounding { rn, rna, rz, rm, rp };
enum class Operation { add, sub, mul, fma, div, min, max, neg, abs, rcp, sqrt, rsqrt, ex2, lg2, tanh };

// The room that an element takes in an operand of a plain MMA.
constexpr int operand_bits(Type type) {
  return type == Type::tf32 ? 32 : type == Type::f16 || type == Type::bf16 ? 16 : type == Type::s4 || type == Type::u4 ? 4 : 8;
}

// Suffixes of an instruction, as bits.
enum Modifier { satfinite = 1, relu = 2, ftz = 4, sat = 8, NaN = 16, xorsign = 32 };

// An m16n8 mma.sync. Each element of A and B has a container of `bits`. With no `scales` it is a plain one.
struct Mma {
  int k, bits;
  Type a, b, c;
  int scales;
  Type scale;
};

// What one lane gives to an MMA. A selector is a byte id and a thread id.
struct MmaLane {
  Reg *d;
  const Reg *a, *b, *c;
  Reg a_scales, b_scales;
  const Reg *a_selector, *b_selector;
};

}  // namespace emu
