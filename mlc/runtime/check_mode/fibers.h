// Cooperative threads: one for each thread of the GPU.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__linux__)

// swapcontext makes a system call for the signal mask, and takes seventy times as long as this.
extern "C" void mlc_switch_stacks(void** save, void* load);
asm(R"(
.text
.type mlc_switch_stacks, @function
mlc_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

struct Fiber {
  void* top;

  // `entry` must never return.
  void start(char* stack, size_t bytes, void (*entry)()) {
    void** frame = (void**)(stack + bytes) - 2;
    frame[0] = (void*)entry;
    top = frame - 6;
  }

  void switch_to(Fiber& other) { mlc_switch_stacks(&top, other.top); }
};

#else

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
  }

  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
