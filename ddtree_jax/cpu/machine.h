// This processor's vectors, and XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

// Calls `work(first, end)` on ranges that cover `[0, count)`, each but the last a multiple of
// `grain`. They start long, which suits prefetching, and end short, so that threads end together.
template <typename Work>
void Share(ffi::ThreadPool& pool, int64_t count, int64_t grain, const Work& work) {
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  const int64_t threads = std::max<int64_t>(1, std::min(pool.num_threads(), count / grain));
  // A helper may start after this call has returned. It then touches nothing but `progress`.
  auto progress = std::make_shared<Progress>();
  auto claim_and_work = [progress, count, grain, threads, work = &work] {
    while (true) {
      const int64_t share = (count - progress->claimed) / (2 * threads * grain);
      const int64_t size = grain * std::clamp<int64_t>(share, 1, 16);
      const int64_t first = progress->claimed.fetch_add(size), end = std::min(first + size, count);
      if (first >= end) return;
      (*work)(first, end);
      progress->finished += end - first;
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) {
    pool.Schedule([claim_and_work] { claim_and_work(); });
  }
  claim_and_work();
  // What is left belongs to helpers that are running, so a busy pool cannot cause a deadlock.
  while (progress->finished < count) std::this_thread::yield();
}
