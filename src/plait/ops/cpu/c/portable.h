// What an instruction set supplies, in C that compilers turn into any CPU's vectors of 4 lanes, such as Arm's NEON.

typedef uint16_t shorts __attribute__((vector_size(2 * LANES), aligned(1)));
typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1)));

INLINE words widen(const char *at) { return __builtin_convertvector(*(const shorts *)at, words); }
INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE bool any(ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Each lane must fit the narrower signed type.
INLINE void narrow_to_16(char *at, ints x) { *(shorts *)at = __builtin_convertvector(x, shorts); }
INLINE void narrow_to_8(char *at, ints x) { *(bytes *)at = __builtin_convertvector(x, bytes); }

#ifdef __aarch64__
#include <arm_neon.h>
INLINE floats from_float16(const char *at) { return vcvt_f32_f16(vld1_f16((const float16_t *)at)); }
INLINE void to_float16(char *at, floats x) { vst1_f16((float16_t *)at, vcvt_f16_f32(x)); }
#else  // where many compilers lack _Float16
enum { BIASES = (127 - 15) << 23 };  // between the two types' exponents

INLINE floats from_float16(const char *at) {
    words bits = widen(at), size = bits & 0x7FFF, moved = (size << 13) + BIASES;
    floats tiny = __builtin_convertvector((ints)size, floats) * 0x1p-24f;
    floats x = choose(size < 0x400, tiny, choose(size < 0x7C00, (floats)moved, (floats)(moved + BIASES)));
    return (floats)((words)x | (bits ^ size) << 16);
}

// Ties go to even. Adding 0.5 rounds a subnormal result, and leaves it in the low bits.
INLINE void to_float16(char *at, floats x) {
    floats size = absolute(x), beyond = (floats)(0x7C00 | (0x200 & (x != x)));
    words usual = ((words)size - BIASES + 0xFFF + ((words)size >> 13 & 1)) >> 13;
    words tiny = (words)(size + 0.5f) - (words)splat(0.5f);
    floats bits = choose(size < 0x1p-14f, (floats)tiny, choose(size < 0x1p16f, (floats)usual, beyond));
    narrow_to_16(at, (ints)bits | ((ints)x >> 31 & -0x8000));
}
#endif

// E4M3 numbers over FP8_SHORTFALL. They pass through float16, whose subnormals cost nothing. NaN reads as 480.
INLINE floats from_fp8(const char *at) {
    shorts moved = __builtin_convertvector(*(const bytes *)at, shorts) << 7 & 0xBFFF;
    return from_float16((const char *)&moved);
}

// The E2M1 numbers in the lanes' lowest four bits.
INLINE floats from_fp4(words codes) {
    ints size = (ints)codes & 7, bits = (2 * 126 + (size & (size > 1))) << 22;
    return (floats)((words)(bits & (size > 0)) | codes >> 3 << 31);
}

// The sum of each of four vectors' lanes.
INLINE void sum_four(float *sums, const floats *x) {
    UNROLLED(int i = 0; i < 4; i++) sums[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
}

// The rest serves `linear.c`, for weights of the given format.

// What must come to at most 127 when a block of inputs is scaled for integer weights: for one of its vectors, and
// for the lanes of `sizes`, which sums the magnitudes of them all.
INLINE floats magnitudes(int format, floats x, floats sizes) { return absolute(x); }

// How many inputs one lane multiplies at once: a float32, two bfloat16 or four bytes.
INLINE int inputs_per_word(int format) { return 1; }

// The most rows whose sums stay in registers, at two vectors each. At least 5, so that no tile of several has under 3.
INLINE int tile_rows(int format) { return format >= INT8 ? 6 : 8; }

// A lane of a sum of integer products that starts at `sum`, which is that of these values.
INLINE uint32_t opening(floats values, float sum) { return ((words)splat(sum))[0]; }

INLINE void multiply_add(int format, Sum *sum, words weights, const uint32_t *inputs) {
    floats factors = format >= INT8 ? __builtin_convertvector((ints)weights, floats) : (floats)weights;
    sum->real += factors * *(const float *)inputs;
}

// The value of a sum of integer products.
INLINE floats closing(Sum sum) { return sum.real; }
