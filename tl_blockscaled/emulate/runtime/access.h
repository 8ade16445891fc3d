// Loads, stores and atomics, whether the kernel's C++ makes them or its asm.
//
// Kernels are compiled with -fsanitize=thread only for the call that it puts before each access.
#pragma once
#include "cluster.h"

extern "C" char __executable_start, _end;

namespace emu {

inline bool is_local(const void *pointer) { return Reg(static_cast<const char *>(pointer) - self->stack) < STACK_BYTES; }

inline bool is_shared(const void *pointer, const Block &block = *self->block) {
  return Reg(static_cast<const char *>(pointer) - block.shared) < SHARED_WINDOW;
}

// The block of this cluster whose shared memory `pointer` is in, if any.
Block *visit_holder(const void *pointer) {
  for (Block *block : self->block->cluster->blocks)
    if (is_shared(pointer, *block)) return &visit(*block);
  return nullptr;
}

void check_registers(const void *pointer, unsigned bytes, bool writes) {
  const char *start = static_cast<const char *>(pointer);
  for (const HeldRegisters &held : self->held)
    if (start < held.end && start + bytes > held.start && (writes || held.written))
      fault("race", text("%s a register of %s while the wgmma at line %d may still be %s it; a wait is missing", verb(writes),
                         held.written ? "the accumulator" : "A", held.line, held.written ? "writing" : "reading"));
}

// `site` tells one load in a line from another.
void check_access(const void *pointer, unsigned bytes, bool writes, const void *site) {
  if (pointer >= &__executable_start && pointer < &_end) return;  // Constants and arguments.
  const unsigned alignment = bytes & (bytes - 1) ? 1 : std::min(bytes, 32u);
  if (Block *block = visit_holder(pointer)) {
    const unsigned address = static_cast<const char *>(pointer) - block->shared;
    check_shared_bounds(address, bytes, alignment, verb(writes), *block);
    if (writes) return write_shared(address, bytes, verb(writes), *block);
    read_shared(address, bytes, verb(writes), *block);
    if (block == self->block) log_load("ld.shared", site, address, bytes);
    return;
  }
  check_global(Reg(pointer), bytes, alignment, verb(writes));
  const void **recent = self->recent_loads;
  if (pointer == recent[0] || pointer == recent[1]) return;
  recent[1] = recent[0], recent[0] = pointer;
  note_progress();
}

char *pointer_to(Space space, Reg address, unsigned bytes, bool writes) {
  if (space == Space::global) check_global(address, bytes, 1, verb(writes));
  if (space == Space::global || space == Space::generic) return reinterpret_cast<char *>(address);
  const auto [block, offset] = shared_place(space, address);
  check_shared_bounds(offset, bytes, 1, verb(writes), block);
  return block.shared + offset;
}

// A thread that sees the same value in the same place again is waiting for another to change it.
void poll(const void *pointer, Reg value) {
  if (self->polled_address == Reg(pointer) && self->polled_value == value) suspend(Wait::memory, Reg(pointer));
  self->polled_address = Reg(pointer), self->polled_value = value;
}

void load(Space space, Reg address, int bytes, int count, Reg *values, bool polls) {
  const char *pointer = pointer_to(space, address, bytes * count, false);
  if (!is_local(pointer) && !(polls && visit_holder(pointer)))
    check_access(pointer, bytes * count, false, __builtin_return_address(0));
  for (int each = 0; each < count; ++each) values[each] = 0, memcpy(values + each, pointer + each * bytes, bytes);
  if (polls) poll(pointer, values[0]);
}

void store(Space space, Reg address, int bytes, int count, const Reg *values) {
  char *pointer = pointer_to(space, address, bytes * count, true);
  if (!is_local(pointer)) check_access(pointer, bytes * count, true, nullptr);
  for (int each = 0; each < count; ++each) memcpy(pointer + each * bytes, values + each, bytes);
}

// Of two integers of `bytes`, or of two floats.
Reg combine(Combine how, Type type, int bytes, Reg a, Reg b) {
  const int unused = 64 - 8 * bytes;
  const bool is_float = type != Type::s32 && type != Type::u8;
  const bool less = is_float ? decode(type, a) < decode(type, b)
                    : type == Type::s32 ? static_cast<long long>(a << unused) < static_cast<long long>(b << unused)
                                        : a << unused < b << unused;
  switch (how) {
    case Combine::add: return is_float ? encode(type, decode(type, a) + decode(type, b), Rounding::rn, 0) : a + b;
    case Combine::min: return less ? a : b;
    case Combine::max: return less ? b : a;
    case Combine::bit_and: return a & b;
    case Combine::bit_or: return a | b;
    case Combine::bit_xor: return a ^ b;
    default: return b;
  }
}

Reg atomic(Space space, Reg address, Combine how, Type type, int bytes, Reg value, Reg swap) {
  char *pointer = pointer_to(space, address, bytes, true);
  if (Block *block = visit_holder(pointer)) {
    // Like reads, atomics race with plain stores and not with each other.
    check_shared_bounds(pointer - block->shared, bytes, bytes, "updates", *block);
    read_shared(pointer - block->shared, bytes, "updates", *block);
  } else {
    check_global(Reg(pointer), bytes, bytes, "updates");
  }
  Reg old = 0;
  memcpy(&old, pointer, bytes);
  const Reg updated = how != Combine::cas ? combine(how, type, bytes, old, value) : memcmp(&old, &value, bytes) ? old : swap;
  memcpy(pointer, &updated, bytes);
  if (memcmp(&old, &updated, bytes)) note_progress();
  else poll(pointer, old);
  return old;
}

void prefetch(Reg address, Reg bytes) {
  if (unsigned(bytes) % 16) fault("misaligned", text("prefetches %u bytes, which is no multiple of 16", unsigned(bytes)));
  if (unsigned(bytes)) check_global(address, unsigned(bytes), 16, "prefetches");
}

struct BoundsCheck {
  const char *file;
  unsigned line, column;
  struct {
    unsigned short kind, info;
    char name[1];
  } *array;
};

}  // namespace emu

#define EMU_HOOK(name, parameters, bytes, writes)                                                    \
  extern "C" void __tsan_##name parameters {                                                         \
    if (!emu::is_local(pointer)) emu::check_access(pointer, bytes, writes, __builtin_return_address(0)); \
    else if (!emu::self->held.empty()) emu::check_registers(pointer, bytes, writes);                 \
  }
#define EMU_HOOKS(bytes)                                         \
  EMU_HOOK(read##bytes, (void *pointer), bytes, false)           \
  EMU_HOOK(write##bytes, (void *pointer), bytes, true)           \
  EMU_HOOK(unaligned_read##bytes, (void *pointer), bytes, false) \
  EMU_HOOK(unaligned_write##bytes, (void *pointer), bytes, true)
EMU_HOOKS(1) EMU_HOOKS(2) EMU_HOOKS(4) EMU_HOOKS(8) EMU_HOOKS(16)
EMU_HOOK(read_range, (void *pointer, unsigned long bytes), bytes, false)
EMU_HOOK(write_range, (void *pointer, unsigned long bytes), bytes, true)

extern "C" void __tsan_init() {}
extern "C" void __tsan_func_entry(void *) {}
extern "C" void __tsan_func_exit() {}

extern "C" void __ubsan_handle_out_of_bounds(emu::BoundsCheck *check, long index) {
  emu::fault("out of bounds", emu::text("takes element %d of an array of type %s", int(index), check->array->name));
}
extern "C" void __ubsan_handle_divrem_overflow(void *, void *, void *) {
  emu::fault("division by zero", "divides an integer by zero");
}
