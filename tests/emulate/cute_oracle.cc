// Prints, as lines of JSON, what NVIDIA's CuTe makes of tcgen05's descriptors and layouts. It runs on the host.
#include <cstdio>

#include <cute/arch/util.hpp>

alignas(1024) static char shared[1 << 16];
static unsigned offset_of(const void *pointer) { return static_cast<const char *>(pointer) - shared; }
// CuTe has this only on a GPU.
#define cast_smem_ptr_to_uint offset_of

#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>

using namespace cute;
using UMMA::Major;

template <class Entry> void table(const char *name, int rows, int columns, Entry entry) {
  printf(", \"%s\": [", name);
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < columns; ++column)
      printf("%s%llu%s", column ? "," : row ? ",[" : "[", static_cast<unsigned long long>(entry(row, column)), column + 1 < columns ? "" : "]");
  printf("]");
}

// The last K step of a tile with four: its descriptor, and the byte at which each of its elements starts.
template <class T, Major major, class Atom> void matrix(int swizzle) {
  constexpr int K = 32 / sizeof(T);
  auto tile = make_tensor(make_smem_ptr(reinterpret_cast<T *>(shared)), tile_to_shape(Atom{}, Shape<_256, Int<4 * K>>{}));
  auto step = local_tile(tile, Shape<_256, Int<K>>{}, make_coord(0, 3));
  printf("{\"key\": [\"matrix\", %zu, %d, %d], \"descriptor\": %llu", sizeof(T), int(major), swizzle,
         static_cast<unsigned long long>(UMMA::make_umma_desc<major>(step).desc_));
  table("places", 256, K, [&](int row, int k) { return offset_of(&tile(row, 3 * K + k)); });
  puts("}");
}

template <class T> void matrices() {
  matrix<T, Major::K, UMMA::Layout_K_INTER_Atom<T>>(16), matrix<T, Major::K, UMMA::Layout_K_SW32_Atom<T>>(32);
  matrix<T, Major::K, UMMA::Layout_K_SW64_Atom<T>>(64), matrix<T, Major::K, UMMA::Layout_K_SW128_Atom<T>>(128);
  if constexpr (sizeof(T) < 4) {
    matrix<T, Major::MN, UMMA::Layout_MN_INTER_Atom<T>>(16), matrix<T, Major::MN, UMMA::Layout_MN_SW32_Atom<T>>(32);
    matrix<T, Major::MN, UMMA::Layout_MN_SW64_Atom<T>>(64), matrix<T, Major::MN, UMMA::Layout_MN_SW128_Atom<T>>(128);
  }
}

// Places in tensor memory are printed in bits: lane << 21 | column << 5 | bit.
template <class T, class Storage, int M, int N> void fragment(const char *name) {
  auto layout = UMMA::tmem_frg_1sm<T, Storage, UMMA::TmemAllocMode::NonInterleaved>::make(Shape<Shape<Int<M>, Int<N>>, _1, _1>{}).layout();
  printf("{\"key\": [\"%s\", %d, %d]", name, sizeof_bits_v<T>, M);
  table("places", M, N, [&](int row, int column) { return layout(make_coord(row, column), 0, 0) * sizeof_bits_v<T>; });
  puts("}");
}

// The places of four scales for each row, in each of the four copies.
template <int rows, bool is_a> void scales() {
  auto layout = UMMA::tmem_sf_frg<float_ue4m3_t, 16, 1, is_a>::make(Shape<Shape<Int<rows>, Shape<_16, _4>>, _1, _1>{}).layout();
  printf("{\"key\": [\"scales\", %d]", int(is_a));
  table("places", 4 * rows, 4, [&](int row, int scale) { return 8 * layout(make_coord(row, 16 * scale), 0, 0); });
  puts("}");
}

// The place of each half of each thread's registers.
template <class Op, bool stores> void transfer(const char *shape) {
  using Traits = Copy_Traits<Op>;
  conditional_t<stores, typename Traits::SrcLayout, typename Traits::DstLayout> registers;
  printf("{\"key\": [\"%s\", \"%s\"]", stores ? "st" : "ld", shape);
  table("places", 32, size<1>(registers) / 16, [&](int thread, int half) { return typename Traits::ValID{}(registers(thread, 16 * half)); });
  puts("}");
}

#define TRANSFERS(name, shape)                                                                                          \
  transfer<SM100_TMEM_LOAD_##name##4x, false>(shape ".x4"), transfer<SM100_TMEM_STORE_##name##4x, true>(shape ".x4");   \
  transfer<SM100_TMEM_LOAD_##name##4x_16b, false>(shape ".x4.pack::16b"), transfer<SM100_TMEM_STORE_##name##4x_16b, true>(shape ".x4.unpack::16b")

// The place of each byte of each row, in each copy that is made of it.
template <class Op> void tensor_copy(const char *shape, int rows, int bytes) {
  printf("{\"key\": [\"cp\", \"%s\"]", shape);
  table("places", 128, bytes, [&](int row, int byte) { return typename Copy_Traits<Op>::ValID{}(row % rows + rows * 8 * (byte + row / rows * bytes)); });
  puts("}");
}

// A scale's id is the top two bits of its address.
template <class A, class B, class Scale, int N, Major a_major, Major b_major, bool negated> void scaled(int number, unsigned a_id, unsigned b_id) {
  auto form = UMMA::make_instr_desc_block_scaled<A, B, float, Scale, 128, N, a_major, b_major, UMMA::ScaleIn(negated)>();
  printf("{\"key\": [\"form\", %d], \"descriptor\": %u}\n", number, unsigned(UMMA::make_runtime_instr_desc_block_scaled<>(form, a_id << 30, b_id << 30) >> 32));
}

template <class A, class B, class D, int M, int N, Major a_major, Major b_major, bool negated> void plain(int number) {
  auto form = UMMA::make_instr_desc<A, B, D, M, N, a_major, b_major, UMMA::ScaleIn::One, UMMA::ScaleIn(negated)>();
  printf("{\"key\": [\"form\", %d], \"descriptor\": %u}\n", number, form.desc_);
}

int main() {
  matrices<uint8_t>(), matrices<uint16_t>(), matrices<uint32_t>();
  fragment<float, int32_t, 128, 256>("d"), fragment<float, int32_t, 64, 256>("d"), fragment<half_t, int32_t, 128, 256>("d");
  fragment<half_t, half_t, 128, 16>("a"), fragment<half_t, half_t, 64, 16>("a"), fragment<uint8_t, uint8_t, 128, 32>("a");
  scales<128, true>(), scales<256, false>();
  TRANSFERS(32dp32b, "32x32b");
  TRANSFERS(16dp64b, "16x64b");
  TRANSFERS(16dp128b, "16x128b");
  TRANSFERS(16dp256b, "16x256b");
  TRANSFERS(16dp32b, "16x32bx2");
  tensor_copy<SM100_UTCCP_4x32dp128bit_1cta>("32x128b.warpx4", 32, 16);
  tensor_copy<SM100_UTCCP_128dp128bit_1cta>("128x128b", 128, 16);
  tensor_copy<SM100_UTCCP_128dp256bit_1cta>("128x256b", 128, 32);
#include "forms.inc"
}
