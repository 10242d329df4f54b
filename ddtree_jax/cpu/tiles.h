// A tile of a packed matmul: a few tokens times two vectors of outputs, summed over all inputs.
#pragma once

#include "arithmetic.h"

namespace tiles {

constexpr int kPanel = 16;  // outputs
constexpr int64_t kStepBytes = 4 * kPanel;

// Where a tile reads its weights. `ahead` is prefetched, and moves `pace` bytes at each step.
struct Reading {
  const char *weight, *ahead;
  int64_t half_bytes, groups, pace;
  Numbers scales;  // for codes: kPanel of them for each `group_size` inputs
  int64_t half_scales, group_size;
};

inline void Prefetch(const char* ahead, int64_t half_bytes) {
  __builtin_prefetch(ahead);
  __builtin_prefetch(ahead + half_bytes);
}

template <typename Kind>
struct InVectors : Kind {
  // The sums, two vectors for each token, must fit in the registers beside the operands.
  static constexpr int kTokens = kRegisters / 4;

  // `x` is [groups, kTokens], of which the first `width` tokens count.
  template <int kWidth = kTokens>
  static void Tile(const Reading& reading, const typename Kind::Group* x, int64_t width,
                   Floats (*sums)[2]) {
    if constexpr (kWidth > 1) {
      if (width < kWidth) return Tile<kWidth - 1>(reading, x, width, sums);
    }
    const char *weight = reading.weight, *ahead = reading.ahead;
    const int64_t half_bytes = reading.half_bytes, groups = reading.groups, pace = reading.pace;
    for (int token = 0; token < kWidth; ++token) sums[token][0] = sums[token][1] = Floats{};
    for (int64_t group = 0; group < groups; ++group, x += kTokens) {
      decltype(Kind::Start(*x)) partial[kWidth][2];
#pragma GCC unroll 16
      for (int token = 0; token < kWidth; ++token) {
        partial[token][0] = partial[token][1] = Kind::Start(x[token]);
      }
#pragma GCC unroll 2
      for (int step = 0; step < Kind::kSteps; ++step, weight += kStepBytes, ahead += pace) {
        Prefetch(ahead, half_bytes);
        Words weights[2];
        for (int half = 0; half < 2; ++half) {
          std::memcpy(&weights[half], weight + half * half_bytes, sizeof(Words));
        }
#pragma GCC unroll 16
        for (int token = 0; token < kWidth; ++token) {
          partial[token][0] = Kind::Add(partial[token][0], weights[0], x[token], step);
          partial[token][1] = Kind::Add(partial[token][1], weights[1], x[token], step);
        }
      }
#pragma GCC unroll 16
      for (int token = 0; token < kWidth; ++token) {
        sums[token][0] += Kind::Finish(partial[token][0], x[token]);
        sums[token][1] += Kind::Finish(partial[token][1], x[token]);
      }
    }
  }
};

}  // namespace tiles
