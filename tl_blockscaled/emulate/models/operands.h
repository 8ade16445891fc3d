// Moves the operands of an asm statement into registers and out again. For the CPU and the GPU.
#pragma once
#include "types.h"

#ifdef __CUDACC__
#define EMU_OPERAND __device__ __forceinline__
#else
#define EMU_OPERAND inline
#endif

namespace emu {

template <class T> EMU_OPERAND Reg to_register(T value) { return (Reg)value; }
EMU_OPERAND Reg to_register(float value) { return __builtin_bit_cast(unsigned, value); }
EMU_OPERAND Reg to_register(double value) { return __builtin_bit_cast(Reg, value); }

template <class T> EMU_OPERAND void from_register(T &target, Reg value) { target = (T)value; }
EMU_OPERAND void from_register(float &target, Reg value) { target = __builtin_bit_cast(float, unsigned(value)); }
EMU_OPERAND void from_register(double &target, Reg value) { target = __builtin_bit_cast(double, value); }

}  // namespace emu
