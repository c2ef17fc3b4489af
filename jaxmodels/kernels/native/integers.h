// One row times integer codes by x86's byte products, which spare widening each code.
// The row is rounded to digits of a byte. Three lose no more than float32's sums do, and two no
// more than rounding it to bfloat16 did.
#pragma once

#include "tiles.h"

#ifdef __AVX2__

// Bytes are shuffled within blocks of 16, so `restore_order` must transpose those blocks.
#ifdef __AVX512F__
#define SIMD(name) _mm512_##name
using Bytes = __m512i;

INLINE Floats permuted(Floats x, Ints order) { return _mm512_permutexvar_ps((Bytes)order, x); }

INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) {
  Floats even[] = {_mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[2], x[3], 0x88)};
  Floats odd[] = {_mm512_shuffle_f32x4(x[0], x[1], 0xDD), _mm512_shuffle_f32x4(x[2], x[3], 0xDD)};
  y[0] = _mm512_shuffle_f32x4(even[0], even[1], 0x88);
  y[1] = _mm512_shuffle_f32x4(odd[0], odd[1], 0x88);
  y[2] = _mm512_shuffle_f32x4(even[0], even[1], 0xDD);
  y[3] = _mm512_shuffle_f32x4(odd[0], odd[1], 0xDD);
}
#else
#define SIMD(name) _mm256_##name
using Bytes = __m256i;

INLINE Floats permuted(Floats x, Ints order) { return _mm256_permutevar8x32_ps(x, (Bytes)order); }

INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) {
  y[0] = _mm256_permute2f128_ps(x[0], x[1], 0x20);
  y[1] = _mm256_permute2f128_ps(x[2], x[3], 0x20);
  y[2] = _mm256_permute2f128_ps(x[0], x[1], 0x31);
  y[3] = _mm256_permute2f128_ps(x[2], x[3], 0x31);
}
#endif

// Each word of `sums` gains the products of its four unsigned codes with four signed digits.
#ifdef __AVX512VNNI__
constexpr int CODE_BITS = 8;  // the most for which the sums have room
INLINE Bytes add_products(Bytes sums, Bytes codes, Bytes digits) {
  return _mm512_dpbusd_epi32(sums, codes, digits);
}
INLINE Ints word_sums(Bytes sums) { return (Ints)sums; }
#else
constexpr int CODE_BITS = 4;  // Each half of a word has its own sum, of up to 16 products.
INLINE Bytes add_products(Bytes sums, Bytes codes, Bytes digits) {
  return SIMD(add_epi16)(sums, SIMD(maddubs_epi16)(codes, digits));
}
INLINE Ints word_sums(Bytes sums) { return (Ints)SIMD(madd_epi16)(sums, SIMD(set1_epi16)(1)); }
#endif

// The inputs of up to 16 rows of codes, of which `PER_BYTE` share a byte.
template <int PER_BYTE, int DIGITS>
class IntegerInputs {
  // Where there is room, a byte's high code stays in place, and counts 16 times as much.
  static constexpr float HIGH_WORTH = CODE_BITS == 8 ? 16 : 1;
  int32_t digits[4 * PER_BYTE][4];  // for each four inputs, a word for each digit
  int words;
  float unit, bias;  // The bias is what making the codes unsigned adds to their product.

 public:
  static constexpr bool HAS_ROOM = 8 / PER_BYTE <= CODE_BITS;

