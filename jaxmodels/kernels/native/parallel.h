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

  void begin(const std::function<void(int)>& new_task, int tasks, int threads) {
    int count = std::min(threads, MOST_RUNS);
    run_count = count;
    task = &new_task;
    unfinished = tasks;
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
      for (int left = run.untaken; left > 0; left = run.untaken) {
        if (!run.untaken.compare_exchange_weak(left, left - 1)) continue;
        (*task)(run.end - left);
        done++;
      }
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
  constexpr std::chrono::microseconds PATIENCE(300), SPINNING(20);
  for (auto last = Clock::now(), now = last; now - last < PATIENCE; now = Clock::now()) {
    if (crew.work(thread)) last = Clock::now();
    if (busy_threads > threads) break;
    // Linux may have woken it on the caller's core, which it would then hold for milliseconds.
    if (now - last > SPINNING)
      std::this_thread::yield();
    else
      relax();
  }
  crew.helpers--;
  busy_threads--;
}

// One device's share of the pool. With more, a helper would spin on the core that another device
// needs when it wakes from a collective.
struct Threads {
  xla::ffi::ThreadPool& pool;
  int all, per_device;

  Threads(xla::ffi::ThreadPool& pool, int devices) : pool(pool) {
    static const int cores = std::thread::hardware_concurrency();
    all = std::clamp<int>(pool.num_threads(), 1, std::max(cores, 1));
    per_device = std::max(all / devices, 1);
  }
};

// The caller takes tasks too, and waits only for those that have begun: a busy pool can't block it.
inline void run_with_crew(Threads threads, int count, const std::function<void(int)>& task) {
  thread_local const auto crew = std::make_shared<Crew>();
  crew->begin(task, count, threads.per_device);
  busy_threads++;
  while (crew->helpers < std::min(count, threads.per_device) - 1 && busy_threads < threads.all) {
    int thread = ++crew->helpers;
    busy_threads++;
    threads.pool.Schedule([crew = crew, thread, all = threads.all] { help(*crew, thread, all); });
  }
  crew->work(0);
  for (int spins = 0; crew->unfinished > 0; spins++) {
    if (spins < 4096)
      relax();
    else
      std::this_thread::yield();
  }
  busy_threads--;
}

// build.py points each library's at the first one's, so that all kernels share their helpers.
extern "C" {
__attribute__((visibility("default"))) auto* jaxmodels_run_with_crew = run_with_crew;
}

inline void parallel_for(Threads threads, int count, const std::function<void(int)>& task) {
  if (count == 1) return task(0);
  jaxmodels_run_with_crew(threads, count, task);
}
