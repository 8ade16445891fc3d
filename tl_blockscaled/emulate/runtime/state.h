// The emulated machine: threads, warps and blocks, and how a fault in them is reported.
//
// Races are found with vector clocks. An agent is whatever acts in an order of its own: a warp, the copies of an mbarrier,
// or a thread's queue of tcgen05 instructions. Each byte of shared memory remembers which agent touched it, and at what
// time. A barrier passes clocks on, and an access races with an earlier one that its warp's clock has not learnt of.
#pragma once
#include <setjmp.h>
#include <sys/mman.h>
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

constexpr int MAX_LANES = 64, MAX_WARPS = 32, MAX_MBARRIERS = 96, MAX_QUEUES = 8, NAMED_BARRIERS = 16, MAX_CLUSTER = 16;
// A block's agents are its warps, then its mbarriers, then its queues from QUEUES on. `Clock` explains FENCED.
constexpr int QUEUES = MAX_WARPS + MAX_MBARRIERS, FENCED = QUEUES + MAX_QUEUES, AGENTS_PER_BLOCK = FENCED + MAX_WARPS;
constexpr unsigned SHARED_WINDOW = 256 << 10, SHARED_START = 1024, STACK_BYTES = 512 << 10;
constexpr int POISON = 0xFF;  // NaN as any float of 8 bits or more.

int cluster_size = 1;

// A vector clock. For each block of a cluster it has an entry for each warp, each mbarrier's copies and each queue.
// `FENCED` entries after a warp's is the time up to which a proxy fence lies between that warp and this clock.
struct Clock {
  int time[MAX_CLUSTER * AGENTS_PER_BLOCK];
  void fill(int value) { std::fill_n(time, cluster_size * AGENTS_PER_BLOCK, value); }
  void join(const Clock &__restrict other) {
    for (int agent = 0, end = cluster_size * AGENTS_PER_BLOCK; agent < end; ++agent) time[agent] = std::max(time[agent], other.time[agent]);
  }
};

enum Flight : unsigned short { LANDED, COPY_IN_FLIGHT, WGMMA_IN_FLIGHT };

// TMA, wgmma and tcgen05 reach shared memory through the async proxy, and everything else through the generic one.
enum Proxy : unsigned short { GENERIC, ASYNC };

// The last time that someone touched a byte of shared memory.
struct Touch {
  int time, line;
  short thread;
  unsigned short agent : 13;
  Flight in_flight : 2;
  Proxy proxy : 1;
};

// At most 16 bytes of an asynchronous copy. Past `valid`, a load writes zeros and a store writes nothing.
struct Piece {
  char *global;
  unsigned shared;
  unsigned char bytes, valid;
};

struct Thread;
struct Block;

struct Copy {
  vector<Piece> pieces;
  Thread *issuer;
  Block *target;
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

enum class Wait { nothing, warp, barrier, mbarrier, memory, cluster, registers };

// Bytes of a thread's local arrays that a wgmma in flight reads or, as its accumulator, writes.
struct HeldRegisters {
  const char *start, *end;
  bool written;
  int line;
  unsigned group;
};

// The 16-byte pieces of shared memory that a wgmma in flight reads.
struct HeldOperands {
  vector<unsigned> pieces;
  int line;
  unsigned group;
};

struct Warp;
struct Cluster;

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
  vector<HeldRegisters> held;
  unsigned cluster_arrivals, cluster_waits;
};

struct Warp {
  int index, agent, registers;
  Thread *threads;
  Lanes alive, ready, arrived;
  void *operands[MAX_LANES];
  Clock clock;
  Touch *reads[MAX_CLUSTER];  // By the rank of the block whose memory it is.
  vector<HeldOperands> held;
  unsigned wgmmas, wgmma_commits;
};

// The tcgen05.mma and tcgen05.cp instructions of one thread. `clock` is what has ended once they all have.
struct Queue {
  Thread *thread;
  int agent;
  Clock clock;
  Touch *reads;
};

struct TensorMemory;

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

// `born` is the time at which every clock started for this block, so a byte written no later was never written by it.
struct Block {
  Index position;
  Cluster *cluster;
  int rank, alive, born, spare_registers;
  vector<Thread> threads;
  vector<Warp> warps;
  char *shared;
  unsigned shared_end;
  vector<Buffer> statics;
  Touch *writes, *stores;  // The latter marks what a TMA store has yet to read.
  vector<Touch *> reads;   // Of each warp or queue that has read this memory.
  std::map<int, Touch> visits;  // The last access by each warp of another block.
  NamedBarrier barriers[NAMED_BARRIERS];
  vector<Mbarrier> mbarriers;
  Queue queues[MAX_QUEUES];
  TensorMemory *tensor_memory;
  std::map<std::pair<Reg, const void *>, LoadSite> loads;
};

// Blocks that run at the same time. Most launches have one in each.
struct Cluster {
  vector<Block *> blocks;
  Index position;
  int alive;  // Threads.
  unsigned phase, pending;
  Clock arriving, completed;
};

struct Launch {
  int kernel, lanes, blocks_per_sm;
  Index grid, block, cluster;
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

string name_of_thread(const Touch &touch) {
  const Block &block = *self->block->cluster->blocks[touch.agent / AGENTS_PER_BLOCK];
  return name_of_thread(touch.thread) + (&block == self->block ? "" : " of " + name_of(block));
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

// For what only an operand's value selects. process.py raises NoModel.
[[noreturn]] void no_model(const char *what) { report_fault("no model", text("%s, at line %d", what, self->line)); }

void trap(const char *what) { fault("trap", what); }

template <class T> T *zeroed(Reg count) {
  void *memory = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) report_fault("limit", "the emulator ran out of memory");
  return static_cast<T *>(memory);
}

Reg volume(Index size) { return Reg(size.x) * size.y * size.z; }
Index position_in(Index size, Reg index) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

void wake(Thread *thread) {
  thread->wait = Wait::nothing;
  thread->warp->ready |= lane_bit(thread->lane);
}

// Puts what a warp has done so far before whatever later joins `clock`.
void release(Warp &warp, Clock &clock) {
  clock.join(warp.clock);
  ++warp.clock.time[warp.agent];
}

// Runs other threads until this one is woken.
void suspend(Wait wait, Reg awaited);

}  // namespace emu
