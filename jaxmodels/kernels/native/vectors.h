// A register of floats, and how each stored type is widened into one.
// What depends on the instruction set is here, in integers.h, and at the end of tiles.h.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 6;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 3;  // half as many registers
#else
constexpr int LANES = 4, TILE_ROWS = 4;
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define ROLLED _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")

template <typename T, int N = LANES>
struct Vector {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
using Floats = Vector<float>::type;
using Ints = Vector<int32_t>::type;
using FourFloats = Vector<float, 4>::type;

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};  // E4M3
struct Exponent {
  uint8_t bits;
};  // E8M0: a power of two, with the bias that float32 has

template <typename V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

// No more than `count` floats, for the end of an array.
template <typename V>
INLINE void store_some(float* to, V value, int count) {
  if (count * sizeof(float) >= sizeof value) return store(to, value);
  memcpy(to, &value, count * sizeof(float));
}

INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Signed integers of 8 or 16 bits, in 32.
template <typename T>
INLINE Ints extend(const void* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1)
    return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from));
  else
    return (Ints)_mm512_cvtepi16_epi32(load<__m256i>(from));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 1)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((__m128i*)from));
  else
    return (Ints)_mm256_cvtepi16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<typename Vector<T>::type>(from), Ints);
#endif
}

// A finite float of `BITS` bits, which `extend` has loaded.
template <int BITS, int MANTISSA>
INLINE Floats small_float(Ints bits) {
  constexpr int BIAS = (1 << (BITS - MANTISSA - 2)) - 1;
  Ints size = bits & ((1 << (BITS - 1)) - 1);
  Floats normal = (Floats)((size << (23 - MANTISSA)) + ((127 - BIAS) << 23));
  Floats subnormal = to_floats(size) * (1.0f / (1 << (BIAS + MANTISSA - 1)));
  Floats value = size < (1 << MANTISSA) ? subnormal : normal;
  return bits < 0 ? -value : value;
}

INLINE Floats widen(const float* from) { return load<Floats>(from); }
INLINE Floats widen(const int8_t* from) { return to_floats(extend<int8_t>(from)); }
INLINE Floats widen(const Float8* from) { return small_float<8, 3>(extend<int8_t>(from)); }
INLINE Floats widen(const Bfloat16* from) { return (Floats)(extend<int16_t>(from) << 16); }
INLINE Floats widen(const Exponent* from) { return (Floats)((extend<int8_t>(from) & 255) << 23); }

INLINE Floats widen(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  Ints bits = extend<int16_t>(from);
  return (bits & 0x7C00) == 0x7C00 ? Floats{} + __builtin_nanf("") : small_float<16, 10>(bits);
#endif
}

struct alignas(4) Padded {
  char bytes[64];
};

__attribute__((noinline, cold)) inline Padded padded(const void* from, int bytes) {
  Padded copy = {};
  if (bytes > 0) memcpy(&copy, from, bytes);
  return copy;
}

// What `read` makes of `count` values and then zeros, for the end of an array.
template <int N, typename T, typename Read>
INLINE auto read_some(const T* from, int count, Read read) {
  return count >= N ? read(from) : read((const T*)padded(from, count * int(sizeof(T))).bytes);
}

template <typename T>
INLINE Floats widen(const T* from, int count) {
  return read_some<LANES>(from, count, [](const T* whole) { return widen(whole); });
}

// The entries of a table of 16 that the low four bits of each code choose.
INLINE Floats look_up(const float* table, Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load<Floats>(table));
#elif defined(__AVX2__)
  Floats low = _mm256_permutevar8x32_ps(load<Floats>(table), (__m256i)codes);
  Floats high = _mm256_permutevar8x32_ps(load<Floats>(table + 8), (__m256i)codes);
  return _mm256_blendv_ps(low, high, (Floats)(codes << 28));
#else
  Floats entries;
  for (int lane = 0; lane < LANES; lane++) entries[lane] = table[codes[lane] & 15];
  return entries;
#endif
}

// How a dot product reads its operands, `STEP` at a time, and adds their products to its sums.
template <typename Input>
struct Dot {
  static constexpr int STEP = LANES;
  template <typename T>
  static INLINE Floats read(const T* from) {
    return widen(from);
  }
  static INLINE Floats add(Floats sums, Floats a, Floats b) { return sums + a * b; }
};

INLINE Floats multiply_add(Floats sums, float x, Floats by) { return sums + x * by; }

#ifdef __AVX512BF16__
// Two neighbouring inputs, both of whose products one instruction adds to a sum.
struct Pair {
  Bfloat16 even, odd;
};

// The bits of a `Pair` in each lane.
INLINE Floats paired(Floats even, Floats odd) {
  constexpr Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
  return (Floats)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16), halves);
}

INLINE Floats multiply_add(Floats sums, Pair x, Floats pairs) {
  return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(load<int32_t>(&x)), (__m512bh)pairs);
}

template <>
struct Dot<Bfloat16> {
  static constexpr int STEP = 2 * LANES;
  static INLINE __m512bh read(const Bfloat16* from) { return load<__m512bh>(from); }
  static INLINE Floats add(Floats sums, __m512bh a, __m512bh b) {
    return _mm512_dpbf16_ps(sums, a, b);
  }
};
#endif

INLINE FourFloats fold(Floats x) {
#if defined(__AVX512F__)
  __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(__AVX2__)
  return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
#else
  return x;
#endif
}

INLINE float sum_of(Floats x) {
  FourFloats four = fold(x);
  return four[0] + four[1] + four[2] + four[3];
}

INLINE float largest(Floats x) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(x);
#else
  float top = x[0];
  UNROLLED for (int lane = 1; lane < LANES; lane++) top = std::max(top, x[lane]);
  return top;
#endif
}

// In each four lanes, the sums of a's two pairs and then those of b's.
INLINE Floats sums_of_pairs(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD);
#elif defined(__AVX2__)
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
#else
  return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
#endif
}

// The sum of each of four registers.
INLINE FourFloats totals(const Floats (&x)[4]) {
  return fold(sums_of_pairs(sums_of_pairs(x[0], x[1]), sums_of_pairs(x[2], x[3])));
}

// To about an ulp, for x up to 88. Below -87 it is zero, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
  Floats bounded = x < -87.0f ? Floats{} - 87.0f : x;
  Floats shifted = bounded * 1.44269504f + 0x1.8p23f;  // its low bits are the nearest power of two
  Floats power = shifted - 0x1.8p23f;
  Floats rest = bounded - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = Floats{} + 1.0f / 5040;
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * rest + term;
  return x < -87.0f ? Floats{} : series * (Floats)(((Ints)shifted + 127) << 23);
}

// cap * tanh(x / cap). A cap of 0 is none.
INLINE Floats capped(Floats x, float cap) {
  if (!cap) return x;
  Floats fall = exponential((x < 0 ? x : -x) * (2 / cap));
  return (x < 0 ? fall - 1 : 1 - fall) / (1 + fall) * cap;
}
