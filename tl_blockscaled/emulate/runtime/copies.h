// cp.async, st.async and TMA. A copy poisons its destination when it starts, and lands only once somebody needs it to.
#pragma once
#include <deque>

#include "barriers.h"

namespace emu {

constexpr unsigned PIECE_BYTES = 16;

// As tensor_map.py packs it.
struct TensorMap {
  Reg address, strides[5];
  unsigned sizes[5], box[5];
  unsigned rank, element_bits, elements_per_piece, swizzle_bytes;
};

Copy start_copy(vector<Piece> pieces, bool loads, Proxy proxy, unsigned group, const char *deed, Block &block = *self->block) {
  for (const Piece &piece : pieces) {
    check_shared_bounds(piece.shared, piece.bytes, 1, deed, block);
    if (piece.valid) check_global(Reg(piece.global), piece.valid, 1, loads ? "starts a copy that reads" : "starts a copy that writes");
    if (loads) {
      write_shared(piece.shared, piece.bytes, deed, block, COPY_IN_FLIGHT, proxy);
      poison(block.shared + piece.shared, piece.bytes);
    } else {
      read_shared(piece.shared, piece.bytes, deed, block, proxy);
      std::fill_n(block.stores + piece.shared, piece.bytes, touch_now(COPY_IN_FLIGHT, proxy));
    }
  }
  note_progress();
  return {std::move(pieces), self, &block, self->line, group};
}

// Whoever learns of `agent` at `time` may use what the copy wrote. Gives the bytes written.
unsigned land_load(const Copy &copy, int agent, int time, Proxy proxy) {
  Block &block = *copy.target;
  const Touch landed{time, copy.line, short(copy.issuer->index), static_cast<unsigned short>(agent), LANDED, proxy};
  unsigned bytes = 0;
  for (const Piece &piece : copy.pieces) {
    memset(block.shared + piece.shared, 0, piece.bytes);
    if (piece.valid) memcpy(block.shared + piece.shared, piece.global, piece.valid);
    std::fill_n(block.writes + piece.shared, piece.bytes, landed);
    bytes += piece.bytes;
  }
  return bytes;
}

void land_cp_async(const Copy &copy) {
  const Warp &warp = *copy.issuer->warp;
  land_load(copy, warp.agent, warp.clock.time[warp.agent], GENERIC);
}

void land_store(const Copy &copy) {
  Block &block = *copy.target;
  const Touch landed = touch_by(*copy.issuer, copy.line, LANDED, ASYNC);
  for (const Piece &piece : copy.pieces) {
    if (piece.valid) memcpy(piece.global, block.shared + piece.shared, piece.valid);
    std::fill_n(block.stores + piece.shared, piece.bytes, landed);
    std::fill_n(reads_of(*copy.issuer->warp, block) + piece.shared, piece.bytes, landed);
  }
}

void land_first(CopyQueue &queue, size_t count, void (*land)(const Copy &)) {
  std::for_each_n(queue.copies.begin(), count, land);
  queue.copies.erase(queue.copies.begin(), queue.copies.begin() + count);
}

void wait_for_groups(CopyQueue &queue, unsigned groups_left, void (*land)(const Copy &)) {
  size_t count = 0;
  while (count < queue.copies.size() && Reg(queue.copies[count].group) + groups_left < queue.commits) ++count;
  land_first(queue, count, land);
}

// Lets one thing that the mbarrier tracks finish, if there is any.
bool land_one(Mbarrier &mbarrier) {
  if (!mbarrier.copies.empty()) {
    std::swap(mbarrier.copies[random_below(mbarrier.copies.size())], mbarrier.copies.back());
    mbarrier.bytes -= land_load(mbarrier.copies.back(), mbarrier.agent, ++mbarrier.arriving.time[mbarrier.agent], ASYNC);
    mbarrier.copies.pop_back();
    try_next_phase(mbarrier);
    return true;
  }
  if (mbarrier.arrivals.empty()) return false;
  const LateArrival arrival = mbarrier.arrivals.front();
  mbarrier.arrivals.erase(mbarrier.arrivals.begin());
  Thread *const running = std::exchange(self, arrival.thread);
  const Reg landed = self->cp_async_issued - self->cp_async.copies.size();
  land_first(self->cp_async, arrival.copies - std::min(arrival.copies, landed), land_cp_async);
  arrive(mbarrier, *self->warp, 1);
  self = running;
  return true;
}

constexpr const char *LOADS = "starts a copy that overwrites", *STORES = "starts a copy that reads";

void cp_async(Reg to, Reg from, unsigned bytes, unsigned valid) {
  if (valid > bytes) fault("illegal operand", text("takes %u bytes from the source of a cp.async of %u", valid, bytes));
  check_shared_bounds(to, bytes, bytes, LOADS);
  if (valid) check_global(from, valid, bytes, "starts a copy that reads");
  const Piece piece{reinterpret_cast<char *>(from), unsigned(to), static_cast<unsigned char>(bytes), static_cast<unsigned char>(valid)};
  self->cp_async.copies.push_back(start_copy({piece}, true, GENERIC, self->cp_async.commits, LOADS));
  ++self->cp_async_issued;
}

void cp_async_commit() { ++self->cp_async.commits; }
void cp_async_wait(unsigned groups_left) { wait_for_groups(self->cp_async, groups_left, land_cp_async); }

void cp_async_arrive(Reg address, bool counted) {
  Mbarrier &mbarrier = use_mbarrier(address);
  mbarrier.pending += !counted;
  mbarrier.arrivals.push_back({self, self->cp_async_issued});
}

vector<Piece> bulk_pieces(Reg global, unsigned shared, unsigned bytes) {
  const char *deed = "starts a bulk copy with";
  if (bytes % PIECE_BYTES) fault("misaligned", text("starts a bulk copy of %u bytes, which is no multiple of 16", bytes));
  check_shared_bounds(shared, bytes, PIECE_BYTES, deed);
  if (bytes) check_global(global, bytes, PIECE_BYTES, deed);
  vector<Piece> pieces;
  for (unsigned offset = 0; offset < bytes; offset += PIECE_BYTES)
    pieces.push_back({reinterpret_cast<char *>(global + offset), shared + offset, PIECE_BYTES, PIECE_BYTES});
  return pieces;
}

vector<Piece> box_pieces(int rank, const Reg *box, unsigned shared) {
  const TensorMap &map = *reinterpret_cast<const TensorMap *>(box[0]);
  if (map.rank != unsigned(rank)) fault("illegal operand", text("gives %d coordinates to a tensor map of rank %u", rank, map.rank));
  check_shared_bounds(shared, 1, 128, "starts a TMA copy at");
  if (int(box[1]) % int(map.elements_per_piece))
    fault("misaligned", text("starts a TMA box at element %d of a row, which is no multiple of %u", int(box[1]), map.elements_per_piece));
  const unsigned row_pieces = map.box[0] / map.elements_per_piece, swizzled_rows = map.swizzle_bytes / PIECE_BYTES;
  const unsigned char bytes = map.elements_per_piece * map.element_bits / 8;
  unsigned rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  vector<Piece> pieces;
  for (unsigned row = 0; row < rows; ++row) {
    Reg start = map.address;
    bool inside = true;
    for (unsigned axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const long long coordinate = int(box[1 + axis]) + static_cast<long long>(rest % map.box[axis]);
      inside &= coordinate >= 0 && coordinate < map.sizes[axis];
      start += coordinate * map.strides[axis];
    }
    for (unsigned piece = 0; piece < row_pieces; ++piece, shared += PIECE_BYTES) {
      const long long first = int(box[1]) + static_cast<long long>(piece) * map.elements_per_piece;
      const long long elements = inside && first >= 0 ? std::clamp<long long>(map.sizes[0] - first, 0, map.elements_per_piece) : 0;
      // A swizzle moves pieces within each 128-byte line, by the low bits of that line's number.
      const unsigned place = swizzled_rows ? shared ^ shared / 128 % swizzled_rows * PIECE_BYTES : shared;
      pieces.push_back({reinterpret_cast<char *>(start + first * map.element_bits / 8), place, bytes,
                        static_cast<unsigned char>(elements * map.element_bits / 8)});
    }
  }
  return pieces;
}

// The blocks in `ranks` all get the same bytes at the same place, and so does their mbarrier.
void start_load(const vector<Piece> &pieces, Reg to, Reg mbarrier, unsigned short ranks) {
  const auto [own, address] = shared_place(Space::cluster, mbarrier);
  if (&own != &shared_place(Space::cluster, to).block) fault("illegal operand", "gives a copy an mbarrier in another block than its destination");
  if (ranks >> cluster_size) fault("illegal operand", text("multicasts to the ranks %#x of a cluster of %d", ranks, cluster_size));
  for (Block *block : own.cluster->blocks)
    if (ranks ? ranks >> block->rank & 1 : block == &own) {
      check_running(*block);
      use_mbarrier(*block, address).copies.push_back(start_copy(pieces, true, ASYNC, 0, LOADS, *block));
    }
}

void start_store(vector<Piece> pieces) {
  self->bulk_stores.copies.push_back(start_copy(std::move(pieces), false, ASYNC, self->bulk_stores.commits, STORES));
}

void bulk_load(Reg to, Reg from, unsigned bytes, Reg mbarrier, Reg ranks) {
  start_load(bulk_pieces(from, shared_place(Space::cluster, to).offset, bytes), to, mbarrier, ranks);
}

void tensor_load(int rank, Reg to, const Reg *box, Reg mbarrier, Reg ranks) {
  start_load(box_pieces(rank, box, shared_place(Space::cluster, to).offset), to, mbarrier, ranks);
}

// Like a copy, st.async lands late, and its mbarrier vouches for nothing else that its thread did.
void store_async(Reg to, unsigned word, Reg mbarrier) {
  const auto [block, offset] = shared_place(Space::cluster, to);
  const auto [holder, address] = shared_place(Space::cluster, mbarrier);
  if (&holder != &block) fault("illegal operand", "gives a store an mbarrier in another block than its destination");
  check_running(block);
  check_shared_bounds(offset, sizeof word, sizeof word, LOADS, block);
  write_shared(offset, sizeof word, LOADS, block, COPY_IN_FLIGHT);
  poison(block.shared + offset, sizeof word);
  static std::deque<unsigned> sent;
  const Piece piece{reinterpret_cast<char *>(&sent.emplace_back(word)), offset, sizeof word, sizeof word};
  use_mbarrier(block, address).copies.push_back({{piece}, self, &block, self->line, 0});
  note_progress();
}

void bulk_store(Reg to, Reg from, unsigned bytes) { start_store(bulk_pieces(to, from, bytes)); }
void tensor_store(int rank, const Reg *box, Reg from) { start_store(box_pieces(rank, box, from)); }
void bulk_commit() { ++self->bulk_stores.commits; }
void bulk_wait(unsigned groups_left) { wait_for_groups(self->bulk_stores, groups_left, land_store); }

void finish_copies(Block &block) {
  for (Mbarrier &mbarrier : block.mbarriers)
    for (const Copy &copy : mbarrier.copies)
      report_fault("race", text("%s ends while the TMA load that %s started at line %d is in flight; a wait is missing",
                                name_of(block).c_str(), name_of_thread(copy.issuer->index).c_str(), copy.line));
  for (Thread &thread : block.threads) {
    land_first(thread.cp_async, thread.cp_async.copies.size(), land_cp_async);
    land_first(thread.bulk_stores, thread.bulk_stores.copies.size(), land_store);
  }
}

}  // namespace emu
