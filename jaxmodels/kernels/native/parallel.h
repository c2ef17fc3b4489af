// Spreading a kernel over XLA's own threads. Threads of our own would fight them for the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

// One caller's tasks, and the pool's threads that are helping with them. Each thread begins with a
// run of neighbouring tasks, so that it reads memory in one stream, and then takes from the
// others'.
struct Crew {
  struct alignas(64) Run {
    std::atomic<int> untaken{0};
    int end;
  };
  static constexpr int MOST_RUNS = 64;
  Run runs[MOST_RUNS];
  std::atomic<int> run_count{0}, helpers{0};
  alignas(64) std::atomic<int> unfinished{0};
  const std::function<void(int)>* task;

  void begin(const std::function<void(int)>& own, int tasks, int threads) {
    int count = run_count = std::min(threads, MOST_RUNS);
    task = &own, unfinished = tasks;
    for (int i = 0; i < count; i++) {
      runs[i].end = int64_t(i + 1) * tasks / count;
      runs[i].untaken = runs[i].end - int64_t(i) * tasks / count;
    }
  }

  // Returns whether there was anything to do.
  bool work(int thread) {
    int done = 0;
    for (int i = 0, count = run_count; i < count; i++) {
      Run& run = runs[(thread + i) % count];
      for (int left; (left = run.untaken) > 0;)
        if (run.untaken.compare_exchange_weak(left, left - 1)) (*task)(run.end - left), done++;
    }
    if (done) unfinished -= done;
    return done;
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
inline void help(Crew& crew, int thread, int threads) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds PATIENCE(100);
  for (auto last = Clock::now(); Clock::now() - last < PATIENCE; relax()) {
    if (crew.work(thread)) last = Clock::now();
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
  own->begin(task, count, std::max(threads, 1));
  busy_threads++;
  while (own->helpers < count - 1 && busy_threads < threads) {
    int thread = ++own->helpers;
    busy_threads++;
    pool.Schedule([crew = own, thread, threads] { help(*crew, thread, threads); });
  }
  own->work(0);
  for (int spins = 0; own->unfinished > 0; spins++)
    spins < 4096 ? relax() : std::this_thread::yield();
  busy_threads--;
}
