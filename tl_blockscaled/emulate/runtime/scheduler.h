// One fiber for each thread. A warp, picked by the seed, runs until none of its lanes can.
//
// Clusters of blocks run one at a time, in a seeded order. Another joins them only while they poll memory.
#pragma once
#include <ucontext.h>

#include <numeric>

#include "copies.h"
#include "stalls.h"
#include "tcgen05.h"
#include "wgmma.h"

// Kernels see these as constants.
emu::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emu {

constexpr Reg MAX_RESIDENT_BLOCKS = 256, MAX_IDLE_POLLS = 1000, TIME_SLICE = 1 << 18, MAX_IDLE_STATEMENTS = 1 << 28;

struct {
  Reg count, started, next, stride;
} grid;

[[noreturn]] void finish_launch();

void add_block(Cluster &cluster) {
  Block &block = *blocks.emplace_back(new Block());
  block.cluster = &cluster, block.rank = cluster.blocks.size();
  cluster.blocks.push_back(&block);
  const int threads = volume(launch.block);
  block.threads.resize(threads);
  block.warps.resize((threads + launch.lanes - 1) / launch.lanes);
  block.mbarriers.reserve(MAX_MBARRIERS);
  block.shared = zeroed<char>(SHARED_WINDOW);
  block.writes = zeroed<Touch>(SHARED_WINDOW), block.stores = zeroed<Touch>(SHARED_WINDOW);
  // The odd spacing keeps the stacks' tops out of each other's cache sets.
  const Reg spacing = STACK_BYTES + 4096 + 320;
  char *stacks = zeroed<char>(threads * spacing);
  for (int index = 0; index < threads; ++index) {
    Thread &thread = block.threads[index];
    Warp &warp = block.warps[index / launch.lanes];
    thread.block = &block, thread.warp = &warp, thread.stack = stacks + index * spacing;
    thread.index = index, thread.lane = index % launch.lanes, thread.position = position_in(launch.block, index);
    if (thread.lane) continue;
    warp.index = index / launch.lanes, warp.agent = block.rank * AGENTS_PER_BLOCK + warp.index, warp.threads = &thread;
  }
}

Cluster &new_cluster() {
  Cluster &cluster = *new Cluster();
  for (int rank = 0; rank < cluster_size; ++rank) add_block(cluster);
  return cluster;
}

void start_block(Block &block, int born) {
  const Index cluster = block.cluster->position, shape = launch.cluster, within = position_in(shape, block.rank);
  block.position = {cluster.x * shape.x + within.x, cluster.y * shape.y + within.y, cluster.z * shape.z + within.z};
  block.born = born;
  block.mbarriers.clear(), block.statics.clear(), block.visits.clear();
  for (NamedBarrier &barrier : block.barriers) barrier.arrived = barrier.votes = 0;
  for (Queue &queue : block.queues) queue.thread = nullptr;
  block.shared_end = SHARED_START + launch.shared_bytes;
  poison(block.shared, block.shared_end);
  for (Warp &warp : block.warps) warp.clock.fill(born), ++warp.clock.time[warp.agent];
  start_warpgroups(block);
  for (Thread &thread : block.threads) {
    thread.warp->alive |= lane_bit(thread.lane);
    thread.line = thread.polled_address = thread.cluster_arrivals = thread.cluster_waits = 0;
    wake(&thread);
  }
  block.alive = block.threads.size();
}

bool start_cluster() {
  if (grid.started == grid.count) return false;
  const auto vacant = std::find_if(blocks.begin(), blocks.end(), [](Block *block) { return !block->cluster->alive; });
  if (vacant == blocks.end() && blocks.size() >= MAX_RESIDENT_BLOCKS) return false;
  Cluster &cluster = vacant == blocks.end() ? new_cluster() : *(*vacant)->cluster;
  ++grid.started;
  cluster.position = position_in(cluster_grid(), grid.next = (grid.next + grid.stride) % grid.count);
  // Time goes on from the last cluster in this place, which puts all its accesses in the past.
  int born = 0;
  for (const Block *block : cluster.blocks) {
    for (const Warp &warp : block->warps) born = std::max(born, warp.clock.time[warp.agent]);
    for (const Mbarrier &each : block->mbarriers) born = std::max(born, each.arriving.time[each.agent]);
    for (const Queue &queue : block->queues) born = std::max(born, queue.clock.time[queue.agent]);
  }
  for (Block *block : cluster.blocks) start_block(*block, born);
  cluster.phase = 0, cluster.pending = cluster.alive = cluster_size * volume(launch.block);
  note_progress();
  return true;
}

bool land_awaited_copy() {
  vector<Mbarrier *> awaited;
  for (Block *block : blocks)
    for (Mbarrier &each : block->mbarriers)
      if (!each.waiters.empty() && each.copies.size() + each.arrivals.size()) awaited.push_back(&each);
  return !awaited.empty() && land_one(*awaited[random_below(awaited.size())]);
}

// Lets every poll and every try_wait return. False if there is none.
bool wake_pollers() {
  bool any = false;
  for (Block *block : blocks) {
    for (Mbarrier &each : block->mbarriers) each.waiters.clear();
    for (Thread &thread : block->threads)
      if (thread.wait == Wait::memory || thread.wait == Wait::mbarrier) wake(&thread), any = true;
  }
  return any;
}

bool polls_memory(const Block *block) {
  return std::any_of(block->threads.begin(), block->threads.end(), [](const Thread &each) { return each.wait == Wait::memory; });
}

Warp *pick_warp() {
  static vector<Warp *> ready;
  for (;;) {
    ready.clear();
    bool any_alive = false;
    for (Block *block : blocks) {
      any_alive |= block->alive;
      for (Warp &warp : block->warps)
        if (warp.ready) ready.push_back(&warp);
    }
    if (!ready.empty()) return ready[random_below(ready.size())];
    if (!any_alive) {
      if (!start_cluster()) finish_launch();
    } else if (!land_awaited_copy()) {
      if (idle_polls && std::any_of(blocks.begin(), blocks.end(), polls_memory) && start_cluster()) continue;
      if (++idle_polls > MAX_IDLE_POLLS || !wake_pollers()) report_stall("deadlock", "no thread can go on");
    }
  }
}

void run_fiber();

[[noreturn]] void resume(Warp &warp, int after_lane) {
  const Lanes later = warp.ready & ~Lanes(1) << after_lane;
  self = &warp.threads[first_lane(later ? later : warp.ready)];
  threadIdx = self->position, blockIdx = self->block->position;
  if (std::exchange(self->started, true)) _longjmp(self->context, 1);
  // ucontext can start a stack anywhere, but makes a system call at each switch; longjmp does the rest.
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = self->stack, start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, run_fiber, 0);
  setcontext(&start);
  __builtin_unreachable();
}

