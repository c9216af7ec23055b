// AVX-512 with VNNI, and with DOT_BF16 its bfloat16 products: 32 registers of 16 lanes. `portable.h` explains each
// function.
#include <immintrin.h>

INLINE words widen(const char *at) { return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)at)); }
INLINE floats from_float16(const char *at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)at)); }
INLINE void to_float16(char *at, floats x) { _mm256_storeu_si256((__m256i *)at, _mm512_cvtps_ph(x, 0)); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE bool any(ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE void narrow_to_16(char *at, ints x) { _mm256_storeu_si256((__m256i *)at, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE void narrow_to_8(char *at, ints x) { _mm_storeu_si128((__m128i *)at, _mm512_cvtepi32_epi8((__m512i)x)); }

INLINE floats from_fp8(const char *at) {
    __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)at)), 7);
    return _mm512_cvtph_ps(moved & _mm256_set1_epi16(~0x4000));
}

INLINE floats from_fp4(words codes) {
    return _mm512_permutexvar_ps((__m512i)codes,
                                 (floats){0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6});
}

INLINE void sum_four(float *sums, const floats *x) {
    floats first = _mm512_unpacklo_ps(x[0], x[1]) + _mm512_unpackhi_ps(x[0], x[1]);
    floats second = _mm512_unpacklo_ps(x[2], x[3]) + _mm512_unpackhi_ps(x[2], x[3]);
    floats both = _mm512_shuffle_ps(first, second, 0x44) + _mm512_shuffle_ps(first, second, 0xEE);
    __m256 half = _mm512_castps512_ps256(both) + _mm512_extractf32x8_ps(both, 1);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

INLINE floats magnitudes(int format, floats x, floats sizes) { return absolute(x); }
INLINE int inputs_per_word(int format) { return format >= INT8 ? 4 : format == BFLOAT16 && DOT_BF16 ? 2 : 1; }
INLINE int tile_rows(int format) { return format >= INT8 ? 6 : 8; }
INLINE uint32_t opening(floats values, float sum) { return (int32_t)sum; }

INLINE void multiply_add(int format, Sum *sum, words weights, const uint32_t *inputs) {
    words x = splat_word(*inputs);
    if (format >= INT8) sum->whole = (words)_mm512_dpbusd_epi32((__m512i)sum->whole, (__m512i)weights, (__m512i)x);
#if DOT_BF16
    else if (format == BFLOAT16)
        sum->real = _mm512_dpbf16_ps(sum->real, (__m512bh)weights, (__m512bh)x);
#endif
    else
        sum->real += (floats)weights * *(const float *)inputs;
}

INLINE floats closing(Sum sum) { return __builtin_convertvector((ints)sum.whole, floats); }
