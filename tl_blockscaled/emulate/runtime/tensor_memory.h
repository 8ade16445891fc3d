// Tensor memory: its allocations, tcgen05.ld and tcgen05.st, and the checks of every access to it.
//
// Values move when an instruction issues. What it touches stays marked until its wait, and any use that could tell is a fault.
#pragma once
#include <memory>

#include "warp.h"

namespace emu {

// Every instruction takes whole bands of 16 lanes, so accesses are tracked by band and column.
constexpr unsigned TENSOR_LANES = 128, TENSOR_COLUMNS = 512, BAND_LANES = 16, BANDS = TENSOR_LANES / BAND_LANES;

struct TensorAddress {
  unsigned lane, column;
  explicit TensorAddress(unsigned bits) : lane(bits >> 16), column(bits & 0xFFFF) {}
};

struct Area {
  unsigned bands, column, columns;  // The first is a mask.

  template <class Visit> void for_each(Visit visit) const {
    for (unsigned band = 0; band < BANDS; ++band)
      for (unsigned each = column; bands >> band & 1 && each < column + columns; ++each) visit(band, each);
  }
};

constexpr unsigned ALL_BANDS = (1 << BANDS) - 1;

struct TensorAccess {
  enum By : unsigned char { NOBODY, ALLOC, DEALLOC, LD, ST, CP, MMA } by;
  Touch issued, done;
  Reg product;  // An MMA's accumulator and shape.

  const char *name() const {
    static const char *const names[] = {"", "tcgen05.alloc", "tcgen05.dealloc", "tcgen05.ld", "tcgen05.st", "tcgen05.cp", "tcgen05.mma"};
    return names[by];
  }
};

struct Allocation {
  unsigned column, columns;
  int line;
};

// A tcgen05.ld or tcgen05.st that its warp has not waited for.
struct Transfer {
  const Warp *warp;
  Area area;
  bool stores;
};

struct TensorMemory {
  using Accesses = TensorAccess[BANDS][TENSOR_COLUMNS];

  unsigned words[TENSOR_COLUMNS][TENSOR_LANES];
  Accesses writes;
  std::map<int, Accesses> reads;  // By agent.
  vector<Allocation> allocations;
  vector<Transfer> transfers;
  unsigned last_count = TENSOR_COLUMNS;
  bool relinquished;
};

TensorMemory &tensor_memory() {
  TensorMemory *&memory = self->block->tensor_memory;
  return *(memory ? memory : memory = new TensorMemory());
}

// Whether the tensor core keeps these two in the order in which they issue.
inline bool is_pipelined(const TensorAccess &earlier, bool earlier_writes, const TensorAccess &later) {
  using enum TensorAccess::By;
  if ((earlier.by != CP && earlier.by != MMA) || (later.by != CP && later.by != MMA)) return false;
  if (earlier_writes && earlier.by == MMA) return later.by == MMA && earlier.product == later.product;
  // The PTX ISA lists only a copy before an MMA. CUTLASS's kernels also overwrite what their own thread's MMAs have yet to read.
  return (earlier.by == CP && later.by == MMA) || earlier.done.agent == later.done.agent;
}

[[noreturn]] void tensor_race(const TensorAccess &now, const TensorAccess &other, bool other_writes, unsigned band, unsigned column) {
  using enum TensorAccess::By;
  const char *missing = other.by == CP || other.by == MMA ? "a tcgen05.commit of that thread, or the wait for it, is missing"
                        : !other.done.in_flight           ? "no barrier or wait orders the two"
                        : other_writes                    ? "a tcgen05.wait::st is missing"
                                                          : "a tcgen05.wait::ld is missing";
  fault("race", text("executes %s on column %u of tensor memory, from lane %u, which the %s of %s at line %d %s; %s", now.name(), column,
                     band * BAND_LANES, other.name(), name_of_thread(other.done).c_str(), other.done.line,
                     other.by == ALLOC ? "allocates" : other.by == DEALLOC ? "frees" : other_writes ? "writes" : "reads", missing));
}

void check_allocated(const TensorAccess &now, const Area &area) {
  const TensorMemory &memory = tensor_memory();
  const auto holds = [&](const Allocation &each) { return area.column >= each.column && area.column + area.columns <= each.column + each.columns; };
  if (std::any_of(memory.allocations.begin(), memory.allocations.end(), holds)) return;
  string has;
  for (const Allocation &each : memory.allocations)
    has += text("%s columns %u to %u", has.empty() ? "" : " and", each.column, each.column + each.columns - 1);
  if (area.column < TENSOR_COLUMNS)
    if (const TensorAccess &last = memory.writes[0][area.column]; last.by == TensorAccess::DEALLOC && !is_past(last.done))
      tensor_race(now, last, true, 0, area.column);
  fault("illegal operand", text("executes %s on columns %u to %u of tensor memory, which no allocation holds; the block has%s", now.name(),
                                area.column, area.column + area.columns - 1, has.empty() ? " none" : has.c_str()));
}

// `follows` learns of the operations that this one is pipelined behind.
void access_tensor(const TensorAccess &now, const Area &area, bool writes, Clock *follows = nullptr) {
  check_allocated(now, area);
  TensorMemory &memory = tensor_memory();
  TensorMemory::Accesses &marks = writes ? memory.writes : memory.reads[now.done.agent];
  area.for_each([&](unsigned band, unsigned column) {
    const auto check = [&](const TensorAccess &other, bool other_writes) {
      if (is_past(other.done)) return;
      if (!is_pipelined(other, other_writes, now) || !is_past(other.issued)) tensor_race(now, other, other_writes, band, column);
      follows->time[other.done.agent] = std::max(follows->time[other.done.agent], other.done.time);
    };
    const TensorAccess &written = memory.writes[band][column];
    check(written, true);
    if (!writes && written.by == TensorAccess::ALLOC)
      fault("illegal operand", text("executes %s, which reads column %u of tensor memory from lane %u, and nothing has written that",
                                    now.name(), column, band * BAND_LANES));
    if (writes)
      for (const auto &[agent, reads] : memory.reads) check(reads[band][column], false);
    marks[band][column] = now;
  });
}

// The operands of a warp-wide instruction, which must be the same in every lane.
template <class Operands> const Operands &uniform(Operands *const *lanes, const char *name) {
  for (int lane = 1; lane < 32; ++lane)
    if (lanes[lane]->address != lanes[0]->address || lanes[lane]->count != lanes[0]->count)
      fault("illegal operand", text("executes %s with operands that differ between lanes 0 and %d", name, lane));
  return *lanes[0];
}

struct Allocate {
  unsigned address, count;