__attribute__((noinline)) void switch_thread(bool within_warp) {
  settle_double_write();
  if (_setjmp(self->context)) return;
  if (within_warp && self->warp->ready) resume(*self->warp, self->lane);
  resume(*pick_warp(), random_below(launch.lanes));
}

void suspend(Wait wait, Reg awaited) {
  self->wait = wait, self->awaited = awaited;
  self->warp->ready &= ~lane_bit(self->lane);
  switch_thread(true);
}

void run_fiber() {
  for (;;) {
    enter(launch.kernel, launch.arguments);
    settle_double_write();
    Warp &warp = *self->warp;
    Block &block = *self->block;
    warp.alive &= ~lane_bit(self->lane);
    --block.alive;
    note_progress();
    // Nobody waits for a thread that has exited.
    for (Lanes rest = warp.arrived; rest; rest &= (rest - 1) & warp.arrived) try_collective(warp.threads[first_lane(rest)]);
    if (!warp.alive) release(warp, block.barriers[0].clock);
    for (NamedBarrier &barrier : block.barriers) try_barrier(block, barrier);
    leave_wgmmas();
    leave_cluster();
    if (!block.alive) finish_copies(block), finish_warpgroups(block), finish_tensor_memory(block), check_visits(block), count_conflicts(block);
    suspend(Wait::nothing, 0);
  }
}

// Called before each statement of the kernel.
void at(int line) {
  settle_double_write();
  self->line = line;
  if (++idle_statements % TIME_SLICE) return;
  if (idle_statements >= MAX_IDLE_STATEMENTS)
    report_stall("endless loop", text("%llu statements ran, and no thread ended or moved on in global memory", idle_statements));
  // It may be spinning on something that others have yet to do.
  land_awaited_copy();
  if (idle_statements % (64 * TIME_SLICE) == 0) start_cluster();
  switch_thread(false);
}

[[noreturn]] void run_grid() {
  blockDim = launch.block, gridDim = launch.grid;
  grid.count = volume(cluster_grid());
  grid.next = random_below(grid.count);
  do grid.stride = 1 + random_below(grid.count);
  while (std::gcd(grid.stride, grid.count) != 1);
  resume(*pick_warp(), random_below(launch.lanes));
}

}  // namespace emu
