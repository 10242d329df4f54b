// Tree attention in float32. A vector's lanes hold the queries that share a KV head.
//
// A query's sums run over its keys in the order of their positions, and a hidden key adds an exact
// zero. So a node gets the same bits in a tree as in a plain step.
#pragma once

#include <cmath>

#include "machine.h"

namespace attention {

constexpr int kTile = 8;              // keys or channels at a time; it divides the head size
constexpr int64_t kKeysInCache = 64;  // whose values stay in the first cache for all channels

// e^x for x <= 0, to about one unit in the last place. It is 0 far below, and keeps a NaN.
inline Floats Exp(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x * 1.44269504f + kRound, whole = shifted - kRound;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = Floats{} + 1.0f / 5040;
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  const Floats power = (Floats)(((Ints)shifted + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// scores[key] = keys[key] . queries. It may write up to kTile - 1 scores past `count`.
inline void Score(const Floats* queries, const float* keys, int64_t count, int64_t size,
                  Floats* scores) {
  for (int64_t first = 0; first < count; first += kTile) {
    const float* tile[kTile];
    for (int n = 0; n < kTile; ++n) tile[n] = keys + std::min(first + n, count - 1) * size;
    Floats sums[kTile] = {};
    for (int64_t channel = 0; channel < size; ++channel) {
      __builtin_prefetch(keys + (first + 2 * kTile) * size + channel * kTile);
      for (int n = 0; n < kTile; ++n) sums[n] += queries[channel] * tile[n][channel];
    }
    for (int n = 0; n < kTile; ++n) scores[first + n] = sums[n];
  }
}

// mixed[channel] += sum of weights[key] * values[key, channel]
inline void Mix(const Floats* weights, const float* values, int64_t count, int64_t size,
                Floats* mixed) {
  for (int64_t first = 0; first < count; first += kKeysInCache) {
    for (int64_t channel = 0; channel < size; channel += kTile) {
      Floats sums[kTile];
      for (int n = 0; n < kTile; ++n) sums[n] = mixed[channel + n];
      for (int64_t key = first; key < std::min(first + kKeysInCache, count); ++key) {
        __builtin_prefetch(values + (key + kKeysInCache) * size + channel, 0, 2);
        for (int n = 0; n < kTile; ++n) sums[n] += weights[key] * values[key * size + channel + n];
      }
      for (int n = 0; n < kTile; ++n) mixed[channel + n] = sums[n];
    }
  }
}

using Array = ffi::Buffer<ffi::F32>;

// The shapes are those of `tree_attention`; `first`, `end` and `visible` spell out its mask.
ffi::Error Attend(ffi::ThreadPool pool, Array query, Array own_keys, Array own_values, Array keys,
                  Array values, ffi::Buffer<ffi::S32> first, ffi::Buffer<ffi::S32> end,
                  ffi::Buffer<ffi::PRED> visible, ffi::Result<Array> result) {
  const auto shape = query.dimensions();
  const int64_t rows = shape[0], blocks = shape[2], nodes = shape[3], size = shape[4];
  const int64_t kv_heads = keys.dimensions()[1], capacity = keys.dimensions()[2];
  const int64_t group = shape[1] / kv_heads, vectors = (group * nodes + kLanes - 1) / kLanes;
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  const Floats hidden = Floats{} - INFINITY;

  auto attend = [&](int64_t task) {
    const int64_t vector = task % vectors, block = task / vectors % blocks;
    const int64_t head = task / vectors / blocks;  // counted over all rows
    const int64_t mask = head / kv_heads * blocks + block;

    // Spare lanes repeat the last query.
    int64_t place[kLanes], node[kLanes];
    Ints starts;
    const int64_t last = std::clamp<int64_t>(end.typed_data()[mask], 0, capacity);
    int64_t start = last;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t index = std::min(vector * kLanes + lane, group * nodes - 1);
      node[lane] = index / group;
      place[lane] = (((head * group + index % group) * blocks + block) * nodes + node[lane]) * size;
      starts[lane] = first.typed_data()[mask * nodes + node[lane]];
      start = std::clamp<int64_t>(starts[lane], 0, start);
    }
    const int64_t slots = last - start, count = slots + nodes;
    const int64_t far = (head * capacity + start) * size;
    const int64_t near = (head * blocks + block) * nodes * size;

    const std::unique_ptr<Floats[]> scratch(new Floats[2 * size + count + kTile]);
    Floats *queries = scratch.get(), *mixed = queries + size, *scores = mixed + size;
    for (int64_t channel = 0; channel < size; ++channel) {
      mixed[channel] = Floats{};
      for (int lane = 0; lane < kLanes; ++lane) {
        queries[channel][lane] = query.typed_data()[place[lane] + channel] * scale;
      }
    }

    Score(queries, keys.typed_data() + far, slots, size, scores);
    Score(queries, own_keys.typed_data() + near, nodes, size, scores + slots);
    for (int64_t slot = 0; slot < slots; ++slot) {
      scores[slot] = starts > static_cast<int32_t>(start + slot) ? hidden : scores[slot];
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool* sees = visible.typed_data() + (mask * nodes + node[lane]) * nodes;
      for (int64_t other = 0; other < nodes; ++other) {
        if (!sees[other]) scores[slots + other][lane] = -INFINITY;
      }
    }

    Floats peak = Floats{} - 1e30f, total = {};
    for (int64_t key = 0; key < count; ++key) peak = scores[key] > peak ? scores[key] : peak;
    for (int64_t key = 0; key < count; ++key) total += scores[key] = Exp(scores[key] - peak);
    Mix(scores, values.typed_data() + far, slots, size, mixed);
    Mix(scores + slots, own_values.typed_data() + near, nodes, size, mixed);
    for (int64_t channel = 0; channel < size; ++channel) {
      const Floats output = total == 0 ? Floats{} : mixed[channel] / total;
      for (int lane = 0; lane < kLanes; ++lane) {
        result->typed_data()[place[lane] + channel] = output[lane];
      }
    }
  };
  Share(pool, rows * kv_heads * blocks * vectors, 1, [&](int64_t from, int64_t to) {
    for (int64_t task = from; task < to; ++task) attend(task);
  });
  return ffi::Error::Success();
}

}  // namespace attention
