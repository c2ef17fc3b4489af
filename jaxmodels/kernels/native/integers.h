// One row times integer codes by AVX-512's byte products, which spare widening each code.
// The row is rounded to digits of a byte. Three lose no more than float32's sums do, and two no
// more than rounding it to bfloat16 did.
#pragma once

#include "tiles.h"

#ifdef __AVX512VNNI__

// The inputs of up to 16 rows of codes, of which `PER_BYTE` share a byte.
template <int PER_BYTE, int DIGITS>
class IntegerInputs {
  struct Sixteen {
    int32_t digits[DIGITS][4];  // of four inputs in each word
    float bias;                 // what making the codes unsigned adds to their product
  };
  Sixteen runs[PER_BYTE];
  int count;
  float unit;

 public:
  INLINE IntegerInputs(const float* x, int size) : count(size / 16) {
    Floats sizes = Floats{} + 1e-30f;
    for (int at = 0; at < size; at += 16)
      sizes = _mm512_max_ps(sizes, _mm512_abs_ps(widen(x + at)));
    unit = _mm512_reduce_max_ps(sizes) / (1 << (8 * DIGITS - 2));
    // A word multiplies four bytes' low halves, or their high ones, which count 16 times as much.
    constexpr Ints by_halves = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    for (int at = 0; at < size; at += 16) {
      Floats scaled = widen(x + at) * (1 / unit), offsets = Floats{} + 128;
      if (PER_BYTE == 2) {
        scaled = _mm512_permutexvar_ps((__m512i)by_halves, scaled);
        scaled = by_halves & 1 ? scaled / 16 : scaled,
        offsets = by_halves & 1 ? offsets : offsets / 16;
      }
      scaled = _mm512_roundscale_ps(scaled, _MM_FROUND_TO_NEAREST_INT);
      Ints bytes =
          (__builtin_convertvector(scaled, Ints) + 0x8080) ^ 0x8080;  // each of them signed
      for (int digit = 0; digit < DIGITS; digit++)
        store(runs[at / 16].digits[digit], _mm512_cvtepi32_epi8((__m512i)(bytes >> 8 * digit)));
      runs[at / 16].bias = _mm512_reduce_add_ps(scaled * offsets);  // it also passes any NaN on
    }
  }

  // These times 64 outputs' codes. Their rows are `stride` apart.
  template <typename Prefetch>
  INLINE void times(const int8_t* codes, size_t stride, Prefetch& prefetch,
                    Floats (&products)[4]) const {
    __m512i sums[4][DIGITS] = {};
    float bias = 0;
    for (const Sixteen* run = runs; run < runs + count; bias += run++->bias) {
      UNROLLED for (int word = 0; word < 4; word += PER_BYTE, codes += 4 * stride) {
        __m512i rows[4], fours[4];
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = load<__m512i>(codes + i * stride),
                                             prefetch();
        interleave(rows, fours);
        UNROLLED for (int half = 0; half < PER_BYTE; half++) {
          int mask = PER_BYTE == 1 ? 0xFF : 0x0F << 4 * half, sign = mask & ~(mask >> 1);
          UNROLLED for (int i = 0; i < 4; i++) {
            __m512i own = (fours[i] & _mm512_set1_epi8(mask)) ^ _mm512_set1_epi8(sign);
            UNROLLED for (int digit = 0; digit < DIGITS; digit++) sums[i][digit] =
                _mm512_dpbusd_epi32(sums[i][digit], own,
                                    _mm512_set1_epi32(run->digits[digit][word + half]));
          }
        }
      }
    }
    Floats found[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats high = Floats{} - bias;
      if constexpr (DIGITS == 3)
        high = _mm512_fmadd_ps(to_floats((Ints)sums[i][2]), Floats{} + 65536, high);
      found[i] = (high + to_floats(((Ints)sums[i][1] << 8) + (Ints)sums[i][0])) * unit;
    }
    restore_order(found, products);
  }

 private:
  // Each word then has one output's codes from the four rows.
  static INLINE void interleave(const __m512i (&rows)[4], __m512i (&fours)[4]) {
    __m512i low[] = {_mm512_unpacklo_epi8(rows[0], rows[1]),
                     _mm512_unpacklo_epi8(rows[2], rows[3])};
    __m512i high[] = {_mm512_unpackhi_epi8(rows[0], rows[1]),
                      _mm512_unpackhi_epi8(rows[2], rows[3])};
    fours[0] = _mm512_unpacklo_epi16(low[0], low[1]),
    fours[1] = _mm512_unpackhi_epi16(low[0], low[1]);
    fours[2] = _mm512_unpacklo_epi16(high[0], high[1]),
    fours[3] = _mm512_unpackhi_epi16(high[0], high[1]);
  }

  // Interleaving works within quarters of a register, which leaves those transposed.
  static INLINE void restore_order(const Floats (&x)[4], Floats (&y)[4]) {
    Floats even[] = {_mm512_shuffle_f32x4(x[0], x[1], 0x88),
                     _mm512_shuffle_f32x4(x[2], x[3], 0x88)};
    Floats odd[] = {_mm512_shuffle_f32x4(x[0], x[1], 0xDD), _mm512_shuffle_f32x4(x[2], x[3], 0xDD)};
    y[0] = _mm512_shuffle_f32x4(even[0], even[1], 0x88),
    y[1] = _mm512_shuffle_f32x4(odd[0], odd[1], 0x88);
    y[2] = _mm512_shuffle_f32x4(even[0], even[1], 0xDD),
    y[3] = _mm512_shuffle_f32x4(odd[0], odd[1], 0xDD);
  }
};

#endif
