// A stack for each GPU thread, and the switch between stacks.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "internal.h"

#if defined(__x86_64__) && !defined(MQ_PORTABLE_FIBERS)
#define MQ_FAST_FIBERS 1
#else
#include <ucontext.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef MQ_FAST_FIBERS
// swapcontext makes a system call for the signal mask, and a warp switches 32 times for each MMA.
// This pushes the registers that a callee must keep, swaps the stack pointer, and pops the other fiber's.
extern "C" void mq_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden mq_switch_stack
  .globl mq_switch_stack
  .type mq_switch_stack, @function
mq_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#endif

namespace mq::host {
namespace {

constexpr size_t kStackBytes = 256 << 10;

struct Fiber {
  char* stack;
  size_t stack_bytes;
  void (*entry)();
#ifdef MQ_FAST_FIBERS
  void* saved;
#else
  ucontext_t saved;
#endif
};

Fiber fibers[kMaxThreads + 1];
unsigned running, previous;

// AddressSanitizer must know which stack is in use. It also tells us where the launcher's is.
void announce_switch([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
}

void confirm_switch() {
#ifdef __SANITIZE_ADDRESS__
  Fiber& from = fibers[previous];
  __sanitizer_finish_switch_fiber(nullptr, const_cast<const void**>(reinterpret_cast<void**>(&from.stack)),
                                  &from.stack_bytes);
#endif
}

void begin() {
  confirm_switch();
  fibers[running].entry();
}

void allocate_stack(Fiber& fiber, unsigned index) {
  const size_t page = sysconf(_SC_PAGESIZE);
  void* memory = mmap(nullptr, page + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, page, PROT_NONE)) {
    perror("allocating a stack for a kernel's thread");
    abort();
  }
  fiber.stack = static_cast<char*>(memory) + page;
  // Tops at different offsets keep a warp's stacks out of each other's cache sets.
  fiber.stack_bytes = kStackBytes - index % kLanes * 320;
}

}  // namespace

void restart_fiber(unsigned index, void (*entry)()) {
  Fiber& fiber = fibers[index];
  if (!fiber.stack) allocate_stack(fiber, index);
  fiber.entry = entry;
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(fiber.stack, fiber.stack_bytes);  // the frames of its last run never returned
#endif
#ifdef MQ_FAST_FIBERS
  // Six registers to pop, the address to return to, and a null return address for begin(), which aligns its frame.
  void** frame = reinterpret_cast<void**>(fiber.stack + fiber.stack_bytes) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(begin) : nullptr;
  fiber.saved = frame;
#else
  getcontext(&fiber.saved);
  fiber.saved.uc_stack.ss_sp = fiber.stack;
  fiber.saved.uc_stack.ss_size = fiber.stack_bytes;
  makecontext(&fiber.saved, begin, 0);
#endif
}

void switch_fiber(unsigned from, unsigned to) {
  if (from == to) return;
  previous = from;
  running = to;
  announce_switch(fibers[to]);
#ifdef MQ_FAST_FIBERS
  mq_switch_stack(&fibers[from].saved, fibers[to].saved);
#else
  swapcontext(&fibers[from].saved, &fibers[to].saved);
#endif
  confirm_switch();
}

}  // namespace mq::host
