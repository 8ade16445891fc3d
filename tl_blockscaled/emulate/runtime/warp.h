// Instructions that the lanes of a warp execute together.
#pragma once
#include "../models/fragments.h"
#include "access.h"

namespace emu {

int lane_index() { return self->lane; }
int warp_index() { return self->warp->index; }

// Runs the instruction that `thread` waits at, if all the lanes that it names are there too.
void try_collective(Thread &thread) {
  Warp &warp = *thread.warp;
  const Lanes members = thread.awaited & warp.alive;
  if (members & ~warp.arrived) return;
  const Collective &collective = *thread.collective;
  void *operands[MAX_LANES] = {};
  for (Lanes rest = members; rest; rest &= rest - 1) {
    const Thread &other = warp.threads[first_lane(rest)];
    if (other.collective != &collective || other.awaited != thread.awaited) return;
    if (collective.aligned && other.line != thread.line) return;
    operands[other.lane] = warp.operands[other.lane];
  }
  Thread *const running = std::exchange(self, &thread);
  if (collective.aligned && members != thread.awaited)
    fault("divergence", text("executes %s without lane %d of its warp", collective.name, first_lane(thread.awaited & ~members)));
  collective.run(operands);
  self = running;
  warp.arrived &= ~members;
  for (Lanes rest = members; rest; rest &= rest - 1) wake(&warp.threads[first_lane(rest)]);
}

void together(const Collective &collective, Lanes mask, const void *operands) {
  Warp &warp = *self->warp;
  self->collective = &collective;
  self->awaited = mask &= ~Lanes(0) >> (MAX_LANES - launch.lanes);
  if (!(mask & lane_bit(self->lane))) fault("divergence", text("executes %s with a mask that leaves it out", collective.name));
  warp.operands[self->lane] = const_cast<void *>(operands);
  warp.arrived |= lane_bit(self->lane);
  try_collective(*self);
  if (warp.arrived & lane_bit(self->lane)) suspend(Wait::warp, mask);
}

// `Operands::run` gets a pointer to each lane's `Operands`, and writes the results there.
template <class Operands> void together(const char *name, bool aligned, Lanes mask, Operands &operands) {
  static const Collective collective{name, aligned, [](void *const *all) { Operands::run(reinterpret_cast<Operands *const *>(all)); }};
  together(collective, mask, &operands);
}

constexpr Lanes WHOLE_WARP = ~Lanes(0);

struct Vote {
  bool vote;
  Lanes votes;
  static void run(Vote *const *lanes) {
    Lanes votes = 0;
    for (int lane = 0; lane < launch.lanes; ++lane) votes |= lanes[lane] && lanes[lane]->vote ? lane_bit(lane) : 0;
    for (int lane = 0; lane < launch.lanes; ++lane)
      if (lanes[lane]) lanes[lane]->votes = votes;
  }
};

Reg ballot(Reg mask, bool vote) {
  Vote operands{vote};
  together("a warp vote or sync", false, mask, operands);
  return operands.votes;
}

void sync_warp(Reg mask) { ballot(mask, true); }
bool elect(Reg mask) { return first_lane(ballot(mask, true)) == self->lane; }

struct Exchange {
  Reg value, result;
  int source;
  static void run(Exchange *const *lanes) {
    for (int lane = 0; lane < launch.lanes; ++lane)
      if (Exchange *own = lanes[lane]) own->result = lanes[own->source] ? lanes[own->source]->value : ~Reg(0);
  }
};

Reg shuffle(Shuffle mode, Reg mask, Reg value, int selector, int width) {
  const int lane = self->lane, first = lane & -width, step = selector & (launch.lanes - 1);
  int source = mode == Shuffle::idx    ? first + (step & (width - 1))
               : mode == Shuffle::up   ? lane - step
               : mode == Shuffle::down ? lane + step
                                       : lane ^ step;
  if (source >= std::min(first + width, launch.lanes) || (mode == Shuffle::up && source < first)) source = lane;
  Exchange operands{value, 0, source};
  together("a shuffle", false, mask, operands);
  return operands.result;
}

struct Reduction {
  Combine how;
  Type type;
  Reg value;
  static void run(Reduction *const *lanes) {
    Reduction *total = nullptr;
    for (int lane = 0; lane < launch.lanes; ++lane) {
      if (lanes[lane] && total) total->value = combine(total->how, total->type, 4, total->value, lanes[lane]->value);
      if (!total) total = lanes[lane];
    }
    for (int lane = 0; lane < launch.lanes; ++lane)
      if (lanes[lane]) lanes[lane]->value = total->value;
  }
};

Reg reduce_warp(Combine how, bool is_signed, Reg mask, Reg value) {
  Reduction operands{how, is_signed ? Type::s32 : Type::u8, value};
  together("redux.sync", false, mask, operands);
  return operands.value;
}

// ldmatrix and stmatrix. Lane 8 * i + r gives the address of row r of matrix i, which is register i.
template <bool stores> struct MatrixMove {
  int count, element_bits;
  bool transposed;
  Reg *values;
  unsigned address;

  static void run(MatrixMove *const *lanes) {
    const MatrixMove &move = *lanes[0];
    Thread *const running = self;
    for (int lane = 0; lane < 8 * move.count; ++lane) {
      self = &running->warp->threads[lane];
      lanes[lane]->check_row();
    }
    self = running;
    auto row = [&](int matrix, int index) { return static_cast<unsigned short *>(from_shared(lanes[8 * matrix + index]->address)); };
    for (int matrix = 0; matrix < move.count; ++matrix)
      for (int lane = 0; lane < 32; ++lane) {
        const int group = lane / 4, pair = 2 * (lane % 4);
        unsigned short &low = move.transposed ? row(matrix, pair)[group] : row(matrix, group)[pair];
        unsigned short &high = move.transposed ? row(matrix, pair + 1)[group] : row(matrix, group)[pair + 1];
        Reg &value = lanes[lane]->values[matrix];
        if (stores) low = value, high = value >> 16;
        else if (move.element_bits == 16) value = low | Reg(high) << 16;
        else value = widened_elements(reinterpret_cast<unsigned char *>(row(matrix, group)), lane, move.element_bits);
      }
    settle_double_write();
  }

  void check_row() const {
    const char *deed = stores ? "writes with stmatrix" : "reads with ldmatrix";
    check_shared_bounds(address, 16, 16, deed);
    if (stores) {
      write_shared(address, 16, deed);
      if (double_write.bytes) fault("race", double_write.message);
    } else {
      read_shared(address, element_bits == 16 ? 16 : 2 * element_bits, deed);
      log_load("ldmatrix", nullptr, address, 16);
    }
  }
};

void ldmatrix(int count, bool transposed, int element_bits, Reg *values, Reg address) {
  MatrixMove<false> operands{count, element_bits, transposed, values, unsigned(address)};
  together("ldmatrix", true, WHOLE_WARP, operands);
}

void stmatrix(int count, bool transposed, Reg address, const Reg *values) {
  MatrixMove<true> operands{count, 16, transposed, const_cast<Reg *>(values), unsigned(address)};
  together("stmatrix", true, WHOLE_WARP, operands);
}

}  // namespace emu
