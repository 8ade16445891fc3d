// tcgen05.mma, tcgen05.cp and tcgen05.commit, which one thread issues.
//
// The thread's queue is an agent of its own in the clocks, and only a commit tells anyone how far that queue has got.
#pragma once
#include "barriers.h"
#include "mma.h"
#include "tcgen05_descriptors.h"
#include "tensor_memory.h"

namespace emu {

Queue &own_queue() {
  Block &block = *self->block;
  Queue *const end = block.queues + MAX_QUEUES;
  Queue *queue = std::find_if(block.queues, end, [](const Queue &each) { return !each.thread || each.thread == self; });
  if (queue == end) fault("limit", text("issues tcgen05 instructions, which the emulator lets %d threads of a block do", MAX_QUEUES));
  if (!std::exchange(queue->thread, self)) {
    queue->agent = block.rank * AGENTS_PER_BLOCK + QUEUES + (queue - block.queues);
    queue->clock.fill(block.born);
  }
  return *queue;
}

// One instruction in a queue.
struct Issued {
  Queue &queue = own_queue();
  TensorAccess access;

  Issued(TensorAccess::By by, Reg product = 0) : access{by, touch_now(), touch_now(LANDED, ASYNC), product} {
    access.done.agent = queue.agent, access.done.time = ++queue.clock.time[queue.agent];
  }

  void touch(const Area &area, bool writes) { access_tensor(access, area, writes, &queue.clock); }

  const unsigned char *read(unsigned address, unsigned bytes) {
    Block &block = *self->block;
    const char *deed = access.by == TensorAccess::CP ? "reads with tcgen05.cp" : "reads with tcgen05.mma";
    if (!queue.reads) queue.reads = block.reads.emplace_back(zeroed<Touch>(SHARED_WINDOW));
    check_shared_bounds(address, bytes, 16, deed);
    read_shared(address, bytes, deed, block, access.done, queue.reads);
    return reinterpret_cast<unsigned char *>(block.shared + address);
  }
};

void check_first_lane(TensorAddress address, const char *what, bool takes_upper_halves = false) {
  if (address.lane && !(takes_upper_halves && address.lane == BAND_LANES))
    fault("illegal operand", text("gives %s an address in lane %u of tensor memory, not in lane 0", what, address.lane));
}

// Fewer than 128 rows are repeated down the lanes.
void tensor_copy(int rows, int bits, Reg to, Reg descriptor, int arch) {
  const TensorAddress address(to);
  const Descriptor source = tcgen05_matrix(descriptor, "tcgen05.cp", arch);
  check_first_lane(address, "tcgen05.cp");
  Issued copy(TensorAccess::CP);
  copy.touch({ALL_BANDS, address.column, unsigned(bits / 32)}, true);
  auto &words = tensor_memory().words;
  for (int row = 0; row < rows; ++row)
    for (int piece = 0; piece < bits / 128; ++piece) {
      const unsigned char *bytes = copy.read(source.address(row, piece, false), 16);
      for (unsigned lane = row; lane < TENSOR_LANES; lane += rows)
        for (int word = 0; word < 4; ++word) memcpy(&words[address.column + 4 * piece + word][lane], bytes + 4 * word, 4);
    }
}

struct QueuedProduct {
  static constexpr int MAX_K = 64, MAX_ROWS = 256, STRIP = 16;
  using Values = double[MAX_K][MAX_ROWS];
  using Side = ProductForm::Side;

  const TensorProduct &product;
  const ProductForm form;
  Issued issued;
  unsigned (*const words)[TENSOR_LANES] = tensor_memory().words;

  // With 64 rows, each group of 32 lanes holds 16 of them.
  unsigned lane_of(TensorAddress address, int row) const { return form.m == 128 ? row : address.lane + row / 16 * 32 + row % 16; }
  Area rows_at(TensorAddress address, unsigned columns) const {
    return {form.m == 128 ? ALL_BANDS : 0x55u << address.lane / BAND_LANES, address.column, columns};
  }

  static double value(Type type, int bits, unsigned code) { return bits > 8 ? decode(type, code) : value_table(type, bits)[code & ((1 << bits) - 1)]; }

  // Each row has 32 bytes of K, in two pieces. Codes narrower than their share of a piece are packed at its front.
  void fetch_shared(Reg descriptor, const char *name, Side side, int rows, Values &values) {
    const Descriptor matrix = tcgen05_matrix(descriptor, name, product.arch);
    const int per_piece = form.k / 2;
    const int bits = side.type == Type::e2m1 ? 4 : side.type == Type::e2m3 || side.type == Type::e3m2 ? 6 : operand_bits(side.type);
    for (int index = 0; index < 2 * rows; ++index) {
      const int row = side.transposed ? index / form.k * per_piece : index / 2, k = side.transposed ? index % form.k : index % 2 * per_piece;
      const unsigned address = side.transposed ? matrix.address(k, row / per_piece, true) : matrix.address(row, index % 2, false);
      unsigned __int128 codes = 0;
      memcpy(&codes, issued.read(address, per_piece * bits / 8), per_piece * bits / 8);
      for (int element = 0; element < per_piece; ++element, codes >>= bits)
        (side.transposed ? values[k][row + element] : values[k + element][row]) = value(side.type, bits, unsigned(codes));
    }
  }

