// Waiting for a 32-bit word to change, between threads or between processes.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace tokenloom::KERNEL_PATH {

using Clock = std::chrono::steady_clock;

// Valid when zeroed, so it can live in fresh shared memory.
struct alignas(64) Signal {
  std::atomic<uint32_t> count, sleepers;

  void raise() {
    count++;
    if (sleepers > 0) syscall(SYS_futex, &count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns once `count` differs from `seen`, or false at the deadline. A sleeper is slow to wake
  // and most waits are short, so it first spins, then offers its core to others, and only then sleeps.
  // `spin` must be false when threads outnumber cores: the awaited thread may need this core.
  bool wait(uint32_t seen, bool spin, Clock::time_point deadline = Clock::time_point::max()) {
    using namespace std::chrono_literals;
    const auto start = Clock::now();
    while (count == seen) {
      const auto now = Clock::now();
      if (spin && now - start < 20us) {
        relax();
      } else if (now - start < (spin ? 400us : 20us)) {
        sched_yield();
      } else if (now < deadline) {
        timespec nap{.tv_sec = 1, .tv_nsec = 0};
        sleepers++;
        syscall(SYS_futex, &count, FUTEX_WAIT, seen, &nap, nullptr, 0);
        sleepers--;
      } else {
        return false;
      }
    }
    return true;
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
};

// A barrier among the ranks of one host. It lives in their shared memory.
struct Barrier {
  Signal released;
  std::atomic<uint32_t> arrived;

  bool pass(uint32_t ranks, bool spin, Clock::duration timeout) {
    const uint32_t round = released.count;
    if (++arrived < ranks) return released.wait(round, spin, Clock::now() + timeout);
    arrived = 0;
    released.raise();
    return true;
  }
};

}  // namespace tokenloom::KERNEL_PATH