  // The highest free place, so that a kernel which takes column 0 for granted is caught.
  static unsigned place(const vector<Allocation> &taken, unsigned count) {
    for (int column = TENSOR_COLUMNS - count; column >= 0; column -= count)
      if (std::none_of(taken.begin(), taken.end(), [&](const Allocation &each) { return each.column < column + count && column < each.column + each.columns; }))
        return column;
    fault("deadlock", text("waits for %u columns of tensor memory, and its own block holds too many of the 512", count));
  }

  static void run(Allocate *const *lanes) {
    const auto [address, count] = uniform(lanes, "tcgen05.alloc");
    TensorMemory &memory = tensor_memory();
    if (count < 32 || count > TENSOR_COLUMNS || count & (count - 1))
      fault("illegal operand", text("allocates %u columns of tensor memory, not a power of two from 32 to 512", count));
    if (memory.relinquished) fault("illegal operand", "allocates tensor memory after its block has relinquished the permit");
    if (count > memory.last_count)
      fault("illegal operand", text("allocates %u columns of tensor memory after %u; counts may not grow", count, memory.last_count));
    const unsigned column = place(memory.allocations, memory.last_count = count);
    memory.allocations.push_back({column, count, self->line});
    Area{ALL_BANDS, column, count}.for_each([&](unsigned band, unsigned each) {
      memory.writes[band][each] = {TensorAccess::ALLOC, touch_now(), touch_now()};
      for (auto &[agent, reads] : memory.reads) reads[band][each] = {};
    });
    const char *deed = "has tcgen05.alloc write";
    check_shared_bounds(address, sizeof column, sizeof column, deed);
    write_shared(address, sizeof column, deed);
    // The PTX ISA names no proxy for this write, and kernels that run on a B200 let TMA overwrite it with no fence.
    std::fill_n(self->block->writes + address, sizeof column, touch_now(LANDED, ASYNC));
    memcpy(from_shared(address), &column, sizeof column);
  }
};

struct Deallocate {
  unsigned address, count;

  static void run(Deallocate *const *lanes) {
    const auto [address, count] = uniform(lanes, "tcgen05.dealloc");
    vector<Allocation> &all = tensor_memory().allocations;
    const auto found = std::find_if(all.begin(), all.end(), [&](const Allocation &each) { return each.column == address && each.columns == count; });
    if (found == all.end())
      fault("illegal operand", text("frees %u columns of tensor memory at address %#x, which no tcgen05.alloc gave it", count, address));
    access_tensor({TensorAccess::DEALLOC, touch_now(), touch_now()}, {ALL_BANDS, address, count}, true);
    all.erase(found);
  }
};

struct Relinquish {
  static void run(Relinquish *const *) { tensor_memory().relinquished = true; }
};

void tensor_allocate(Reg address, unsigned columns) {
  Allocate operands{unsigned(address), columns};
  together("tcgen05.alloc", true, WHOLE_WARP, operands);
}

void tensor_deallocate(Reg address, unsigned columns) {
  Deallocate operands{unsigned(address), columns};
  together("tcgen05.dealloc", true, WHOLE_WARP, operands);
}

void tensor_relinquish() {
  Relinquish operands;
  together("tcgen05.relinquish_alloc_permit", true, WHOLE_WARP, operands);
}

struct TensorMove {
  const TensorTransfer &form;
  unsigned address;
  int count;  // Of registers.
  Reg *values;

