// Vectors of fp32, as wide as the CPU's registers.
#pragma once

#include <immintrin.h>

#include <cstdint>

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
constexpr int CACHE_LINE = 64;  // bytes

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t Half;  // the bits of an fp16 value

inline Vector load(const float* values) { return *reinterpret_cast<const Vector*>(values); }

inline Vector load(const Half* values) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(values)));
#else
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values)));
#endif
}

inline void store(float* values, Vector vector) { *reinterpret_cast<Vector*>(values) = vector; }

inline Vector filled(float value) { return value - Vector{}; }

// The sums of neighbouring lanes: those of `first`, and then those of `second`.
inline Vector sum_pairs(Vector first, Vector second) {
#ifdef __AVX512F__
  const Integers even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(first, (__m512i)even, second) +
         _mm512_permutex2var_ps(first, (__m512i)(even + 1), second);
#else
  return (Vector)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(first, second), 0b11011000);
#endif
}

// Lane i of the result is the sum of vector i. The LANES vectors are overwritten.
inline Vector sum_each(Vector* vectors) {
#pragma GCC unroll 4
  for (int count = LANES / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) vectors[i] = sum_pairs(vectors[2 * i], vectors[2 * i + 1]);
  }
  return vectors[0];
}

// Exactly 0 far below zero, so that no denormal slows the arithmetic that follows.
inline Vector exponential(Vector x) {
  constexpr float LIMIT = 60;
  const Integers vanishes = x < -LIMIT;
  x = vanishes ? filled(-LIMIT) : x;
  x = x > LIMIT ? filled(LIMIT) : x;

  // e^x = 2^n e^r, with |r| at most half of ln 2. That has two parts, so that r is exact.
  const Integers n = __builtin_convertvector(x * 1.44269504f + 127.5f, Integers) - 127;
  const Vector whole = __builtin_convertvector(n, Vector);
  const Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Vector series = filled(1);
  for (int order = 7; order > 0; --order) series = 1 + series * (r * (1.0f / order));
  return vanishes ? Vector{} : series * (Vector)((n + 127) << 23);
}

// Memory that a thread keeps from call to call. It only grows.
class Scratch {
 public:
  ~Scratch() { _mm_free(memory); }

  float* floats(int64_t count) {
    if (count > capacity) {
      _mm_free(memory);
      capacity = 2 * count;
      memory = static_cast<float*>(_mm_malloc(capacity * sizeof(float), CACHE_LINE));
    }
    return memory;
  }

 private:
  float* memory = nullptr;
  int64_t capacity = 0;
};
