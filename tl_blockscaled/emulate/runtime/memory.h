// Checks every access: bounds and alignment anywhere, and in shared memory races and copies in flight.
//
// Kernels are compiled with -fsanitize=thread only for the call that it puts before each access.
#pragma once
#include "../models/numbers.h"
#include "banks.h"
#include "state.h"

extern "C" char __executable_start, _end;

namespace emu {

const char *verb(bool writes) { return writes ? "writes" : "reads"; }

string shared_name(const Block &block, unsigned address, bool with_offset = true) {
  const Buffer *nearest = nullptr;
  string names;
  for (const vector<Buffer> *buffers : {&std::as_const(launch.shared_buffers), &block.statics})
    for (const Buffer &buffer : *buffers) {
      if (buffer.start > address || (nearest && buffer.start < nearest->start)) continue;
      // Buffers that are never live together may share a place.
      names = nearest && buffer.start == nearest->start ? names + " or " + buffer.name : buffer.name;
      nearest = &buffer;
    }
  if (!nearest) return text("shared address %u", address);
  return with_offset ? text("byte %llu of %s", address - nearest->start, names.c_str()) : names;
}

void check_alignment(const char *deed, Reg address, Reg alignment, const string &place) {
  if (address % alignment)
    fault("misaligned", text("%s %s, which is not on a %llu-byte boundary", deed, place.c_str(), alignment));
}

void check_global(Reg address, Reg bytes, Reg alignment, const char *deed) {
  const Buffer *nearest = nullptr;
  Reg distance = Reg(1) << 35;
  for (const Buffer &tensor : launch.tensors) {
    const Reg offset = address - tensor.start;
    if (offset < tensor.bytes && bytes <= tensor.bytes - offset) {
      if (address & (alignment - 1))
        check_alignment(deed, address, alignment, text("byte %llu of %s", offset, tensor.name.c_str()));
      return;
    }
    const Reg away = address < tensor.start ? -offset : offset - std::min(offset, tensor.bytes);
    if (away < distance) nearest = &tensor, distance = away;
  }
  if (!nearest) fault("out of bounds", text("%s %llu bytes at address %#llx, which is in no tensor", deed, bytes, address));
  fault("out of bounds", text("%s %llu bytes at byte %lld of %s, which has %llu bytes", deed, bytes,
                              static_cast<long long>(address - nearest->start), nearest->name.c_str(), nearest->bytes));
}

void check_shared_bounds(unsigned address, unsigned bytes, unsigned alignment, const char *deed) {
  const Block &block = *self->block;
  auto holds = [&](Reg start, Reg size) { return address >= start && Reg(address) + bytes <= start + size; };
  bool inside = holds(SHARED_START, launch.shared_bytes);
  for (const Buffer &buffer : block.statics) inside |= holds(buffer.start, buffer.bytes);
  if (!inside)
    fault("out of bounds", text("%s %u bytes outside the block's shared memory, at %s", deed, bytes,
                                shared_name(block, address).c_str()));
  if (address & (alignment - 1)) check_alignment(deed, address, alignment, shared_name(block, address));
}

string race(const char *deed, unsigned address, const Touch &other, bool other_writes) {
  const string place = shared_name(*self->block, address), who = name_of_thread(other.thread);
  if (other.in_flight)
    return text("%s %s while the copy that %s started at line %d may still be %s it; a wait is missing", deed,
                place.c_str(), who.c_str(), other.line, other_writes ? "writing" : "reading");
  return text("%s %s, which %s %s at line %d; no barrier or wait orders the two", deed, place.c_str(), who.c_str(),
              other_writes ? "writes" : "reads", other.line);
}

// Two warps may store the same value. Whether they do is known only after the second store.
struct {
  unsigned address, bytes;
  char before[32];
  string message;
} double_write;

inline void settle_double_write() {
  if (!double_write.bytes) return;
  if (memcmp(self->block->shared + double_write.address, double_write.before, double_write.bytes))
    fault("race", double_write.message);
  double_write.bytes = 0;
}

inline Touch touch_now(bool in_flight = false) {
  const Warp &warp = *self->warp;
  return {warp.clock.time[warp.index], self->line, short(self->index), static_cast<unsigned char>(warp.index), in_flight};
}

inline bool is_past(const Touch &touch) {
  return !touch.in_flight && touch.time <= self->warp->clock.time[touch.agent];
}

std::map<int, string> unwritten_reads;

void read_shared(unsigned address, unsigned bytes, const char *deed) {
  const Touch now = touch_now();
  for (unsigned byte = address; byte < address + bytes; ++byte) {
    const Touch &write = self->block->writes[byte];
    if (!is_past(write)) fault("race", race(deed, byte, write, true));
    if (write.time <= self->block->born && !unwritten_reads.count(self->line))
      unwritten_reads[self->line] = shared_name(*self->block, byte);
    self->warp->reads[byte] = now;
  }
}

void write_shared(unsigned address, unsigned bytes, const char *deed, bool in_flight = false) {
  Block &block = *self->block;
  settle_double_write();
  for (const Warp &warp : block.warps)
    for (unsigned byte = address; byte < address + bytes; ++byte)
      if (!is_past(warp.reads[byte])) fault("race", race(deed, byte, warp.reads[byte], false));
  const Touch now = touch_now(in_flight);
  for (unsigned byte = address; byte < address + bytes; ++byte) {
    Touch &write = block.writes[byte];
    if (block.stores[byte].in_flight) fault("race", race(deed, byte, block.stores[byte], false));
    if (!is_past(write) && !double_write.bytes) {
      double_write.message = race(deed, byte, write, true);
      if (in_flight || write.in_flight || bytes > sizeof double_write.before) fault("race", double_write.message);
      memcpy(double_write.before, block.shared + address, bytes);
      double_write.address = address, double_write.bytes = bytes;
    }
    write = now;
  }
}

inline bool is_local(const void *pointer) { return Reg(static_cast<const char *>(pointer) - self->stack) < STACK_BYTES; }

inline bool is_shared(const void *pointer) {
  return Reg(static_cast<const char *>(pointer) - self->block->shared) < SHARED_WINDOW;
}

// `site` tells one load in a line from another.
void check_access(const void *pointer, unsigned bytes, bool writes, const void *site) {
  if (pointer >= &__executable_start && pointer < &_end) return;  // Constants and arguments.
  const unsigned alignment = bytes & (bytes - 1) ? 1 : std::min(bytes, 32u);
  if (is_shared(pointer)) {
    const unsigned address = to_shared(pointer);
    check_shared_bounds(address, bytes, alignment, verb(writes));
    if (writes) return write_shared(address, bytes, verb(writes));
    read_shared(address, bytes, verb(writes));
    return log_load("ld.shared", site, address, bytes);
  }
  check_global(Reg(pointer), bytes, alignment, verb(writes));
  const void **recent = self->recent_loads;
  if (pointer == recent[0] || pointer == recent[1]) return;
  recent[1] = recent[0], recent[0] = pointer;
  note_progress();
}

void poison(void *local, Reg bytes) { memset(local, POISON, bytes); }

void *dynamic_shared() { return self->block->shared + SHARED_START; }

void *static_shared(const char *name, int site, Reg bytes, Reg alignment) {
  Block &block = *self->block;
  for (const Buffer &buffer : block.statics)
    if (buffer.site == site) return block.shared + buffer.start;
  // The gap before it makes an overrun of its neighbour a fault.
  const Reg start = (block.shared_end + 128 + alignment - 1) / alignment * alignment;
  if (start + bytes > SHARED_WINDOW) fault("out of bounds", text("has no room in shared memory for %s", name));
  block.statics.push_back({name, start, bytes, site});
  block.shared_end = start + bytes;
  poison(block.shared + start, bytes);
  return block.shared + start;
}

unsigned to_shared(const void *pointer) { return static_cast<const char *>(pointer) - self->block->shared; }
void *from_shared(Reg address) { return self->block->shared + unsigned(address); }

char *pointer_to(Space space, Reg address, unsigned bytes, bool writes) {
  if (space == Space::shared) check_shared_bounds(address, bytes, 1, verb(writes));
  if (space == Space::global) check_global(address, bytes, 1, verb(writes));
  return static_cast<char *>(space == Space::shared ? from_shared(address) : reinterpret_cast<void *>(address));
}

// A thread that sees the same value in the same place again is waiting for another to change it.
void poll(const void *pointer, Reg value) {
  if (self->polled_address == Reg(pointer) && self->polled_value == value) suspend(Wait::memory, Reg(pointer));
  self->polled_address = Reg(pointer), self->polled_value = value;
}

void load(Space space, Reg address, int bytes, int count, Reg *values, bool polls) {
  const char *pointer = pointer_to(space, address, bytes * count, false);
  if (!is_local(pointer) && !(polls && is_shared(pointer)))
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
  if (is_shared(pointer)) {
    // Like reads, atomics race with plain stores and not with each other.
    check_shared_bounds(to_shared(pointer), bytes, bytes, "updates");
    read_shared(to_shared(pointer), bytes, "updates");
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
