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

INLINE void sum_four(float *sums, const floats *x) {
    floats first = _mm256_unpacklo_ps(x[0], x[1]) + _mm256_unpackhi_ps(x[0], x[1]);
    floats second = _mm256_unpacklo_ps(x[2], x[3]) + _mm256_unpackhi_ps(x[2], x[3]);
    floats both = _mm256_shuffle_ps(first, second, 0x44) + _mm256_shuffle_ps(first, second, 0xEE);
    _mm_storeu_ps(sums, _mm256_castps256_ps128(both) + _mm256_extractf128_ps(both, 1));
}

// Bytes are multiplied in pairs, whose sum saturates at 16 bits. With 8-bit weights it cannot if two neighbouring
// inputs together stay within a byte. With 4-bit weights a whole block's sums fit 16 bits.
INLINE floats magnitudes(int format, floats x) {
    return format == INT8 ? larger(absolute(x), absolute(x + _mm256_permute_ps(x, 0xB1))) : absolute(x);
}

INLINE int inputs_per_word(int format) { return format >= INT8 ? 4 : 1; }
INLINE int tile_rows(int format) { return format >= INT8 ? 5 : 6; }
INLINE uint32_t opening(int format, int32_t value) { return format == INT4 ? (uint16_t)value : (uint32_t)value; }

// A tile takes all 16 registers. Given intrinsics, GCC moves its sums about and spills them, which costs a third.
INLINE void multiply_add(int format, Sum *sum, words weights, const uint32_t *inputs) {
    words product, x = splat_word(*inputs);
    if (format == INT4)
        __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+x"(sum->whole), "=&x"(product) : "x"(weights), "x"(x));
    else if (format == INT8)
        __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                : "+x"(sum->whole), "=&x"(product)
                : "x"(weights), "x"(x), "x"(splat_word(0x00010001)));
    else
        __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum->real) : "x"(weights), "x"(x));
}

INLINE floats closing(int format, Sum sum) {
    __m256i whole = (__m256i)sum.whole;
    return _mm256_cvtepi32_ps(format == INT4 ? _mm256_madd_epi16(whole, _mm256_set1_epi16(1)) : whole);
}
