// Tiles of a matmul whose weight is FP8, FP4 or INT4 codes with a scale for each group of inputs.
//
// The codes are decoded in registers, and the inputs stay float32. Each kind of code has
//   kInWord   how many codes a 32-bit word holds, the first in the lowest bits
//   Decode    the value of each word's n-th code, divided by kFactor
#pragma once

#include "tiles.h"

namespace codes {

struct Fp8 {
  static constexpr int kInWord = 4;
  static constexpr float kFactor = 256;

  // XLA flushes subnormal numbers to zero, so every code is first read as a normal one. For a
  // subnormal code the true value is then `2 * normal - 2^-14`, and for any other that is greater.
  static Floats Decode(Words words, int n) {
    const Words top = words << (24 - 8 * n);
    const Floats normal = (Floats)(top >> 4 & 0x07f00000 | 0x38000000);
    const Floats subnormal = 2 * normal - 0x1p-14f;
    return (Floats)((Words)(subnormal < normal ? subnormal : normal) | top & 0x80000000);
  }
};

alignas(64) constexpr float kFp4[] = {0, 0.5,  1,  1.5,  2,  3,  4,  6,
                                      0, -0.5, -1, -1.5, -2, -3, -4, -6};
alignas(64) constexpr float kInt4[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

template <const float* kValues>
struct Nibble {
  static constexpr int kInWord = 8;
  static constexpr float kFactor = 1;

  static Floats Decode(Words words, int n) {
    const Words code = words >> 4 * n;
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)code, _mm512_load_ps(kValues));
#elif defined(__AVX2__)
    const Floats low = _mm256_permutevar8x32_ps(_mm256_load_ps(kValues), (__m256i)code);
    const Floats high = _mm256_permutevar8x32_ps(_mm256_load_ps(kValues + 8), (__m256i)code);
    return _mm256_blendv_ps(low, high, (__m256)(code << 28));
#else
    Floats values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = kValues[code[lane] & 15];
    return values;
#endif
  }
};

template <typename Code>
struct Decoding : arithmetic::Float32 {
  // The totals share the registers with the decoded values, of which 4-bit codes have more.
  static constexpr int kTokens = kRegisters / Code::kInWord;
  static constexpr int kSteps = arithmetic::kGroup / Code::kInWord;

  template <int kWidth = kTokens>
  static void Tile(const tiles::Reading& given, const Group* x, int64_t width, Floats (*sums)[2]) {
    if constexpr (kWidth > 1) {
      if (width < kWidth) return Tile<kWidth - 1>(given, x, width, sums);
    }
    tiles::Reading at = given;  // no store can change a copy, so it stays in registers
    Floats totals[kWidth][2] = {}, scales[2];
    for (int64_t step = 0, next_group = 0; step < at.groups * kSteps; ++step) {
      if (step * Code::kInWord == next_group) {
        for (int half : {0, 1}) {
          scales[half] = (at.scales + half * at.half_scales).Load() * Code::kFactor;
        }
        at.scales = at.scales + tiles::kPanel, next_group += at.group_size;
      }
      tiles::Prefetch(at.ahead, at.half_bytes);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Words words;
        std::memcpy(&words, at.weight + half * at.half_bytes, sizeof words);
#pragma GCC unroll 16
        for (int token = 0; token < kWidth; ++token) {
          const float* inputs = x[step / kSteps * kTokens + token].inputs;
          Floats sum = {};
#pragma GCC unroll 8
          for (int n = 0; n < Code::kInWord; ++n) {
            sum += Code::Decode(words, n) * inputs[step % kSteps * Code::kInWord + n];
          }
          totals[token][half] += sum * scales[half];
        }
      }
      at.weight += tiles::kStepBytes, at.ahead += at.pace;
    }
    std::memcpy(sums, totals, sizeof totals);
  }
};

}  // namespace codes