  INLINE IntegerInputs(const float* x, int size) : words(size / 4) {
    Floats sizes = Floats{} + 1e-30f, sum = {};
    for (int at = 0; at < size; at += LANES)
      sizes = SIMD(max_ps)(sizes, SIMD(max_ps)(widen(x + at), -widen(x + at)));
    unit = largest(sizes) / (1 << (8 * DIGITS - 2));
    // A word multiplies four bytes' low halves, or their high ones.
    constexpr int BY_HALVES[] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    Ints order = load<Ints>(BY_HALVES);
    Floats worth = order & (PER_BYTE - 1) ? Floats{} + HIGH_WORTH : Floats{} + 1;
    Ints by_digit;  // transposes each four words' bytes
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
      by_digit[lane] = 0x0C080400 + lane % 4 * 0x01010101;
    }
    for (int at = 0; at < size; at += LANES) {
      Floats inputs = PER_BYTE == 2 ? permuted(widen(x + at), order) : widen(x + at);
      Ints whole = (Ints)SIMD(cvtps_epi32)(inputs * (1 / unit) * (1 / worth));
      sum += to_floats(whole) * worth + inputs * 0;  // the last term passes any NaN on
      Ints signed_digits = (whole + 0x8080) ^ 0x8080;
      store(digits[at / 4], SIMD(shuffle_epi8)((Bytes)signed_digits, (Bytes)by_digit));
    }
    bias = sum_of(sum) * (PER_BYTE == 2 ? 8 : 128);
  }

  // These times a panel's width of codes. Their rows are `stride` apart.
  template <typename Prefetch>
  INLINE void times(const int8_t* codes, size_t stride, Prefetch& prefetch,
                    Floats (&products)[4]) const {
    Bytes sums[4][DIGITS] = {};
    for (auto* run = digits; run < digits + words; run += 4) {
      UNROLLED for (int word = 0; word < 4; word += PER_BYTE, codes += 4 * stride) {
        Bytes rows[4], fours[4];
        UNROLLED for (int i = 0; i < 4; i++) {
          rows[i] = load<Bytes>(codes + i * stride);
          prefetch();
        }
        interleave(rows, fours);
        UNROLLED for (int half = 0; half < PER_BYTE; half++) {
          UNROLLED for (int i = 0; i < 4; i++) {
            Bytes four_codes = unsigned_codes(fours[i], half);
            UNROLLED for (int digit = 0; digit < DIGITS; digit++) {
              Bytes four_digits = SIMD(set1_epi32)(run[word + half][digit]);
              sums[i][digit] = add_products(sums[i][digit], four_codes, four_digits);
            }
          }
        }
      }
    }
    Floats shuffled[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats high = Floats{} - bias;
      if constexpr (DIGITS == 3)
        high = SIMD(fmadd_ps)(to_floats(word_sums(sums[i][2])), Floats{} + 65536, high);
      Ints low = (word_sums(sums[i][1]) << 8) + word_sums(sums[i][0]);
      shuffled[i] = (high + to_floats(low)) * unit;
    }
    restore_order(shuffled, products);
  }

 private:
  static INLINE Bytes unsigned_codes(Bytes bytes, int half) {
    auto splat = [](char byte) { return SIMD(set1_epi8)(byte); };
    if (HIGH_WORTH == 1) return (Bytes)((Ints)(bytes ^ splat(0x88)) >> 4 * half) & splat(0x0F);
    int mask = PER_BYTE == 1 ? 0xFF : 0x0F << 4 * half, sign = mask & ~(mask >> 1);
    return (bytes & splat(mask)) ^ splat(sign);
  }

  // Each word then has one output's codes from the four rows.
  static INLINE void interleave(const Bytes (&rows)[4], Bytes (&fours)[4]) {
    Bytes low[] = {SIMD(unpacklo_epi8)(rows[0], rows[1]), SIMD(unpacklo_epi8)(rows[2], rows[3])};
    Bytes high[] = {SIMD(unpackhi_epi8)(rows[0], rows[1]), SIMD(unpackhi_epi8)(rows[2], rows[3])};
    fours[0] = SIMD(unpacklo_epi16)(low[0], low[1]);
    fours[1] = SIMD(unpackhi_epi16)(low[0], low[1]);
    fours[2] = SIMD(unpacklo_epi16)(high[0], high[1]);
    fours[3] = SIMD(unpackhi_epi16)(high[0], high[1]);
  }
};

#endif
