// The words that tell tcgen05.mma and tcgen05.cp what to do. No assembler sees them, so every field is checked here.
#pragma once
#include "descriptor.h"

namespace emu {

constexpr Reg bit_range(int low, int high) { return ~Reg(0) >> (63 - high) & ~Reg(0) << low; }

Descriptor tcgen05_matrix(Reg bits, const char *what, int arch) {
  const auto refuse = [&](const char *why) { fault("illegal operand", text("gives %s the descriptor %#018llx, %s", what, bits, why)); };
  if ((bits >> 46 & 7) != 1) refuse("whose bits 46 to 48 are not the constant 1");
  if (bits & (bit_range(14, 15) | bit_range(30, 31) | bit_range(53, 60))) refuse("which has reserved bits set");
  if (bits >> 52 & 1 && arch != 1030) refuse("whose leading offset is an address, as only sm_103a allows");
  if (bits >> 52 & 1) no_model("a descriptor whose leading offset is an address");
  if (bits >> 61 == 1) no_model("a swizzle of 32-byte atoms");
  if (bits >> 61 & 1) refuse("which names no swizzle");
  return Descriptor(bits);
}

// The instruction descriptor.
struct ProductForm {
  struct Side {
    Type type;
    bool negated, transposed;
    unsigned scale_id;
  } a, b;
  Type d = Type::f32, scale = Type::ue8m0;
  int m, n, k;
  bool saturates = false;

  ProductForm(const TensorProduct &product, unsigned bits) : m((bits >> 24 & 31) * 16), n((bits >> 17 & 63) * 8), product(product), bits(bits) {
    const TensorKind kind = product.kind;
    k = is_dense_fp4() ? 64 : kind == TensorKind::f16 ? 16 : kind == TensorKind::tf32 ? 8 : 32;
    require(!(bits & 7), "which is for a sparse product");
    if (product.scales) read_scaled();
    else read_plain();
    require(n >= 8 && n <= 256, text("whose N is %d, not from 8 to 256", n));
    a = side('A', bits >> 7 & 7, bits >> 13 & 1, bits >> 15 & 1, bits >> 29 & 3);
    b = side('B', bits >> 10 & 7, bits >> 14 & 1, bits >> 16 & 1, bits >> 4 & 3);
    require(kind != TensorKind::f16 || (a.type == b.type && (d == Type::f32 || a.type == Type::f16)), "whose types of A, B and D do not go together");
    require(!b.transposed || k != 32 || n % 16 == 0, "whose N is no multiple of 16, as an N-major B of bytes needs");
    require(!a.transposed || !product.a_in_tensor_memory, "whose A is M-major, which it cannot be in tensor memory");
  }

  bool is_dense_fp4() const { return product.kind == TensorKind::mxf4 || product.kind == TensorKind::mxf4nvf4; }

 private:
  const TensorProduct &product;
  unsigned bits;

  void require(bool holds, const string &why) const {
    if (!holds) fault("illegal operand", text("gives tcgen05.mma the instruction descriptor %#010x, ", bits) + why);
  }

  void read_scaled() {
    require(!(bits & (1 << 3 | 1 << 6 | bit_range(24, 26))), "which has reserved bits set");
    require(!(bits >> 31) || (is_dense_fp4() && product.arch == 1030), "whose K is 96, as only the 4-bit kinds of sm_103a allow");
    if (bits >> 31) no_model("tcgen05.mma with a K of 96");
    require(m == 128, text("whose M is %d, not 128", m));
    if (!(bits >> 23 & 1)) scale = Type::ue4m3;
    require(scale == Type::ue8m0 || product.scales == 4, "whose scales are ue4m3, which only blocks of 16 have");
  }

  void read_plain() {
    const bool integers = product.kind == TensorKind::i8;
    const unsigned sums = bits >> 4 & 3;
    saturates = bits >> 3 & 1;
    if (product.keeps_b && (m != 128 || bits >> 30)) no_model("tcgen05.mma.ws with fewer than 128 rows, or with a shift");
    require(!product.keeps_b || n == 64 || n == 128 || n == 256, text("whose N is %d, not 64, 128 or 256", n));
    require(!(bits & (1 << 6 | 1 << 23 | bit_range(29, 31))) && (integers || !saturates), "which has reserved bits set");
    require(m == 64 || m == 128, text("whose M is %d, not 64 or 128", m));
    require(integers ? sums == 2 : sums == 1 || (sums == 0 && product.kind != TensorKind::tf32), "whose type of D the kind lacks");
    d = integers ? Type::s32 : sums ? Type::f32 : Type::f16;
  }

  // Gives f64 for a code that the kind lacks.
  Type type_of(unsigned code) const {
    using enum Type;
    constexpr Type narrow[8] = {e4m3, e5m2, f64, e2m3, e3m2, e2m1, f64, f64};
    switch (product.kind) {
      case TensorKind::f16: return code == 0 ? f16 : code == 1 ? bf16 : f64;
      case TensorKind::tf32: return code == 2 ? tf32 : f64;
      case TensorKind::i8: return code == 0 ? u8 : code == 1 ? s8 : f64;
      default: return !is_dense_fp4() ? narrow[code] : code == 1 ? e2m1 : f64;
    }
  }

  Side side(char name, unsigned code, bool negated, bool transposed, unsigned scale_id) const {
    const Type type = type_of(code);
    require(type != Type::f64, text("whose type %u of %c the kind lacks", code, name));
    require(!negated || d != Type::s32, "which negates integers");
    require(!transposed || (type != Type::e2m1 && type != Type::e2m3 && type != Type::e3m2), text("whose %c has codes of less than a byte and is not K-major", name));
    if (transposed && type == Type::tf32) no_model("a tf32 operand that is not K-major");
    require(!product.scales || scale_id % product.scales == 0, text("whose scale id %u of %c is no multiple of its %d scales", scale_id, name, product.scales));
    return {type, negated, transposed, scale_id};
  }
};

}  // namespace emu