  // Gives the lane and column of a thread's register, counted from the warp's address. `run` allows for packing and halves.
  static Place place(TensorShape shape, int thread, int reg) {
    switch (shape) {
      case TensorShape::s32x32b: return {thread, reg};
      case TensorShape::s16x64b: return {thread / 4 + thread % 2 * 8, 2 * reg + thread / 2 % 2};
      case TensorShape::s16x128b: return {thread / 4 + reg % 2 * 8, reg / 2 * 4 + thread % 4};
      case TensorShape::s16x256b: return {thread / 4 + reg / 2 % 2 * 8, reg / 4 * 8 + thread % 4 * 2 + reg % 2};
      default: return {thread % 16, reg};
    }
  }

  // The warp's number picks its 32 lanes. TileLang and DeepGEMM leave them out of the address, and CUTLASS puts them in.
  static unsigned first_lane_of(TensorAddress address, unsigned lanes, const char *name) {
    const unsigned own = self->warp->index % 4 * 32;
    if (address.lane % lanes || (address.lane >= 32 && address.lane / 32 * 32 != own))
      fault("illegal operand", text("executes %s on %u lanes of tensor memory from lane %u; its warp has the lanes %u to %u, in runs of %u",
                                    name, lanes, address.lane, own, own + 31, lanes));
    return own + address.lane % 32;
  }

  static void run(TensorMove *const *threads) {
    const TensorTransfer &form = threads[0]->form;
    const Touch touch = touch_now(COPY_IN_FLIGHT);
    const TensorAccess now{form.stores ? TensorAccess::ST : TensorAccess::LD, touch, touch};
    const TensorMove &move = uniform(threads, now.name());
    const TensorAddress address(move.address);
    const bool halved = form.shape == TensorShape::s16x32bx2;
    const unsigned lanes = form.shape == TensorShape::s32x32b ? 32 : 16, first = first_lane_of(address, lanes, now.name());
    const unsigned spread = form.packed ? 2 : 1, columns = move.count * (halved ? 1 : 32 / lanes) * spread;
    TensorMemory &memory = tensor_memory();
    for (int half = 0; half <= halved; ++half) {
      const Area area{(lanes == 32 ? 3u : 1u) << first / BAND_LANES, address.column + half * form.half_offset, columns};
      access_tensor(now, area, form.stores);
      memory.transfers.push_back({self->warp, area, form.stores});
    }
    for (int thread = 0; thread < 32; ++thread)
      for (int reg = 0; reg < move.count; ++reg) {
        const Place at = place(form.shape, thread, reg);
        const unsigned column = address.column + at.column * spread + (halved ? thread / 16 * form.half_offset : 0);
        unsigned &low = memory.words[column][first + at.row], &high = memory.words[column + spread - 1][first + at.row];
        Reg &value = threads[thread]->values[reg];
        if (!form.stores) value = form.packed ? (low & 0xFFFF) | high << 16 : low;
        else if (form.packed) low = value & 0xFFFF, high = value >> 16 & 0xFFFF;
        else low = value;
      }
  }
};

void tensor_transfer(const TensorTransfer &form, Reg address, int count, Reg *values) {
  TensorMove operands{form, unsigned(address), count, values};
  together(form.stores ? "tcgen05.st" : "tcgen05.ld", true, WHOLE_WARP, operands);
}

struct TensorWait {
  bool stores;

  static void run(TensorWait *const *lanes) {
    TensorMemory &memory = tensor_memory();
    const Warp &warp = *self->warp;
    std::erase_if(memory.transfers, [&](const Transfer &transfer) {
      if (transfer.warp != &warp || transfer.stores != lanes[0]->stores) return false;
      TensorMemory::Accesses &marks = transfer.stores ? memory.writes : memory.reads[warp.agent];
      transfer.area.for_each([&](unsigned band, unsigned column) {
        Touch &done = marks[band][column].done;
        done.in_flight = LANDED, done.time = warp.clock.time[warp.agent];
      });
      return true;
    });
  }
};

void tensor_wait(bool stores) {
  TensorWait operands{stores};
  together(stores ? "tcgen05.wait::st" : "tcgen05.wait::ld", true, WHOLE_WARP, operands);
}

void finish_tensor_memory(Block &block) {
  const std::unique_ptr<TensorMemory> memory(std::exchange(block.tensor_memory, nullptr));
  if (memory && !memory->allocations.empty())
    report_fault("illegal operand", text("%s exits with the %u columns of tensor memory that it allocated at line %d; a tcgen05.dealloc is missing",
                                         name_of(block).c_str(), memory->allocations[0].columns, memory->allocations[0].line));
}

}  // namespace emu
