// wgmma and setmaxnreg. Each warp computes its own 16 rows, and waits only for those.
//
// The sums are written at once, but the operands are held until the wait, and any use that could tell is a fault.
#pragma once
#include "descriptor.h"
#include "mma.h"

namespace emu {

constexpr int WARPS_IN_GROUP = 4, REGISTERS_PER_SM = 64 << 10;

inline unsigned *register_at(const Registers &registers, int index) {
  const void *place = registers.places ? registers.places[index] : static_cast<const unsigned *>(registers.array) + index;
  return static_cast<unsigned *>(const_cast<void *>(place));
}

void mark_operands(Warp &warp, const HeldOperands &held, Flight in_flight) {
  const Touch touch = touch_by(warp.threads[0], held.line, in_flight, ASYNC);
  Touch *reads = reads_of(warp, *warp.threads[0].block);
  for (unsigned piece : held.pieces) std::fill_n(reads + piece, 16, touch);
}

void hold_registers(const Registers &registers, int count, bool written, const void *frame) {
  vector<HeldRegisters> &all = self->held;
  for (int first = 0, last; first < count; first = last) {
    for (last = first + 1; last < count && register_at(registers, last) == register_at(registers, last - 1) + 1;) ++last;
    const char *start = reinterpret_cast<char *>(register_at(registers, first));
    const HeldRegisters held{start, start + 4 * (last - first), written, self->line, self->warp->wgmma_commits};
    // Only a wgmma of the same shape may add to an accumulator that is in flight.
    std::erase_if(all, [&](const HeldRegisters &each) { return each.start == start && each.end == held.end && each.written == written; });
    check_registers(start, held.end - start, written);
    if (start >= frame) all.push_back(held);
  }
}

struct WarpgroupProduct {
  const Wgmma &shape;
  const WgmmaLane &own;

  using Lanes = WarpgroupProduct *const *;
  static constexpr int M = 16, MAX_N = 256, MAX_K = 32;

  static double value(Type type, unsigned code) { return operand_bits(type) == 8 ? value_table(type, 8)[code & 255] : decode(type, code); }

  // Fills values[row][k] from the rows that start at `first`.
  static void fetch(Descriptor matrix, Type type, bool transposed, int first, int rows, double (*values)[MAX_K], HeldOperands &held) {
    const int size = operand_bits(type) / 8, per_piece = 16 / size;
    for (int index = 0; index < 2 * rows; ++index) {
      const int row = transposed ? index / 16 * 8 : index / 2, k = transposed ? index % 16 : index % 2 * per_piece;
      const unsigned address = transposed ? matrix.address(k, (first + row) / 8, true) : matrix.address(first + row, index % 2, false);
      check_shared_bounds(address, 16, 16, "reads with wgmma");
      read_shared(address, 16, "reads with wgmma", *self->block, ASYNC);
      held.pieces.push_back(address);
      for (int element = 0; element < per_piece; ++element) {
        unsigned code = 0;
        for (int byte = 0; byte < size; ++byte) code |= unsigned(static_cast<unsigned char>(self->block->shared[address + element * size + byte])) << 8 * byte;
        (transposed ? values[row + element][k] : values[row][k + element]) = value(type, code);
      }
    }
  }

  static void unpack(Lanes lanes, double (*values)[MAX_K]) {
    const Type type = lanes[0]->shape.a;
    const int bits = operand_bits(type), per_register = 32 / bits;
    for (int lane = 0; lane < 32; ++lane)
      for (int reg = 0; reg < 4; ++reg) {
        const Place place = a_place(lane, reg, per_register);
        for (int element = 0; element < per_register; ++element)
          values[place.row][place.column + element] = value(type, *register_at(lanes[lane]->own.a, reg) >> bits * element);
      }
  }

  static void add_to_accumulators(Lanes lanes, const double (*sums)[M]) {
    const Wgmma &shape = lanes[0]->shape;
    for (int lane = 0; lane < 32; ++lane)
      for (int element = 0; element < shape.n / 2; ++element) {
        const WgmmaLane &own = lanes[lane]->own;
        const Place place = c_place(lane, element % 4);
        const double sum = sums[element / 4 * 8 + place.column][place.row];
        auto add = [&](auto &c) { c = accumulated(shape.c, (shape.negated ? -sum : sum) + (own.accumulates ? decode(shape.c, c) : 0)); };
        if (shape.c == Type::f16) add(reinterpret_cast<unsigned short *>(register_at(own.d, element / 2))[element % 2]);
        else add(*register_at(own.d, element));
      }
  }