  // Each row is eight words, with codes in the containers of mma.sync.
  void fetch_a(TensorAddress address, Values &values) {
    check_first_lane(address, "tcgen05.mma's A", form.m == 64);
    issued.touch(rows_at(address, 8), false);
    const int bits = 256 / form.k;
    for (int row = 0; row < form.m; ++row)
      for (int k = 0; k < form.k; ++k)
        values[k][row] = value(form.a.type, bits, words[address.column + k * bits / 32][lane_of(address, row)] >> k * bits % 32);
  }

  void apply_scales(unsigned address_and_id, char name, Side side, int rows, Values &values) {
    const TensorAddress address(address_and_id & 0x3FFFFFFF);
    check_first_lane(address, "tcgen05.mma's scales");
    // Nobody has confirmed that an odd column works, so no result may depend on it.
    if (address.column % 2) fault("misaligned", text("gives tcgen05.mma the scales of %c in column %u of tensor memory, which is odd", name, address.column));
    issued.touch({ALL_BANDS, address.column, unsigned(rows + 31) / 32}, false);
    const double *table = value_table(form.scale, 8);
    const int block = form.k / product.scales;
    for (int row = 0; row < rows; ++row)
      for (int each = 0; each < product.scales; ++each) {
        const unsigned column = address.column + row / 32;
        const auto code = [&](int group) { return words[column][32 * group + row % 32] >> 8 * (side.scale_id + each) & 255; };
        for (int group = 1; group < 4; ++group)
          if (code(group) != code(0))
            fault("illegal operand", text("executes tcgen05.mma with scales of %c that differ between lanes %d and %d of column %u", name,
                                          row % 32, 32 * group + row % 32, column));
        for (int k = each * block; k < (each + 1) * block; ++k) values[k][row] *= table[code(0)];
      }
  }

  void accumulate(const Values &a, const Values &b) {
    const TensorAddress address(product.d);
    check_first_lane(address, "tcgen05.mma's D", form.m == 64);
    if (product.accumulates) issued.touch(rows_at(address, form.n), false);
    issued.touch(rows_at(address, form.n), true);
    const double sign = form.a.negated != form.b.negated ? -1 : 1;
    for (int column = 0; column < form.n; ++column)
      for (int first = 0; first < form.m; first += STRIP) {
        double sums[STRIP] = {};
        for (int k = 0; k < form.k; ++k)
#pragma GCC unroll 16
          for (int row = 0; row < STRIP; ++row) sums[row] += a[k][first + row] * b[k][column];
        unsigned *d = &words[address.column + column][lane_of(address, first)];
        for (int row = 0; row < STRIP; ++row) {
          const double total = sign * sums[row] + (product.accumulates ? decode(form.d, d[row]) : 0);
          d[row] = accumulated(form.d, form.saturates ? std::clamp(total, -0x1p31, 0x1p31 - 1) : total);
        }
      }
  }

  void run() {
    static Values a, b;
    if (product.a_in_tensor_memory) fetch_a(TensorAddress(product.a), a);
    else fetch_shared(product.a, "tcgen05.mma's A", form.a, form.m, a);
    fetch_shared(product.b, "tcgen05.mma's B", form.b, form.n, b);
    if (product.scales) apply_scales(product.a_scales, 'A', form.a, form.m, a), apply_scales(product.b_scales, 'B', form.b, form.n, b);
    accumulate(a, b);
  }
};

void tensor_product(const TensorProduct &product) {
  if (product.masks) no_model("tcgen05.mma with a mask of lanes or columns");
  const ProductForm form(product, product.form);
  QueuedProduct{product, form, {TensorAccess::MMA, Reg(product.d) << 32 | form.m << 16 | form.n}}.run();
}

// A commit with no `ranks` is not multicast.
void tensor_commit(Space space, Reg address, Reg ranks) {
  const auto [own, offset] = shared_place(Space::cluster, space == Space::generic ? to_shared(reinterpret_cast<void *>(address)) : address);
  if (ranks >> cluster_size) fault("illegal operand", text("multicasts to the ranks %#llx of a cluster of %d", ranks, cluster_size));
  for (Block *block : own.cluster->blocks)
    if (ranks ? ranks >> block->rank & 1 : block == &own) {
      Mbarrier &mbarrier = use_mbarrier(visit(*block), offset);
      for (const Queue &queue : self->block->queues)
        if (queue.thread == self) mbarrier.arriving.join(queue.clock);
      arrive(mbarrier, *self->warp, 1);
    }
}

}  // namespace emu
