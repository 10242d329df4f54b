// The kinds of arithmetic that a packed matmul can have.
//
// A lane of weights is a 32-bit word of neighbouring inputs of one output. Each kind has
//   Group    kGroup inputs of one token, in the form that it multiplies
//   Start    the sum before a group's first step
//   Add      one step: a vector of words, times the group's inputs for that word
//   Finish   a group's sum, in float32
#pragma once

#include "arrays.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace arithmetic {

constexpr int kGroup = 64, kVectors = kGroup / kLanes;

// A bfloat16 weight is widened in a register, which is exact.
struct Float32 {
  static constexpr int kSteps = kGroup / 2;

  struct Group {
    float inputs[kGroup];
    void Set(const Floats (&x)[kVectors]) { std::memcpy(inputs, x, sizeof x); }
  };

  static Floats Start(const Group&) { return Floats{}; }
  static Floats Add(Floats sum, Words weights, const Group& x, int step) {
    sum += (Floats)(weights << 16) * x.inputs[2 * step];
    return sum + (Floats)(weights & 0xffff0000u) * x.inputs[2 * step + 1];
  }
  static Floats Finish(Floats sum, const Group&) { return sum; }
};

struct Float32Weights : Float32 {
  static constexpr int kSteps = kGroup;

  static Floats Add(Floats sum, Words weights, const Group& x, int step) {
    return sum + (Floats)weights * x.inputs[step];
  }
};

#if defined(__AVX512BF16__)
struct Bfloat16 {
  static constexpr int kSteps = kGroup / 2;

  struct Group {
    uint32_t words[kSteps];
    void Set(const Floats (&x)[kVectors]) {
      for (int n = 0; n < kVectors; ++n) {
        const HalfWords halves = __builtin_convertvector((Words)x[n] >> 16, HalfWords);
        std::memcpy(words + n * kLanes / 2, &halves, sizeof halves);
      }
    }
  };

  static Floats Start(const Group&) { return Floats{}; }
  static Floats Add(Floats sum, Words weights, const Group& x, int step) {
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)(Words{} + x.words[step]));
  }
  static Floats Finish(Floats sum, const Group&) { return sum; }
};
#else
using Bfloat16 = Float32;
#endif

// Adds the products of four signed bytes to each lane. VNNI takes one side unsigned, so there each
// weight counts as kExcess more than it is.
#if defined(__AVX512VNNI__)
constexpr int kExcess = 128;
inline Ints Dot(Ints sum, Words weights, Words x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)(weights ^ 0x80808080u), (__m512i)x);
}
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
constexpr int kExcess = 128;
inline Ints Dot(Ints sum, Words weights, Words x) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)(weights ^ 0x80808080u), (__m256i)x);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
// The weights' signs are moved to the inputs. No input is -128, so a pair's sum fits in 16 bits.
constexpr int kExcess = 0;
inline Ints Dot(Ints sum, Words weights, Words x) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                             _mm256_sign_epi8((__m256i)x, (__m256i)weights));
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kExcess = 0;
inline Ints Dot(Ints sum, Words weights, Words x) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)x);
}
#else
constexpr int kExcess = 0;
inline Ints Dot(Ints sum, Words weights, Words x) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
  const Shorts even = (Shorts)(weights << 8) >> 8, odd = (Shorts)weights >> 8;
  const Shorts even_x = (Shorts)(x << 8) >> 8, odd_x = (Shorts)x >> 8;
#if defined(__AVX512BW__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)even, (__m512i)even_x) +
         (Ints)_mm512_madd_epi16((__m512i)odd, (__m512i)odd_x);
#else
  const Words pairs = (Words)(even * even_x + odd * odd_x);  // no input is -128, so they fit
  return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}
#endif

// Each group of a token's inputs has a scale of its own, so an outlier coarsens only that group.
struct Int8 {
  static constexpr int kSteps = kGroup / 4;

  struct Group {
    uint32_t words[kSteps];
    float scale;
    int32_t correction;

    void Set(const Floats (&x)[kVectors]) {
      // Magnitudes are compared as integers, so that a NaN wins and reaches the result.
      Ints peaks = (Ints)(Floats{} + 1e-30f), sums = {};
      for (Floats some : x) peaks = Larger(peaks, (Ints)some & 0x7fffffff);
      const Floats scales = (Floats)(Ints{} + Reduce(peaks, Larger)) * (1.0f / 127);
      for (int n = 0; n < kVectors; ++n) {
        const Ints levels = (Ints)((Words)(x[n] / scales + kRound) << 24) >> 24;
        const Bytes bytes = __builtin_convertvector(levels, Bytes);
        std::memcpy(words + n * kLanes / 4, &bytes, sizeof bytes);
        sums += levels;
      }
      scale = scales[0];
      correction = -kExcess * Total(sums);
    }
  };

  static Ints Start(const Group& x) { return Ints{} + x.correction; }
  static Ints Add(Ints sum, Words weights, const Group& x, int step) {
    return Dot(sum, weights, Words{} + x.words[step]);
  }
  static Floats Finish(Ints sum, const Group& x) {
    return __builtin_convertvector(sum, Floats) * x.scale;
  }
};

}  // namespace arithmetic
