// The program that runs one launch. It reads what process.py writes, and reports on standard error.
#include <signal.h>
#include <sys/time.h>

#include "amd.h"
#include "mma.h"
#include "scheduler.h"

namespace emu {

Reg read_number() {
  Reg value;
  if (scanf("%llu", &value) != 1) report_fault("limit", "the emulator could not read its launch");
  return value;
}

Index read_index() { return {unsigned(read_number()), unsigned(read_number()), unsigned(read_number())}; }

vector<Buffer> read_buffers(Reg base) {
  vector<Buffer> buffers(read_number());
  for (Buffer &buffer : buffers) {
    buffer.start = base + read_number(), buffer.bytes = read_number();
    buffer.name.resize(read_number());
    for (char &letter : buffer.name) letter = read_number();
  }
  return buffers;
}

void map_tensors() {
  const int file = read_number();
  for (Reg count = read_number(); count; --count) {
    void *address = reinterpret_cast<void *>(read_number());
    const Reg bytes = read_number(), offset = read_number();
    if (mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset) != address)
      report_fault("limit", "the emulator could not map a tensor");
  }
}

void on_signal(int number) {
  if (number == SIGPROF) report_stall("timeout", "the launch ran past its time limit");
  fault("crash", text("crashes: %s", strsignal(number)));
}

void catch_signals(Reg milliseconds) {
  static char spare_stack[1 << 18];
  const stack_t stack{spare_stack, 0, sizeof spare_stack};
  sigaltstack(&stack, nullptr);
  struct sigaction action = {};
  action.sa_handler = on_signal, action.sa_flags = SA_ONSTACK;
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGPROF}) sigaction(number, &action, nullptr);
  const itimerval limit{{}, {time_t(milliseconds / 1000), suseconds_t(milliseconds % 1000 * 1000)}};
  setitimer(ITIMER_PROF, &limit, nullptr);
}

void finish_launch() {
  for (const auto &[key, count] : load_counts)
    fprintf(stderr, "loads\t%d\t%s\t%s\t%llu\t%llu\n", key.first, count.instruction, count.buffer.c_str(), count.requests, count.conflicts);
  for (const auto &[line, place] : unwritten_reads) fprintf(stderr, "unwritten\t%d\t%s\n", line, place.c_str());
  fflush(stdout);
  _exit(0);
}

}  // namespace emu

int main() {
  using namespace emu;
  map_tensors();
  launch.tensors = read_buffers(0);
  launch.kernel = read_number(), launch.lanes = read_number(), launch.random = read_number();
  launch.grid = read_index(), launch.block = read_index(), launch.cluster = read_index();
  cluster_size = volume(launch.cluster);
  launch.blocks_per_sm = read_number();
  launch.shared_bytes = read_number();
  launch.shared_buffers = read_buffers(SHARED_START);
  const Reg argument_bytes = read_number();
  if (argument_bytes > sizeof launch.arguments) report_fault("limit", "the kernel has too many parameters");
  for (Reg byte = 0; byte < argument_bytes; ++byte) launch.arguments[byte] = read_number();
  catch_signals(read_number());
  run_grid();
}
