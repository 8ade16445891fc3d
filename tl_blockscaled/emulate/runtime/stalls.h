// Says who waits on what.
#pragma once
#include "barriers.h"

namespace emu {

string describe_wait(const Thread &thread) {
  Block &block = *thread.block;
  switch (thread.wait) {
    case Wait::warp: return text("wait at line %d for the other lanes to reach %s", thread.line, thread.collective->name);
    case Wait::barrier: {
      const NamedBarrier &barrier = block.barriers[thread.awaited];
      return text("wait at line %d on barrier %llu, which has %u of its %u threads", thread.line, thread.awaited,
                  barrier.arrived, barrier.expected ? barrier.expected : block.alive);
    }
    case Wait::mbarrier: {
      const Mbarrier &mbarrier = *find_mbarrier(block, thread.awaited);
      return text("wait at line %d on the mbarrier at %s, whose phase %llu has %d of its %d arrivals and %s %d bytes%s",
                  thread.line, shared_name(block, mbarrier.address).c_str(), mbarrier.phase, mbarrier.count - mbarrier.pending,
                  mbarrier.count, mbarrier.bytes < 0 ? "got" : "lacks", std::abs(mbarrier.bytes), mbarrier.bytes < 0 ? " too many" : "");
    }
    case Wait::cluster: return text("wait at line %d on the cluster's barrier, which lacks %u threads", thread.line, block.cluster->pending);
    case Wait::registers:
      return text("wait at line %d to have %llu registers, and other warps have not given up enough", thread.line, thread.awaited);
    case Wait::memory: return text("poll memory at line %d that nobody changes", thread.line);
    default: return thread.warp->alive & lane_bit(thread.lane) ? text("are still running, at line %d", thread.line) : "have exited";
  }
}

[[noreturn]] void report_stall(const char *kind, string message) {
  constexpr int MOST_BLOCKS = 3;
  int shown = 0;
  for (const Block *block : blocks) {
    if (!block->alive || ++shown > MOST_BLOCKS) continue;
    message += "\n" + name_of(*block) + ":";
    for (size_t first = 0, last; first < block->threads.size(); first = last + 1) {
      const string doing = describe_wait(block->threads[first]);
      for (last = first; last + 1 < block->threads.size() && describe_wait(block->threads[last + 1]) == doing;) ++last;
      message += text("\n  threads %zu-%zu ", first, last) + doing;
    }
  }
  if (shown > MOST_BLOCKS) message += text("\nand %d more blocks", shown - MOST_BLOCKS);
  report_fault(kind, message);
}

}  // namespace emu