  static void run(Lanes lanes) {
    const Wgmma &shape = lanes[0]->shape;
    const WgmmaLane &first = lanes[0]->own;
    for (int lane = 1; lane < 32; ++lane)
      if (const WgmmaLane &own = lanes[lane]->own;
          own.a_descriptor != first.a_descriptor || own.b_descriptor != first.b_descriptor || own.accumulates != first.accumulates)
        fault("illegal operand", text("executes a wgmma whose descriptors or scale-d differ between lanes 0 and %d", lane));
    Warp &warp = *self->warp;
    HeldOperands &held = warp.held.emplace_back(HeldOperands{{}, self->line, warp.wgmma_commits});
    static double a[M][MAX_K], a_by_k[MAX_K][M], b[MAX_N][MAX_K], sums[MAX_N][M];
    if (first.a.array || first.a.places) unpack(lanes, a);
    else fetch(Descriptor(first.a_descriptor), shape.a, shape.a_transposed, warp.index % WARPS_IN_GROUP * M, M, a, held);
    fetch(Descriptor(first.b_descriptor), shape.b, shape.b_transposed, 0, shape.n, b, held);
    mark_operands(warp, held, WGMMA_IN_FLIGHT);
    ++warp.wgmmas;
    const int depth = 256 / operand_bits(shape.a);
    for (int k = 0; k < depth; ++k)
      for (int row = 0; row < M; ++row) a_by_k[k][row] = a[row][k];
    for (int column = 0; column < shape.n; ++column) {
      double partial[M] = {};
      for (int k = 0; k < depth; ++k)
#pragma GCC unroll 16
        for (int row = 0; row < M; ++row) partial[row] += a_by_k[k][row] * b[column][k];
      memcpy(sums[column], partial, sizeof partial);
    }
    add_to_accumulators(lanes, sums);
  }
};

void wgmma(const Wgmma &shape, const WgmmaLane &lane) {
  if (lane.a.array || lane.a.places) hold_registers(lane.a, 4, false, lane.frame);
  hold_registers(lane.d, shape.c == Type::f16 ? shape.n / 4 : shape.n / 2, true, lane.frame);
  WarpgroupProduct operands{shape, lane};
  together("wgmma", true, WHOLE_WARP, operands);
}

// Ends the warp's wgmmas of all groups before `group`.
void retire_wgmmas(Warp &warp, long long group) {
  const auto is_done = [&](const auto &held) { return held.group < group; };
  if (warp.held.empty() || !is_done(warp.held.front())) return;
  // Earlier ones come first, so what a later one still reads stays marked.
  for (const HeldOperands &held : warp.held) mark_operands(warp, held, is_done(held) ? LANDED : WGMMA_IN_FLIGHT);
  std::erase_if(warp.held, is_done);
  for (int lane = 0; lane < 32; ++lane) std::erase_if(warp.threads[lane].held, is_done);
}

struct WgmmaCommit {
  static void run(WgmmaCommit *const *) { ++self->warp->wgmma_commits; }
};

struct WgmmaWait {
  long long groups_left;
  static void run(WgmmaWait *const *lanes) { retire_wgmmas(*self->warp, self->warp->wgmma_commits - lanes[0]->groups_left); }
};

void wgmma_commit() {
  WgmmaCommit operands;
  together("wgmma.commit_group", true, WHOLE_WARP, operands);
}

void wgmma_wait(unsigned groups_left) {
  WgmmaWait operands{groups_left};
  together("wgmma.wait_group", true, WHOLE_WARP, operands);
}

void leave_wgmmas() {
  if (!self->warp->alive) retire_wgmmas(*self->warp, self->warp->wgmma_commits + 1ll);
}

// Each warp starts with the most registers that the kernel's launch bounds allow.
void start_warpgroups(Block &block) {
  const int most = REGISTERS_PER_SM / launch.lanes / int(block.warps.size()) / launch.blocks_per_sm;
  for (Warp &warp : block.warps) warp.wgmmas = warp.wgmma_commits = 0, warp.registers = std::min(most, 256) / 8 * 8;
  block.spare_registers = 0;
}

void finish_warpgroups(const Block &block) {
  for (const Warp &warp : block.warps)
    for (size_t other = warp.index / WARPS_IN_GROUP * WARPS_IN_GROUP, end = other + WARPS_IN_GROUP; other < end; ++other)
      if (const unsigned count = other < block.warps.size() ? block.warps[other].wgmmas : 0; count < warp.wgmmas)
        report_fault("divergence", text("warp %d of %s executes %u wgmmas, and warp %zu of the same warpgroup %u", warp.index,
                                        name_of(block).c_str(), warp.wgmmas, other, count));
}

void set_max_registers(unsigned count) {
  if (count % 8 || count < 24 || count > 256) fault("illegal operand", text("asks for %u registers, not a multiple of 8 from 24 to 256", count));
  Block &block = *self->block;
  Warp &warp = *self->warp;
  while (int(count) - warp.registers > block.spare_registers) suspend(Wait::registers, count);
  if (int(count) == warp.registers) return;
  block.spare_registers += std::exchange(warp.registers, count) - int(count);
  for (Thread &thread : block.threads)
    if (thread.wait == Wait::registers) wake(&thread);
}

}  // namespace emu
