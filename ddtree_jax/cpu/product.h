// x @ weight.T on a CPU, for a bfloat16 weight and float32 arithmetic.
//
// A weight is widened in a register, which is exact, so a pass reads half of the bytes that float32
// weights take. Each output is summed in one order, whatever the number of tokens or threads.
#pragma once

#include "machine.h"

namespace product {

// A tile's sums, kOutputs times kTokens vectors, must fit in the registers beside its operands.
constexpr int kOutputs = 3, kTokens = kLanes == 16 ? 8 : 4;
constexpr int64_t kPrefetchBytes = 8192;

using Pairs = uint32_t __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));

// A step is 2 * kLanes inputs.
struct Product {
  const Pairs* weight;  // [outputs, steps]; a lane holds two neighbouring inputs
  const Floats* x;      // [tokens, steps, 2]; a step's even inputs, then its odd ones
  float* result;        // [tokens, outputs]
  int64_t tokens, outputs, steps;
};

inline float Total(Floats lanes) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &lanes, sizeof lanes);
  for (int part = 1; part < kLanes / 4; ++part) parts[0] += parts[part];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

template <int kHeight, int kWidth>
void Tile(const Product& p, int64_t output, int64_t token) {
  const int64_t steps = p.steps;
  const Pairs* weight = p.weight + output * steps;
  const Floats* x = p.x + token * steps * 2;
  Floats sums[kHeight][kWidth] = {};
  for (int64_t step = 0; step < steps; ++step) {
    for (int row = 0; row < kHeight; ++row) {
      __builtin_prefetch(weight + step * kHeight + row + kPrefetchBytes / sizeof(Pairs), 0, 2);
    }
    for (int odd = 0; odd < 2; ++odd) {
      for (int row = 0; row < kHeight; ++row) {
        const Pairs pairs = weight[row * steps + step];
        const Floats widened = (Floats)(odd ? pairs & 0xffff0000u : pairs << 16);
        for (int column = 0; column < kWidth; ++column) {
          sums[row][column] += widened * x[(column * steps + step) * 2 + odd];
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int column = 0; column < kWidth; ++column) {
    for (int row = 0; row < kHeight; ++row) {
      p.result[(token + column) * p.outputs + output + row] = Total(sums[row][column]);
    }
  }
}

// The outputs from `first` to `end`, for the tokens from `token` on, in ever narrower tiles.
template <int kWidth>
void Tiles(const Product& p, int64_t first, int64_t end, int64_t token) {
  for (; token + kWidth <= p.tokens; token += kWidth) {
    int64_t output = first;
    for (; output + kOutputs <= end; output += kOutputs) Tile<kOutputs, kWidth>(p, output, token);
    for (; output < end; ++output) Tile<1, kWidth>(p, output, token);
  }
  if constexpr (kWidth > 1) Tiles<kWidth / 2>(p, first, end, token);
}

ffi::Error Multiply(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x,
                    ffi::BufferR2<ffi::BF16> weight, ffi::ResultBufferR2<ffi::F32> result) {
  const int64_t tokens = x.dimensions()[0], inputs = x.dimensions()[1];
  const int64_t outputs = weight.dimensions()[0], steps = inputs / (2 * kLanes);
  if (weight.dimensions()[1] != inputs || inputs % (2 * kLanes)) {
    return ffi::Error::InvalidArgument("the inputs do not suit the weight");
  }
  const std::unique_ptr<Floats[]> parted(new Floats[tokens * steps * 2]);
  for (int64_t step = 0; step < tokens * steps; ++step) {
    const float* pairs = x.typed_data() + step * 2 * kLanes;
    float halves[2][kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      halves[0][lane] = pairs[2 * lane];
      halves[1][lane] = pairs[2 * lane + 1];
    }
    std::memcpy(&parted[2 * step], halves, sizeof halves);
  }
  const auto* pairs = static_cast<const Pairs*>(weight.untyped_data());
  const Product p{pairs, parted.get(), result->typed_data(), tokens, outputs, steps};
  Share(pool, outputs, 8 * kOutputs,
        [&](int64_t first, int64_t end) { Tiles<kTokens>(p, first, end, 0); });
  return ffi::Error::Success();
}

}  // namespace product
