// Counts bank conflicts. Lanes run one after another, so their nth loads at a site are paired up afterwards.
#pragma once
#include "state.h"

namespace emu {

constexpr unsigned BANKS = 32, BANK_BYTES = 4;

struct LoadCount {
  const char *instruction;
  string buffer;
  Reg requests, conflicts;
};

std::map<std::pair<int, string>, LoadCount> load_counts;

string shared_name(const Block &block, unsigned address, bool with_offset);

void log_load(const char *instruction, const void *site, unsigned address, unsigned bytes) {
  LoadSite &loads = self->block->loads[{Reg(self->line) * MAX_WARPS + self->warp->index, site}];
  loads.instruction = instruction, loads.bytes = bytes;
  loads.addresses[self->lane].push_back(address);
}

// Passes beyond the first that these lanes' nth loads need. Lanes that want the same word share it.
unsigned extra_passes(const LoadSite &site, int first, int lanes, size_t nth) {
  unsigned words[MAX_LANES], count = 0, in_bank[BANKS] = {}, most = 1;
  // Wide loads are aligned, so their first words decide.
  for (int lane = first; lane < first + lanes; ++lane) {
    if (nth >= site.addresses[lane].size()) continue;
    const unsigned word = site.addresses[lane][nth] / BANK_BYTES;
    if (std::find(words, words + count, word) != words + count) continue;
    words[count++] = word;
    most = std::max(most, ++in_bank[word % BANKS]);
  }
  return most - 1;
}

void count_conflicts(Block &block) {
  for (const auto &[key, site] : block.loads) {
    auto shorter = [](const auto &a, const auto &b) { return a.size() < b.size(); };
    const vector<unsigned> &busiest = *std::max_element(site.addresses, site.addresses + launch.lanes, shorter);
    const string buffer = shared_name(block, busiest[0], false);
    LoadCount &count = load_counts[{key.first / MAX_WARPS, buffer + site.instruction}];
    count.instruction = site.instruction, count.buffer = buffer;
    count.requests += busiest.size();
    const int served_together = BANKS * BANK_BYTES / std::clamp(site.bytes, BANK_BYTES, 16u);
    for (size_t nth = 0; nth < busiest.size(); ++nth)
      for (int first = 0; first < launch.lanes; first += served_together)
        count.conflicts += extra_passes(site, first, served_together, nth);
  }
  block.loads.clear();
}

}  // namespace emu
