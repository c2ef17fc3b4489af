// The byte products of x86 and ARM, each of which adds four codes times four inputs to a word.
#pragma once

#include "vectors.h"
#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

// Of 16 inputs, those whose codes are the low halves of four bytes, and then the high halves.
constexpr uint8_t BY_HALVES[] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};

#ifdef __AVX2__

// x86 interleaves bytes within blocks of 16, which leaves four registers' outputs shuffled.
#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
using Bytes = __m512i;

INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) {
  Floats even[] = {_mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[2], x[3], 0x88)};
  Floats odd[] = {_mm512_shuffle_f32x4(x[0], x[1], 0xDD), _mm512_shuffle_f32x4(x[2], x[3], 0xDD)};
  y[0] = _mm512_shuffle_f32x4(even[0], even[1], 0x88);
  y[1] = _mm512_shuffle_f32x4(odd[0], odd[1], 0x88);
  y[2] = _mm512_shuffle_f32x4(even[0], even[1], 0xDD);
  y[3] = _mm512_shuffle_f32x4(odd[0], odd[1], 0xDD);
}

INLINE void shuffle_order(const Floats (&x)[4], Floats (&y)[4]) { restore_order(x, y); }

INLINE Bytes with_signs_of(Bytes x, Bytes signs) {
  return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), Bytes{}, x);
}

INLINE void store_bytes(int8_t* to, Ints x) { store(to, _mm512_cvtepi32_epi8((Bytes)x)); }
#else
#define SIMD(name) _mm256_##name
using Bytes = __m256i;

INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) {
  y[0] = _mm256_permute2f128_ps(x[0], x[1], 0x20);
  y[1] = _mm256_permute2f128_ps(x[2], x[3], 0x20);
  y[2] = _mm256_permute2f128_ps(x[0], x[1], 0x31);
  y[3] = _mm256_permute2f128_ps(x[2], x[3], 0x31);
}

INLINE void shuffle_order(const Floats (&x)[4], Floats (&y)[4]) {
  y[0] = _mm256_permute2f128_ps(x[0], x[2], 0x20);
  y[1] = _mm256_permute2f128_ps(x[0], x[2], 0x31);
  y[2] = _mm256_permute2f128_ps(x[1], x[3], 0x20);
  y[3] = _mm256_permute2f128_ps(x[1], x[3], 0x31);
}

INLINE Bytes with_signs_of(Bytes x, Bytes signs) { return _mm256_sign_epi8(x, signs); }

INLINE void store_bytes(int8_t* to, Ints x) {
  __m128i low = _mm256_castsi256_si128((Bytes)x), high = _mm256_extracti128_si256((Bytes)x, 1);
  __m128i halves = _mm_packs_epi32(low, high);
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(halves, halves));
}
#endif

INLINE void order_by_halves(int8_t* inputs) {
  store(inputs, _mm_shuffle_epi8(load<__m128i>(inputs), load<__m128i>(BY_HALVES)));
}

// Each word then has one output's codes from the four rows.
INLINE void interleave(const Bytes (&rows)[4], Bytes (&fours)[4]) {
  Bytes low[] = {SIMD(unpacklo_epi8)(rows[0], rows[1]), SIMD(unpacklo_epi8)(rows[2], rows[3])};
  Bytes high[] = {SIMD(unpackhi_epi8)(rows[0], rows[1]), SIMD(unpackhi_epi8)(rows[2], rows[3])};
  fours[0] = SIMD(unpacklo_epi16)(low[0], low[1]);
  fours[1] = SIMD(unpackhi_epi16)(low[0], low[1]);
  fours[2] = SIMD(unpacklo_epi16)(high[0], high[1]);
  fours[3] = SIMD(unpackhi_epi16)(high[0], high[1]);
}

// x86 multiplies unsigned bytes by signed ones, so `OFFSET` is added to each code. Sums `start` at
// what takes that away again, for inputs with that sum.
template <int BITS>
struct ByteProduct {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
  static constexpr int OFFSET = 1 << (BITS - 1);

