// bar.sync and mbarrier.
#pragma once
#include "access.h"

namespace emu {

void try_barrier(Block &block, NamedBarrier &barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.alive)) return;
  Warp *joined = nullptr;
  for (Thread *thread : barrier.waiters) {
    if (std::exchange(joined, thread->warp) != thread->warp) thread->warp->clock.join(barrier.clock);
    thread->result = barrier.votes;
    wake(thread);
  }
  barrier.waiters.clear();
  barrier.clock.fill(0);
  barrier.arrived = barrier.votes = 0;
}

int barrier(unsigned id, unsigned threads, bool waits, bool vote) {
  if (id >= NAMED_BARRIERS || threads % launch.lanes)
    fault("illegal operand", text("uses barrier %u for %u threads; ids are below 16, and counts are whole warps", id, threads));
  NamedBarrier &barrier = self->block->barriers[id];
  const unsigned all = self->block->alive;
  if (barrier.arrived && (barrier.expected ? barrier.expected : all) != (threads ? threads : all))
    fault("divergence", text("expects %u threads at barrier %u, where others expect %u", threads ? threads : all, id,
                             barrier.expected ? barrier.expected : all));
  barrier.expected = threads;
  barrier.votes += vote;
  ++barrier.arrived;
  release(*self->warp, barrier.clock);
  if (waits) barrier.waiters.push_back(self);
  try_barrier(*self->block, barrier);
  if (waits && barrier.arrived) suspend(Wait::barrier, id);
  return self->result;
}

Mbarrier *find_mbarrier(Block &block, unsigned address) {
  for (Mbarrier &each : block.mbarriers)
    if (each.address == address) return &each;
  return nullptr;
}

Mbarrier &use_mbarrier(Block &block, unsigned address) {
  const char *deed = "uses the mbarrier at";
  check_shared_bounds(address, 8, 8, deed, block);
  Mbarrier *mbarrier = find_mbarrier(block, address);
  if (!mbarrier) fault("race", text("%s %s before it is initialised", deed, shared_name(block, address).c_str()));
  read_shared(address, 8, deed, block);
  return *mbarrier;
}

Mbarrier &use_mbarrier(Reg address, Space space = Space::shared) {
  const auto [block, offset] = shared_place(space, address);
  return use_mbarrier(visit(block), offset);
}

void mbarrier_init(Reg address, unsigned count) {
  Block &block = *self->block;
  const char *deed = "initialises the mbarrier at";
  check_shared_bounds(address, 8, 8, deed);
  write_shared(address, 8, deed);
  if (count - 1 >= (1 << 20) - 1) fault("illegal operand", text("initialises an mbarrier for %u arrivals", count));
  Mbarrier *mbarrier = find_mbarrier(block, address);
  if (!mbarrier) {
    if (block.mbarriers.size() == MAX_MBARRIERS) fault("limit", text("needs more than the emulator's %d mbarriers", MAX_MBARRIERS));
    mbarrier = &block.mbarriers.emplace_back();
    mbarrier->address = address;
    mbarrier->agent = block.rank * AGENTS_PER_BLOCK + MAX_WARPS + block.mbarriers.size() - 1;
    mbarrier->arriving.fill(block.born);
  }
  mbarrier->count = mbarrier->pending = count;
  mbarrier->phase = mbarrier->bytes = 0;
}

void try_next_phase(Mbarrier &mbarrier) {
  if (mbarrier.pending || mbarrier.bytes) return;
  ++mbarrier.phase;
  mbarrier.pending = mbarrier.count;
  mbarrier.completed.join(mbarrier.arriving);
  for (Thread *thread : mbarrier.waiters) wake(thread);
  mbarrier.waiters.clear();
  idle_polls = 0;
}

void arrive(Mbarrier &mbarrier, Warp &warp, unsigned count) {
  if (count > unsigned(mbarrier.pending))
    fault("race", text("arrives at the mbarrier at %s, whose phase already has all its %d arrivals",
                       shared_name(*self->block, mbarrier.address).c_str(), mbarrier.count));
  release(warp, mbarrier.arriving);
  mbarrier.pending -= count;
  try_next_phase(mbarrier);
}

void mbarrier_expect(Space space, Reg address, unsigned bytes) { use_mbarrier(address, space).bytes += bytes; }

Reg mbarrier_arrive(Space space, Reg address, unsigned count) {
  Mbarrier &mbarrier = use_mbarrier(address, space);
  const Reg phase = mbarrier.phase;
  arrive(mbarrier, *self->warp, count);
  return phase;
}

// Gives up only when nothing else in the block can move.
bool mbarrier_try_wait(Reg address, Reg parity) {
  Mbarrier &mbarrier = use_mbarrier(address);
  if (mbarrier.phase % 2 == parity % 2) {
    mbarrier.waiters.push_back(self);
    suspend(Wait::mbarrier, unsigned(address));
    if (mbarrier.phase % 2 == parity % 2) return false;
  }
  self->warp->clock.join(mbarrier.completed);
  return true;
}

}  // namespace emu
