// x @ weight.T for a weight packed in panels, with a norm before it and SwiGLU or a residual after.
//
// A vector's lanes hold neighbouring outputs, and each is summed over its inputs in order. So a
// token gets the same bits whatever the number of tokens or threads.
//
// The weight may be a stack of experts, of which each row of the result chooses one. The rows are
// then sorted by expert, so that a chosen expert is read once and the others not at all.
#pragma once

#include <optional>

#include "amx.h"
#include "codes.h"
#include "norm.h"
#include "tiles.h"

namespace packed {

using arithmetic::kGroup;
using tiles::InVectors, tiles::kPanel, tiles::kStepBytes, tiles::Reading;

constexpr int kParts = kPanel / kLanes;  // vectors
constexpr int64_t kCachedBytes = 1 << 18, kPrefetchBytes = 4096, kMostRows = 128;

// The operands of one call. A task takes one panel from each half of the weight, so that it has
// both a gate and the output that it gates.
struct Matmul {
  Numbers x;           // [rows / repeats, inputs]
  const char* weight;  // [experts, 2, panels, steps, kPanel] words
  Numbers result;      // [rows, outputs]
  int64_t rows, repeats, inputs, outputs, experts, panels;
  bool gated;
  Numbers group_scales;  // [experts, 2, panels, scale_groups, kPanel]
  int64_t scale_groups, group_size;
  const int32_t* chosen;            // [rows], or null. A row that chooses no expert is left alone.
  std::optional<Numbers> scales;    // [experts, 2, panels, kPanel]
  std::optional<Numbers> residual;  // [rows, outputs]
  std::optional<norm::Norm> norm;
};

struct Row {
  int32_t expert, index;
};

// Rows of one expert that are computed together.
struct Tile {
  const Row* rows;
  int64_t width;
};

inline Floats Silu(Floats x) {
  const Floats small = Exp(x < 0 ? x : -x);
  return (x < 0 ? x * small : x) / (1 + small);
}

// The epilogue: scales the sums, applies SwiGLU and the residual, and stores the result. It is
// never inlined, so that every tile rounds alike.
__attribute__((noinline)) inline void Write(const Matmul& matmul, const Floats (*sums)[2],
                                            Tile tile, int64_t first_output) {
  const Matmul p = matmul;  // no store can change a copy, so it stays in registers
  const int64_t outputs[2] = {first_output, first_output + p.panels * kPanel};
  Floats scales[2] = {Floats{} + 1, Floats{} + 1};
  for (int half = 0; p.scales && half < 2; ++half) {
    scales[half] = (*p.scales + tile.rows->expert * 2 * p.panels * kPanel + outputs[half]).Load();
  }
  for (int64_t token = 0; token < tile.width; ++token) {
    Floats halves[2] = {sums[token][0] * scales[0], sums[token][1] * scales[1]};
    if (p.gated) halves[0] = Silu(halves[0]) * halves[1];
    for (int half = 0; half < (p.gated ? 1 : 2); ++half) {
      const int64_t place = tile.rows[token].index * p.outputs + outputs[half];
      const int64_t count = p.outputs - outputs[half];
      if (p.residual) halves[half] += (*p.residual + place).Load(count);
      (p.result + place).Store(halves[half], count);
    }
  }
}

// The prologue: normalises one token's inputs and converts them into every kTokens-th of `groups`.
template <int kTokens, typename Group>
void Prepare(const Matmul& p, int64_t token, Group* groups) {
  Numbers x = p.x + token * p.inputs;
  if (p.norm) {
    const Numbers normalised(Scratch<char>(p.inputs * sizeof(float)), x.is_bfloat16);
    (*p.norm)(x, p.inputs, normalised);
    x = normalised;
  }
  for (int64_t input = 0; input < p.inputs; groups += kTokens) {
    Floats some[arithmetic::kVectors];
    for (Floats& vector : some) {
      vector = (x + input).Load(p.inputs - input);
      input += kLanes;
    }
    groups->Set(some);
  }
}

// Lists the rows to compute, sorted by expert, and returns the end of the list.
inline Row* SortRows(const Matmul& p, Row* rows) {
  Row* end = rows;
  for (int32_t index = 0; index < p.rows; ++index) {
    const int32_t expert = p.chosen ? p.chosen[index] : 0;
    if (0 <= expert && expert < p.experts) *end++ = {expert, index};
  }
  if (p.chosen) std::sort(rows, end, [](Row one, Row other) { return one.expert < other.expert; });
  return end;
}

// One panel of an expert, for all of `count` tiles. `x` is [count, groups, kTokens].
template <typename Kind>
void RunPanel(const Matmul& p, int64_t panel, const Tile* tiles, int64_t count,
              const typename Kind::Group* x) {
  const int64_t groups = CeilDiv(p.inputs, kGroup), bytes = groups * Kind::kSteps * kStepBytes;
  const int64_t place = tiles->rows->expert * 2 * p.panels + panel;
  const int64_t scales = p.scale_groups * kPanel;
  // Sweeps over a panel share the prefetching of the next, so that memory is never idle.
  const int64_t sweeps = count * kParts, pace = CeilDiv(kStepBytes, sweeps);
  const char *weight = p.weight + place * bytes;
  const char *ahead = weight + (sweeps == 1 ? kPrefetchBytes : bytes);
  for (int64_t sweep = 0; sweep < sweeps; ++sweep, ahead += bytes / sweeps) {
    const int64_t tile = sweep / kParts, part = sweep % kParts;
    const Reading reading{weight + part * sizeof(Words), ahead, p.panels * bytes, groups, pace,
                          p.group_scales + place * scales + part * kLanes, p.panels * scales,
                          p.group_size};
    Floats sums[Kind::kTokens][2];
    Kind::Tile(reading, x + tile * groups * Kind::kTokens, tiles[tile].width, sums);
    Write(p, sums, tiles[tile], panel * kPanel + part * kLanes);
  }
}

template <typename Kind>
void Run(Team& team, const Matmul& p) {
  using Group = typename Kind::Group;
  constexpr int kTokens = Kind::kTokens;
  const int64_t groups = CeilDiv(p.inputs, kGroup), stride = groups * kTokens;
  // Few enough rows to stay in the CPU's cache, and enough to hide the time of reading the weight.
  const int64_t most =
      std::clamp<int64_t>(kCachedBytes / (groups * sizeof(Group)), 32, kMostRows) / kTokens * kTokens;
  Row* next = Scratch<Row>(p.rows);
  for (Row* const end = SortRows(p, next); next < end;) {
    // A run is up to `most` rows of one expert. Run `n` has the tiles from `firsts[n]` on.
    Tile tiles[2 * kMostRows];
    int64_t firsts[kMostRows + 1] = {0}, runs = 0, count = 0;
    for (const Row* start = next; next < end && next - start < most; firsts[++runs] = count) {
      int64_t rows = 1;
      while (rows < std::min(most, end - next) && next[rows].expert == next->expert) ++rows;
      for (int64_t left = CeilDiv(rows, kTokens); left; --left) {
        const int64_t width = CeilDiv(rows, left);
        tiles[count++] = {next, width};
        next += width, rows -= width;
      }
    }
    Group* x = Scratch<Group>(count * stride);
    team.Share(count, [&](int64_t tile) {
      for (int64_t n = 0; n < tiles[tile].width; ++n) {
        Prepare<kTokens>(p, tiles[tile].rows[n].index / p.repeats, x + tile * stride + n);
      }
    });
    team.Share(runs * p.panels, [&](int64_t task) {
      const int64_t first = firsts[task / p.panels], last = firsts[task / p.panels + 1];
      RunPanel<Kind>(p, task % p.panels, tiles + first, last - first, x + first * stride);
    });
  }
}

// `coding` counts as `CODINGS` does in layout.py.
inline auto Choose(ffi::DataType weight, int32_t coding, bool is_bfloat16) {
  using codes::Decoding, codes::Nibble;
  if (weight == ffi::U8 && coding == 0) return Run<Decoding<codes::Fp8>>;
  if (weight == ffi::U8 && coding == 1) return Run<Decoding<Nibble<codes::kFp4>>>;
  if (weight == ffi::U8) return Run<Decoding<Nibble<codes::kInt4>>>;
  if (weight == ffi::S8) return Run<InVectors<arithmetic::Int8>>;
  if (weight == ffi::F32) return Run<InVectors<arithmetic::Float32Weights>>;
  if (!is_bfloat16) return Run<InVectors<arithmetic::Float32>>;
#ifdef DDTREE_AMX
  if (amx::IsAllowed()) return Run<amx::Bfloat16>;
#endif
  return Run<InVectors<arithmetic::Bfloat16>>;
}

// `vmap` gives every operand the same number of leading axes, of size 1 where it is not mapped.
struct Mapping {
  ffi::AnyBuffer::Dimensions shape;  // of the result
  int axes = shape.size() - 2;

