// The threads of one shard.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "wait.h"

namespace tokenloom::KERNEL_PATH {

// Runs one loop at a time. Each thread starts on its own contiguous share, which keeps its reads
// sequential, and then takes what is left of the others'. A thread that the system has paused
// therefore delays nothing but the items it holds.
class Pool {
 public:
  Pool(int threads, bool spin);
  ~Pool();

  // The threads start with the first loop that needs them. A process may be forked only while they are stopped.
  void stop_threads();

  int threads() const { return threads_; }
  bool spins() const { return spin_; }

  // Calls body(begin, end) on runs that cover [0, count) and never cross a multiple of `grain`.
  // Shares are cut at multiples of `unit`, which divides `grain`. `body` must not throw.
  template <class Body>
  void for_runs(int64_t count, int64_t grain, int64_t unit, const Body& body) {
    auto call = [](const void* context, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(context))(begin, end);
    };
    run(count, unit, {call, &body, grain});
  }

  template <class Body>
  void for_each(int64_t count, int64_t grain, const Body& body) {
    for_runs(count, grain, grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; index++) body(index);
    });
  }

 private:
  struct Job {
    void (*call)(const void* context, int64_t begin, int64_t end);
    const void* context;
    int64_t grain;
  };
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void run(int64_t count, int64_t unit, Job job);
  void work(int thread);
  void serve(int thread, uint32_t seen);

  const int threads_;
  const bool spin_;
  Job job_{};
  std::unique_ptr<Share[]> shares_;
  Signal posted_{}, left_{};
  alignas(64) std::atomic<int> helpers_{0};  // Workers that may be looking at `job_`.
  std::atomic<bool> open_{false}, stopping_{false};
  std::vector<std::thread> workers_;
};

}  // namespace tokenloom::KERNEL_PATH