  static INLINE Bytes add(Bytes sums, Bytes codes, int32_t inputs) {
    // With the intrinsics, GCC 12 copies each sum to another register and back.
#ifdef __AVX512VNNI__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(SIMD(set1_epi32)(inputs)));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(SIMD(set1_epi32)(inputs)));
#endif
    return sums;
  }
  static INLINE Bytes start(int level_sum) { return SIMD(set1_epi32)(-OFFSET * level_sum); }
  static INLINE Ints total(Bytes sums) { return (Ints)sums; }
#else
  // Products come in sums of two, in 16 bits. Those have room for a block's 4-bit codes. An 8-bit
  // code fits only once its sign has been moved to the input.
  static constexpr int OFFSET = BITS == 4 ? 8 : 0;

  static INLINE Bytes add(Bytes sums, Bytes codes, int32_t inputs) {
    Bytes x = SIMD(set1_epi32)(inputs);
    if (BITS == 4) {
      // With the intrinsic, GCC 12 puts off adding until the products no longer fit in registers.
      asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(SIMD(maddubs_epi16)(codes, x)));
      return sums;
    }
    Bytes twos = SIMD(maddubs_epi16)(SIMD(abs_epi8)(codes), with_signs_of(x, codes));
    return SIMD(add_epi32)(sums, in_words(twos));
  }
  static INLINE Ints total(Bytes sums) { return (Ints)(BITS == 4 ? in_words(sums) : sums); }
  static INLINE Bytes start(int level_sum) {
    return SIMD(set1_epi32)(uint16_t(-OFFSET * level_sum));
  }
  static INLINE Bytes in_words(Bytes twos) { return SIMD(madd_epi16)(twos, SIMD(set1_epi16)(1)); }
#endif

  // The codes that are in this half of each byte, or in all of it.
  static INLINE Bytes codes(Bytes stored, int half) {
    if (BITS == 8) return stored ^ SIMD(set1_epi8)(char(OFFSET));
    return ((Bytes)((Ints)stored >> 4 * half) & SIMD(set1_epi8)(15)) ^ SIMD(set1_epi8)(OFFSET);
  }
};

#else

using Bytes = int8x16_t;

INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) { std::copy_n(x, 4, y); }
INLINE void shuffle_order(const Floats (&x)[4], Floats (&y)[4]) { std::copy_n(x, 4, y); }

INLINE void store_bytes(int8_t* to, Ints x) {
  store(to, __builtin_convertvector(x, Vector<int8_t>::type));
}

INLINE void order_by_halves(int8_t* inputs) {
  vst1q_s8(inputs, vqtbl1q_s8(vld1q_s8(inputs), vld1q_u8(BY_HALVES)));
}

INLINE void interleave(const Bytes (&rows)[4], Bytes (&fours)[4]) {
  int8x16x2_t first = vzipq_s8(rows[0], rows[1]), second = vzipq_s8(rows[2], rows[3]);
  UNROLLED for (int i = 0; i < 2; i++) {
    int16x8x2_t words = vzipq_s16((int16x8_t)first.val[i], (int16x8_t)second.val[i]);
    fours[2 * i] = (Bytes)words.val[0];
    fours[2 * i + 1] = (Bytes)words.val[1];
  }
}

template <int BITS>
struct ByteProduct {
  static INLINE Bytes start(int) { return Bytes{}; }
  static INLINE Bytes add(Bytes sums, Bytes codes, int32_t inputs) {
    return (Bytes)vdotq_s32((int32x4_t)sums, codes, (Bytes)vdupq_n_s32(inputs));
  }
  static INLINE Ints total(Bytes sums) { return (Ints)sums; }
  static INLINE Bytes codes(Bytes stored, int half) {
    return BITS == 8 ? stored : vshrq_n_s8(half ? stored : vshlq_n_s8(stored, 4), 4);
  }
};

#endif
