// Spreading a kernel over XLA's own threads. Threads of our own would fight them for the cores.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

// One caller's tasks, and the pool's threads that are helping with them.
struct Crew {
  std::atomic<int> untaken{0}, unfinished{0}, helpers{0};
  const std::function<void(int)>* task;
  int count;

  bool run_one() {
    int left = untaken.load();
    while (left > 0 && !untaken.compare_exchange_weak(left, left - 1)) {
    }
    if (left == 0) return false;
    (*task)(count - left);
    unfinished--;
    return true;
  }
};

// Callers and helpers, of all the emulated devices together.
inline std::atomic<int> busy_threads{0};

inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  std::this_thread::yield();
#endif
}

// Waking a thread takes longer than a small product, so a helper waits a moment for the next one.
inline void help(Crew& crew, int threads) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds PATIENCE(100);
  for (auto last = Clock::now(); Clock::now() - last < PATIENCE; relax()) {
    while (crew.run_one()) last = Clock::now();
    if (busy_threads > threads) break;
  }
  crew.helpers--;
  busy_threads--;
}

// The caller takes tasks too, and waits only for those that have begun, so a busy pool can't block
// it.
inline void parallel_for(xla::ffi::ThreadPool& pool, int count,
                         const std::function<void(int)>& task) {
  if (count == 1) return task(0);
  thread_local const auto own = std::make_shared<Crew>();
  int threads = pool.num_threads();
  own->task = &task;
  own->unfinished = own->count = count;
  own->untaken = count;
  busy_threads++;
  while (own->helpers < count - 1 && busy_threads < threads) {
    own->helpers++;
    busy_threads++;
    pool.Schedule([crew = own, threads] { help(*crew, threads); });
  }
  while (own->run_one()) {
  }
  for (int spins = 0; own->unfinished > 0; spins++)
    spins < 4096 ? relax() : std::this_thread::yield();
  busy_threads--;
}
