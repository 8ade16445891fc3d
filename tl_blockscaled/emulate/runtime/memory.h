// The checks: bounds and alignment anywhere, and in shared memory races and what is in flight.
#pragma once
#include "../models/numbers.h"
#include "banks.h"
#include "state.h"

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

void check_shared_bounds(unsigned address, unsigned bytes, unsigned alignment, const char *deed, const Block &block = *self->block) {
  auto holds = [&](Reg start, Reg size) { return address >= start && Reg(address) + bytes <= start + size; };
  bool inside = holds(SHARED_START, launch.shared_bytes);
  for (const Buffer &buffer : block.statics) inside |= holds(buffer.start, buffer.bytes);
  if (!inside)
    fault("out of bounds", text("%s %u bytes outside the block's shared memory, at %s", deed, bytes,
                                shared_name(block, address).c_str()));
  if (address & (alignment - 1)) check_alignment(deed, address, alignment, shared_name(block, address));
}

string race(const char *deed, const Block &block, unsigned address, const Touch &other, bool other_writes) {
  const string place = shared_name(block, address) + (&block == self->block ? "" : " in " + name_of(block)), who = name_of_thread(other);
  if (other.agent % AGENTS_PER_BLOCK >= QUEUES)
    return text("%s %s while the tcgen05 instruction that %s issued at line %d may still be reading it; a tcgen05.commit of that thread, "
                "or the wait for it, is missing", deed, place.c_str(), who.c_str(), other.line);
  if (other.in_flight)
    return text("%s %s while the %s that %s started at line %d may still be %s it; a wait is missing", deed, place.c_str(),
                other.in_flight == COPY_IN_FLIGHT ? "copy" : "wgmma", who.c_str(), other.line, other_writes ? "writing" : "reading");
  return text("%s %s, which %s %s at line %d; no barrier or wait orders the two", deed, place.c_str(), who.c_str(),
              other_writes ? "writes" : "reads", other.line);
}

// Two warps may store the same value. Whether they do is known only after the second store.
struct {
  const char *place;
  unsigned bytes;
  char before[32];
  string message;
} double_write;

inline void settle_double_write() {
  if (!double_write.bytes) return;
  if (memcmp(double_write.place, double_write.before, double_write.bytes))
    fault("race", double_write.message);
  double_write.bytes = 0;
}

inline Touch touch_by(const Thread &thread, int line, Flight in_flight = LANDED, Proxy proxy = GENERIC) {
  const Warp &warp = *thread.warp;
  return {warp.clock.time[warp.agent], line, short(thread.index), static_cast<unsigned short>(warp.agent), in_flight, proxy};
}

inline Touch touch_now(Flight in_flight = LANDED, Proxy proxy = GENERIC) { return touch_by(*self, self->line, in_flight, proxy); }

Touch *reads_of(Warp &warp, Block &block) {
  Touch *&reads = warp.reads[block.rank];
  if (!reads) reads = block.reads.emplace_back(zeroed<Touch>(SHARED_WINDOW));
  return reads;
}

inline bool is_past(const Touch &touch) {
  return !touch.in_flight && touch.time <= self->warp->clock.time[touch.agent];
}

// Barriers alone do not put a generic access before an asynchronous one. The fence may be anywhere on the way between them.
inline void check_fenced(const char *deed, const Block &block, unsigned address, const Touch &earlier, bool writes) {
  if (earlier.proxy == ASYNC || earlier.time <= self->warp->clock.time[earlier.agent + FENCED]) return;
  fault("race", text("%s %s, which %s %s at line %d through the generic proxy; a fence.proxy.async is missing between the two", deed,
                     shared_name(block, address).c_str(), name_of_thread(earlier).c_str(), verb(writes), earlier.line));
}

void fence_proxy_async() {
  int *time = self->warp->clock.time;
  for (int rank = 0; rank < cluster_size; ++rank)
    std::copy_n(time + rank * AGENTS_PER_BLOCK, MAX_WARPS, time + rank * AGENTS_PER_BLOCK + FENCED);
  ++time[self->warp->agent];
}

std::map<int, string> unwritten_reads;

inline void read_shared(unsigned address, unsigned bytes, const char *deed, Block &block, const Touch now, Touch *reads) {
  for (unsigned byte = address; byte < address + bytes; ++byte) {
    const Touch &write = block.writes[byte];
    if (!is_past(write)) fault("race", race(deed, block, byte, write, true));
    if (now.proxy == ASYNC) check_fenced(deed, block, byte, write, true);
    if (write.time <= block.born && !unwritten_reads.count(self->line))
      unwritten_reads[self->line] = shared_name(block, byte);
    if (!reads[byte].in_flight) reads[byte] = now;
  }
}

void read_shared(unsigned address, unsigned bytes, const char *deed, Block &block = *self->block, Proxy proxy = GENERIC) {
  read_shared(address, bytes, deed, block, touch_now(LANDED, proxy), reads_of(*self->warp, block));
}

void write_shared(unsigned address, unsigned bytes, const char *deed, Block &block = *self->block, Flight in_flight = LANDED,
                  Proxy proxy = GENERIC) {
  settle_double_write();
  for (const Touch *reads : block.reads)
    for (unsigned byte = address; byte < address + bytes; ++byte) {
      if (!is_past(reads[byte])) fault("race", race(deed, block, byte, reads[byte], false));
      if (proxy == ASYNC) check_fenced(deed, block, byte, reads[byte], false);
    }
  const Touch now = touch_now(in_flight, proxy);
  for (unsigned byte = address; byte < address + bytes; ++byte) {
    Touch &write = block.writes[byte];
    if (block.stores[byte].in_flight) fault("race", race(deed, block, byte, block.stores[byte], false));
    if (!is_past(write) && !double_write.bytes) {
      double_write.message = race(deed, block, byte, write, true);
      if (in_flight || write.in_flight || bytes > sizeof double_write.before) fault("race", double_write.message);
      memcpy(double_write.before, block.shared + address, bytes);
      double_write.place = block.shared + address, double_write.bytes = bytes;
    }
    if (proxy == ASYNC) check_fenced(deed, block, byte, write, true);
    write = now;
  }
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

}  // namespace emu
