// What a kernel built for the CPU can ask of the runtime.
#pragma once
#include "../models/types.h"

namespace emu {

enum class Space { generic, global, shared, cluster };
enum class Shuffle { idx, up, down, bfly };
enum class Combine { add, min, max, bit_and, bit_or, bit_xor, exch, cas };

struct Index {
  unsigned x, y, z;
};

void at(int line);
[[noreturn]] void trap(const char *what);
void poison(void *local, Reg bytes);

void *dynamic_shared();
void *static_shared(const char *name, int site, Reg bytes, Reg alignment);
unsigned to_shared(const void *pointer);
void *from_shared(Reg address);

void load(Space space, Reg address, int bytes, int count, Reg *values, bool polls);
void store(Space space, Reg address, int bytes, int count, const Reg *values);
// Gives the old value. `type` is s32 for any signed integer, u8 for any unsigned one, or a float.
Reg atomic(Space space, Reg address, Combine how, Type type, int bytes, Reg value, Reg swap);
void prefetch(Reg address, Reg bytes);

int lane_index();
int warp_index();
void sync_warp(Reg mask);
bool elect(Reg mask);
Reg ballot(Reg mask, bool vote);
Reg shuffle(Shuffle mode, Reg mask, Reg value, int selector, int width);
Reg reduce_warp(Combine how, bool is_signed, Reg mask, Reg value);
void ldmatrix(int count, bool transposed, int element_bits, Reg *values, Reg address);
void stmatrix(int count, bool transposed, Reg address, const Reg *values);
void mma(const Mma &shape, const MmaLane &lane);

// An m64 wgmma, whose K is 32 bytes.
struct Wgmma {
  int n;
  Type a, b, c;
  bool a_transposed, b_transposed, negated;
};

// Where registers lie: in one array, or each in its own place.
struct Registers {
  const void *array;
  const void *const *places;
};

// With no registers of A, a descriptor gives it. Locals below `frame` are gone when the caller returns.
struct WgmmaLane {
  Registers d, a;
  Reg a_descriptor, b_descriptor;
  bool accumulates;
  const void *frame;
};

void wgmma(const Wgmma &shape, const WgmmaLane &lane);
void wgmma_commit();
void wgmma_wait(unsigned groups_left);
void set_max_registers(unsigned count);

enum class TensorShape { s32x32b, s16x64b, s16x128b, s16x256b, s16x32bx2 };
enum class TensorKind { f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };

// A tcgen05.ld or tcgen05.st. If `packed`, a register is the low halves of two columns.
struct TensorTransfer {
  TensorShape shape;
  bool stores, packed;
  unsigned half_offset;
};

// A tcgen05.mma. `arch` is __CUDA_ARCH__, `form` is the instruction descriptor, and `scales` counts those of one row.
struct TensorProduct {
  TensorKind kind;
  int arch;
  unsigned d;
  bool a_in_tensor_memory;
  Reg a, b;
  unsigned form;
  bool accumulates, masks, keeps_b;  // The last is .ws.
  int scales;
  unsigned a_scales, b_scales;
};

void tensor_allocate(Reg address, unsigned columns);
void tensor_deallocate(Reg address, unsigned columns);
void tensor_relinquish();
void tensor_transfer(const TensorTransfer &form, Reg address, int count, Reg *values);
void tensor_wait(bool stores);
void tensor_copy(int rows, int bits, Reg to, Reg descriptor, int arch);
void tensor_product(const TensorProduct &product);
void tensor_commit(Space space, Reg address, Reg ranks);

Index cluster_shape();
Index cluster_grid();
Index cluster_position();
Index position_in_cluster();
unsigned cluster_rank();
unsigned cluster_ranks();
Reg map_to_rank(Space space, Reg address, unsigned rank);
void cluster_arrive();
void cluster_wait();

// No `threads` means all that have not exited. Gives how many voted.
int barrier(unsigned id, unsigned threads, bool waits, bool vote);
void mbarrier_init(Reg address, unsigned count);
void mbarrier_expect(Space space, Reg address, unsigned bytes);
Reg mbarrier_arrive(Space space, Reg address, unsigned count);
bool mbarrier_try_wait(Reg address, Reg parity);

void fence_proxy_async();
void cp_async(Reg to, Reg from, unsigned bytes, unsigned valid);
void cp_async_commit();
void cp_async_wait(unsigned groups_left);
// If `counted`, the mbarrier's count already allows for this arrival, as `.noinc` says.
void cp_async_arrive(Reg mbarrier, bool counted);
// A load with no `ranks` is not multicast.
void bulk_load(Reg to, Reg from, unsigned bytes, Reg mbarrier, Reg ranks);
void store_async(Reg to, unsigned word, Reg mbarrier);
void bulk_store(Reg to, Reg from, unsigned bytes);
// `box` is a tensor map's address and `rank` coordinates.
void tensor_load(int rank, Reg to, const Reg *box, Reg mbarrier, Reg ranks);
void tensor_store(int rank, const Reg *box, Reg from);
void bulk_commit();
void bulk_wait(unsigned groups_left);

double decode(Type type, Reg code);
Reg encode(Type type, double value, Rounding rounding, int modifiers);
Reg convert(Type to, Type from, Rounding rounding, int modifiers, Reg value);
Reg convert_two(Type to, Type from, Rounding rounding, int modifiers, Reg high, Reg low);
Reg convert_pair(Type to, Type from, Rounding rounding, int modifiers, Reg pair);
Reg convert_to_integer(Type from, Rounding rounding, double least, double most, Reg value);
Reg compute(Operation operation, Type type, int count, Rounding rounding, int modifiers, Reg a, Reg b, Reg c);
Reg prmt(Reg low, Reg high, Reg selector);
Reg lop3(Reg a, Reg b, Reg c, Reg table);

// Each kernel's build defines it.
void enter(int kernel, char *arguments);
constexpr int ARGUMENT_BYTES = 128;

}  // namespace emu
