// The emulated machine: threads, warps and blocks, and how a fault in them is reported.
#pragma once
#include <setjmp.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "../shim/machine.h"

namespace emu {

using std::string;
using std::vector;
using Lanes = unsigned long long;

constexpr int MAX_LANES = 64, MAX_WARPS = 32, MAX_MBARRIERS = 96, NAMED_BARRIERS = 16;
constexpr unsigned SHARED_WINDOW = 256 << 10, SHARED_START = 1024, STACK_BYTES = 512 << 10;
constexpr int POISON = 0xFF;  // NaN as any float of 8 bits or more.

// A vector clock, with an entry for each warp and one for the copies that each mbarrier tracks.
struct Clock {
  int time[MAX_WARPS + MAX_MBARRIERS];
  void fill(int value) { std::fill(std::begin(time), std::end(time), value); }
  void join(const Clock &other) {
    for (int agent = 0; agent < MAX_WARPS + MAX_MBARRIERS; ++agent) time[agent] = std::max(time[agent], other.time[agent]);
  }
};

// The last time that someone touched a byte of shared memory.
struct Touch {
  int time, line;
  short thread;
  unsigned char agent;
  bool in_flight;
};

// At most 16 bytes of an asynchronous copy. Past `valid`, a load writes zeros and a store writes nothing.
struct Piece {
  char *global;
  unsigned shared;
  unsigned char bytes, valid;
};

struct Thread;

struct Copy {
  vector<Piece> pieces;
  Thread *issuer;
  int line;
  unsigned group;
};

// Copies that land in the order of their commits.
struct CopyQueue {
  vector<Copy> copies;
  unsigned commits;
};

// An arrival that waits for its thread's cp.async copies up to number `copies`.
struct LateArrival {
  Thread *thread;
  Reg copies;
};

struct Mbarrier {
  unsigned address;
  int agent, count, pending, bytes;
  Reg phase;
  Clock arriving, completed;
  vector<Copy> copies;
  vector<LateArrival> arrivals;
  vector<Thread *> waiters;
};

struct NamedBarrier {
  unsigned arrived, expected, votes;
  Clock clock;
  vector<Thread *> waiters;
};

// An instruction that the lanes of a warp execute together. `run` gets each lane's operands, or null.
struct Collective {
  const char *name;
  bool aligned;  // Every lane of the warp must be at the same instruction.
  void (*run)(void *const *operands);
};

enum class Wait { nothing, warp, barrier, mbarrier, memory };

struct Warp;
struct Block;

struct Thread {
  jmp_buf context;
  char *stack;
  bool started;
  Block *block;
  Warp *warp;
  Index position;
  int index, lane, line;
  Wait wait;
  Reg awaited, result;  // A mask of lanes, a barrier's id or an address; and what the wait gives.
  const Collective *collective;
  const void *recent_loads[2];
  Reg polled_address, polled_value, cp_async_issued;
  CopyQueue cp_async, bulk_stores;
};

struct Warp {
  int index;
  Thread *threads;
  Lanes alive, ready, arrived;
  void *operands[MAX_LANES];
  Clock clock;
  Touch *reads;
};

struct Buffer {
  string name;
  Reg start, bytes;
  int site;
};

// One shared-memory load in the source, as one warp executes it.
struct LoadSite {
  const char *instruction;
  unsigned bytes;
  vector<unsigned> addresses[MAX_LANES];
};

struct Block {
  Index position;
  int alive, born;
  vector<Thread> threads;
  vector<Warp> warps;
  char *shared;
  unsigned shared_end;
  vector<Buffer> statics;
  Touch *writes, *stores;  // The latter marks what a TMA store has yet to read.
  NamedBarrier barriers[NAMED_BARRIERS];
  vector<Mbarrier> mbarriers;
  std::map<std::pair<Reg, const void *>, LoadSite> loads;
};

struct Launch {
  int kernel, lanes;
  Index grid, block;
  unsigned shared_bytes;
  Reg random;
  vector<Buffer> tensors, shared_buffers;
  char arguments[256 * ARGUMENT_BYTES];
} launch;

Thread *self;
vector<Block *> blocks;

// Statements, and rounds of polling, since anything happened that a loop could be waiting for or working on.
Reg idle_statements, idle_polls;
inline void note_progress() { idle_statements = idle_polls = 0; }

inline Lanes lane_bit(int lane) { return Lanes(1) << lane; }
inline int first_lane(Lanes lanes) { return __builtin_ctzll(lanes); }

// SplitMix64.
Reg random_below(Reg limit) {
  Reg mixed = launch.random += 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
  mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
  return (mixed ^ mixed >> 31) % limit;
}

__attribute__((format(printf, 1, 2))) string text(const char *format, ...) {
  char buffer[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(buffer, sizeof buffer, format, values);
  va_end(values);
  return buffer;
}

string name_of(const Block &block) {
  return text("block (%u, %u, %u)", block.position.x, block.position.y, block.position.z);
}

string name_of_thread(int index) {
  return text("thread %d (warp %d, lane %d)", index, index / launch.lanes, index % launch.lanes);
}

// Standard output is the kernel's own, so reports go to standard error.
[[noreturn]] void report_fault(const char *kind, const string &message) {
  fflush(stdout);
  fprintf(stderr, "fault\t%s\t%s", kind, message.c_str());
  _exit(1);
}

[[noreturn]] void fault(const char *kind, const string &deed) {
  report_fault(kind, text("at line %d, %s of %s ", self->line, name_of_thread(self->index).c_str(),
                          name_of(*self->block).c_str()) + deed);
}

void trap(const char *what) { fault("trap", what); }

void wake(Thread *thread) {
  thread->wait = Wait::nothing;
  thread->warp->ready |= lane_bit(thread->lane);
}

// Puts what a warp has done so far before whatever later joins `clock`.
void release(Warp &warp, Clock &clock) {
  clock.join(warp.clock);
  ++warp.clock.time[warp.index];
}

// Runs other threads until this one is woken.
void suspend(Wait wait, Reg awaited);

}  // namespace emu
