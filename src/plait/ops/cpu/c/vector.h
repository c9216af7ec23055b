// Vectors as wide as the CPU's, and rows of any type and length read and written as vectors of float32.
#pragma once

#include "kernel.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(1)));

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE words splat_word(uint32_t x) { return x + (words){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats absolute(floats x) { return (floats)((words)x & 0x7FFFFFFF); }

// A sum of products uses one of the two. With casts between them instead, GCC copies it at every step.
typedef struct {
    floats real;
    words whole;
} Sum;

#include INSTRUCTIONS

INLINE floats smaller(floats a, floats b) { return -larger(-a, -b); }

INLINE ints lane_numbers(void) {
    ints numbers;
    UNROLLED(int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Whether each lane of the vector that begins at `at` lies before `end`.
INLINE ints before(i64 at, i64 end) { return lane_numbers() < (int32_t)(end - at); }

INLINE float sum_of(floats x) {
    float sums[4];
    sum_four(sums, (floats[]){x, x, x, x});
    return sums[0];
}

INLINE float largest_of(floats x) {
    float lanes[LANES];
    memcpy(lanes, &x, sizeof x);
    UNROLLED(int half = LANES / 2; half; half /= 2)
        UNROLLED(int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane] > lanes[lane + half] ? lanes[lane] : lanes[lane + half];
    return lanes[0];
}

INLINE floats load(i64 type, const char *at) {
    if (type == BFLOAT16) return (floats)(widen(at) << 16);
    if (type == FLOAT32) return *(const unaligned *)at;
    return type == FLOAT16 ? from_float16(at) : from_fp8(at);
}

INLINE void store(i64 type, char *at, floats x) {
    if (type == BFLOAT16)
        narrow_to_16(at, (ints)((words)x + 0x7FFF + ((words)x >> 16 & 1)) >> 16);  // ties to even
    else if (type == FLOAT16)
        to_float16(at, x);
    else
        *(unaligned *)at = x;
}

floats load_few(Row row, i64 count);
void store_few(Row row, i64 count, floats x);

// The vector of a row that begins at `at`. Nothing from `end` on is touched; such lanes read as zero.
INLINE floats get(Row row, i64 at, i64 end) {
    if (__builtin_expect(at + LANES > end, 0)) return load_few(from(row, at), end - at);
    return load(row.type, row.data + at * item_bytes(row.type));
}

INLINE void put(Row row, i64 at, i64 end, floats x) {
    if (__builtin_expect(at + LANES > end, 0))
        store_few(from(row, at), end - at, x);
    else
        store(row.type, row.data + at * item_bytes(row.type), x);
}

INLINE float get_one(Row row, i64 at) { return get(row, at, at + 1)[0]; }

#define EACH_VECTOR(at, end) for (i64 at = 0; at < (end); at += LANES)

// Copies a row, and converts it if the types differ.
void convert(Row target, Row source, i64 width);

// A row as whole vectors, padded with zeros, as the next two take it.
void read_row(floats *target, Row source, i64 width);

float sum_of_squares(const floats *x, i64 width);

// RMS normalization, with the norm's weight if it has one.
void normalize(floats *x, i64 width, Norm norm);

// Here a norm without a weight is no norm.
INLINE void read_normed(floats *target, Row source, i64 width, Norm norm) {
    read_row(target, source, width);
    if (norm.weight.data) normalize(target, width, norm);
}
