// AVX2 with FMA and F16C: 16 registers of 8 lanes. `portable.h` explains each function.
#include <immintrin.h>

INLINE words widen(const char *at) { return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)at)); }
INLINE floats from_float16(const char *at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)at)); }
INLINE void to_float16(char *at, floats x) { _mm_storeu_si128((__m128i *)at, _mm256_cvtps_ph(x, 0)); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE bool any(ints mask) { return _mm256_movemask_ps((__m256)mask); }

INLINE __m128i low_halves(ints x) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}

INLINE void narrow_to_16(char *at, ints x) { _mm_storeu_si128((__m128i *)at, low_halves(x)); }
INLINE void narrow_to_8(char *at, ints x) {
    _mm_storel_epi64((__m128i *)at, _mm_packs_epi16(low_halves(x), low_halves(x)));
}

INLINE floats from_fp8(const char *at) {
    __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)at)), 7);
    return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x4000));
}

// The table has no room for signs. They come with the whole code, whose other bits the table cancels, to save a mask.
INLINE floats from_fp4(words codes) {
    words table = (words)(floats){0, .5, 1, 1.5, 2, 3, 4, 6} ^ (words) { 0, 1, 2, 3, 4, 5, 6, 7 } << 28;
    return (floats)((words)_mm256_permutevar8x32_ps((floats)table, (__m256i)codes) ^ codes << 28);
}

INLINE void sum_four(float *sums, const floats *x) {
    floats first = _mm256_unpacklo_ps(x[0], x[1]) + _mm256_unpackhi_ps(x[0], x[1]);
    floats second = _mm256_unpacklo_ps(x[2], x[3]) + _mm256_unpackhi_ps(x[2], x[3]);
    floats both = _mm256_shuffle_ps(first, second, 0x44) + _mm256_shuffle_ps(first, second, 0xEE);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1));
}

// Bytes are multiplied in pairs, and a block's pairs are summed in the two 16-bit halves of a lane, which take turns.
// This sums the lanes whose inputs go to the low half into lane 0, and the others into lane 2.
INLINE floats by_halves(floats x) {
    x += _mm256_permute_ps(x, 0xB1);
    return x + _mm256_permute2f128_ps(x, x, 1);
}

// With 4-bit weights every sum fits. With 8-bit weights a pair saturates unless its two inputs together stay within a
// byte. A half may wrap on the way, and ends right if its 16 inputs' magnitudes come to 255, of which rounding adds 8.
INLINE floats magnitudes(int format, floats x, floats sizes) {
    floats pairs = absolute(x + _mm256_permute_ps(x, 0xB1)), halves = by_halves(sizes) * (127.f / (255 - 8));
    return format == INT8 ? larger(absolute(x), larger(pairs, halves)) : absolute(x);
}

INLINE int inputs_per_word(int format) { return format >= INT8 ? 4 : 1; }
INLINE int tile_rows(int format) { return 6; }

INLINE uint32_t opening(floats values, float sum) {
    words halves = (words)_mm256_cvtps_epi32(by_halves(values));
    return (uint16_t)halves[0] | halves[2] << 16;
}

// A tile takes all 16 registers. Given intrinsics, GCC moves its sums about and spills them, which costs a third.
INLINE void multiply_add(int format, Sum *sum, words weights, const uint32_t *inputs) {
    words product, x = splat_word(*inputs);
    if (format >= INT8)
        __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum->whole), "=&x"(product) : "x"(weights), "x"(x));
    else
        __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum->real) : "x"(weights), "x"(x));
}

INLINE floats closing(Sum sum) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum.whole, _mm256_set1_epi16(1)));
}
