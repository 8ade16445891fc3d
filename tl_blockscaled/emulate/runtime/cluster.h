// Clusters: their barrier, and the ways to another block's shared memory.
#pragma once
#include "memory.h"

namespace emu {

// Above these bits a shared address holds its block's rank plus one, or nothing for the thread's own block.
constexpr int OFFSET_BITS = 24;

Index cluster_shape() { return launch.cluster; }
Index cluster_grid() { return {launch.grid.x / launch.cluster.x, launch.grid.y / launch.cluster.y, launch.grid.z / launch.cluster.z}; }
Index cluster_position() { return self->block->cluster->position; }
Index position_in_cluster() { return position_in(launch.cluster, self->block->rank); }
unsigned cluster_rank() { return self->block->rank; }
unsigned cluster_ranks() { return cluster_size; }

struct SharedPlace {
  Block &block;
  unsigned offset;
};

SharedPlace shared_place(Space space, unsigned address) {
  const unsigned rank = (address >> OFFSET_BITS) - 1;
  if (rank >= unsigned(cluster_size) || (space != Space::cluster && rank != cluster_rank())) return {*self->block, address};
  return {*self->block->cluster->blocks[rank], address % (1 << OFFSET_BITS)};
}

Reg map_to_rank(Space space, Reg address, unsigned rank) {
  if (rank >= unsigned(cluster_size)) fault("illegal operand", text("maps an address to rank %u of a cluster of %d", rank, cluster_size));
  if (space == Space::generic) return Reg(self->block->cluster->blocks[rank]->shared + to_shared(reinterpret_cast<void *>(address)));
  return shared_place(space, address).offset + ((rank + 1) << OFFSET_BITS);
}

void check_running(const Block &block) {
  if (&block == self->block) return;
  const auto has_started = [&](const Warp &warp) { return self->warp->clock.time[warp.agent] > block.born; };
  if (block.alive && std::any_of(block.warps.begin(), block.warps.end(), has_started)) return;
  fault("race", text("uses the shared memory of %s, which %s; a cluster barrier is missing", name_of(block).c_str(),
                     block.alive ? "may not have started" : "has exited"));
}

Block &visit(Block &block) {
  check_running(block);
  if (&block != self->block) block.visits[self->warp->agent] = touch_now();
  return block;
}

// A block's shared memory ends with it, so it must have waited for every visitor.
void check_visits(const Block &block) {
  for (const auto &[agent, touch] : block.visits)
    if (std::none_of(block.warps.begin(), block.warps.end(), [&](const Warp &warp) { return touch.time <= warp.clock.time[touch.agent]; }))
      report_fault("race", text("%s exits while %s may still be using its shared memory at line %d; a cluster barrier is missing",
                                name_of(block).c_str(), name_of_thread(touch).c_str(), touch.line));
}

void count_cluster_arrival(Cluster &cluster) {
  if (--cluster.pending) return;
  ++cluster.phase;
  cluster.pending = cluster.alive;
  cluster.completed.join(cluster.arriving);
  for (Block *block : cluster.blocks)
    for (Thread &thread : block->threads)
      if (thread.wait == Wait::cluster) wake(&thread);
}

void cluster_arrive() {
  if (self->cluster_arrivals++ != self->cluster_waits) fault("illegal operand", "arrives at the cluster's barrier twice with no wait between");
  release(*self->warp, self->block->cluster->arriving);
  count_cluster_arrival(*self->block->cluster);
}

void cluster_wait() {
  Cluster &cluster = *self->block->cluster;
  if (cluster.phase < ++self->cluster_waits) suspend(Wait::cluster, 0);
  self->warp->clock.join(cluster.completed);
}

// Nobody waits for a thread that has exited.
void leave_cluster() {
  Cluster &cluster = *self->block->cluster;
  --cluster.alive;
  if (!self->warp->alive) release(*self->warp, cluster.arriving);
  if (self->cluster_arrivals <= cluster.phase) count_cluster_arrival(cluster);
}

}  // namespace emu
