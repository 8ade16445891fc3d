// Warp-wide instructions that an older GPU lacks, built from those that it has.
#pragma once
#include "fragments.h"
#include "operands.h"

namespace emu {

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

EMU_MODEL int lane_index() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

EMU_MODEL unsigned to_shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// Each lane fetches the rows of A and B that meet in its four sums. One copy serves all of a kernel's MMAs.
template <int k, Type a_type, Type b_type, int scales, Type scale_type>
__device__ __noinline__ float4 multiply(uint4 a, uint2 b, float4 c, uint2 words, uint4 selectors) {
  constexpr int bits = 256 / k, per_register = 32 / bits;
  const int lane = lane_index();
  float sums[4] = {c.x, c.y, c.z, c.w};
#pragma unroll
  for (int element = 0; element < 4; ++element) {
    const Place place = c_place(lane, element);
    const unsigned a_scales = __shfl_sync(ALL_LANES, words.x, a_scale_lane(place.row, selectors.y)) >> 8 * selectors.x;
    const unsigned b_scales = __shfl_sync(ALL_LANES, words.y, b_scale_lane(place.column, selectors.w)) >> 8 * selectors.z;
    double total = 0;
#pragma unroll 1
    for (int part = 0; part < 8; ++part) {
      // Elements from part * per_register lie in lane part % 4 of the row's quad, in its later registers from 4 on.
      const unsigned a_own = part < 4 ? (element < 2 ? a.x : a.y) : (element < 2 ? a.z : a.w);
      const unsigned a_word = __shfl_sync(ALL_LANES, a_own, 4 * (place.row % 8) + part % 4);
      const unsigned b_word = __shfl_sync(ALL_LANES, part < 4 ? b.x : b.y, 4 * place.column + part % 4);
      const int shift = 8 * (part * scales / 8);
      const double scale = scales ? decode(scale_type, a_scales >> shift) * decode(scale_type, b_scales >> shift) : 1;
#pragma unroll 1
      for (int at = 0; at < per_register * bits; at += bits)
        total += scale * element_value(a_type, bits, a_word >> at) * element_value(b_type, bits, b_word >> at);
    }
    sums[element] = total + sums[element];
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

template <int k, int bits, Type a_type, Type b_type, Type c_type, int scales = 0, Type scale_type = Type::f32>
EMU_OPERAND void mma(const MmaLane &own) {
  static_assert(k * bits == 256 && c_type == Type::f32);
  const auto sum = [&](int element) { return __uint_as_float(own.c[element]); };
  const uint4 selectors = scales ? make_uint4(own.a_selector[0] & 3, own.a_selector[1] & 1, own.b_selector[0] & 3, own.b_selector[1] & 3)
                                 : uint4{};
  const float4 d = multiply<k, a_type, b_type, scales, scale_type>(
      make_uint4(own.a[0], own.a[1], own.a[2], own.a[3]), make_uint2(own.b[0], own.b[1]),
      make_float4(sum(0), sum(1), sum(2), sum(3)), make_uint2(own.a_scales, own.b_scales), selectors);
  own.d[0] = to_register(d.x), own.d[1] = to_register(d.y), own.d[2] = to_register(d.z), own.d[3] = to_register(d.w);
}

// Only the form that widens 4 or 6 bits to 8.
EMU_OPERAND void ldmatrix(int count, bool, int element_bits, Reg *values, Reg address) {
  __syncwarp();
  for (int matrix = 0; matrix < count; ++matrix) {
    const unsigned row = __shfl_sync(ALL_LANES, unsigned(address), 8 * matrix + lane_index() / 4);
    values[matrix] = widened_elements(static_cast<unsigned char *>(__cvta_shared_to_generic(row)), lane_index(), element_bits);
  }
  __syncwarp();
}

}  // namespace emu