  int64_t Items(const ffi::AnyBuffer& operand) const {
    int64_t items = 1;
    for (int axis = 0; axis < axes; ++axis) items *= operand.dimensions()[axis];
    return items;
  }

  // The operand's part for one of the result's items.
  Numbers Part(const ffi::AnyBuffer& operand, int64_t item) const {
    Numbers part = operand;
    int64_t bytes = operand.size_bytes() / Items(operand);
    for (int axis = axes - 1; axis >= 0; item /= shape[axis], --axis) {
      part.data += item % shape[axis] % operand.dimensions()[axis] * bytes;
      bytes *= operand.dimensions()[axis];
    }
    return part;
  }
};

// An operand that is left out has no elements.
ffi::Error Multiply(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer weight,
                    ffi::AnyBuffer scales, ffi::AnyBuffer group_scales, ffi::AnyBuffer norm_weight,
                    ffi::AnyBuffer residual, ffi::AnyBuffer chosen, ffi::AnyBuffer live,
                    float epsilon, float offset, bool gated, int32_t coding, int32_t group_size,
                    ffi::Result<ffi::AnyBuffer> result) {
  if (!result->element_count()) return ffi::Error::Success();
  const Mapping map{result->dimensions()};
  const bool has_residual = residual.element_count(), has_experts = chosen.element_count();
  // Items that share their weights are just more tokens.
  const int64_t items = map.Items(*result), rows = Size(*result, -2);
  const bool shared = map.Items(weight) * map.Items(scales) * map.Items(norm_weight) == 1 &&
                      map.Items(group_scales) == 1 && !has_experts && map.Items(x) == items &&
                      (!has_residual || map.Items(residual) == items);
  const int64_t together = shared ? items : 1;
  const auto run = Choose(weight.element_type(), coding, Numbers(x).is_bfloat16);
  for (int64_t item = 0; item < items; item += together) {
    Matmul p{map.Part(x, item),
             map.Part(weight, item).data,
             map.Part(*result, item),
             together > 1 ? together * rows : LiveTokens(live, rows),
             rows / Size(x, -2),
             Size(x, -1),
             Size(*result, -1),
             has_experts ? Size(weight, -5) : 1,
             Size(weight, -4) / 2,
             gated,
             map.Part(group_scales, item),
             group_size ? Size(group_scales, -3) : 0,
             group_size};
    if (has_experts) p.chosen = reinterpret_cast<const int32_t*>(map.Part(chosen, item).data);
    if (scales.element_count()) p.scales = map.Part(scales, item);
    if (norm_weight.element_count()) p.norm = {map.Part(norm_weight, item), epsilon, offset};
    if (has_residual) p.residual = map.Part(residual, item);
    run(Team::Of(pool), p);
  }
  return ffi::Error::Success();
}

}  // namespace packed
