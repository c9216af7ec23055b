// What the kernels of attention share.
#pragma once

#include "functions.h"
#include "step.h"

typedef struct {
    char *keys, *values;
    i64 type, page_stride, head_stride, slot_stride, heads, key_dim, value_dim;
    const float *key_scales, *value_scales;  // of each head, if the type is FP8
    Grid table;
} Cache;

typedef struct {
    Batch batch;
    Cache cache;
    i64 heads;
    float *queries;  // [tokens, heads, key_dim]; turned and scaled
    double cap;      // 0: none
    const float *sinks;
    i64 window;
    Rows out;
} Attention;

typedef struct {
    Rows angles;  // cosines and then sines, for each position
    i64 pairs, reach;
} Rotary;

#define NO_SCORE -1e30f  // the largest score of no keys, which must be finite to be subtracted from minus infinity

// From the start of the keys or of the values.
INLINE i64 entry_offset(const Cache *cache, i64 row, i64 head, uint64_t slot) {
    i64 page = line(cache->table, row)[slot / PAGE];
    return page * cache->page_stride + head * cache->head_stride + slot % PAGE * cache->slot_stride;
}

// What a head's entries must be multiplied by, as they are read. It is applied to the queries, or to the result.
INLINE float scale_of(const float *scales, i64 head) { return scales ? scales[head] * FP8_SHORTFALL : 1; }

// The inverse of `from_fp8`, as signed bytes. Ties go to even. Adding 64 rounds a subnormal result, and leaves it in
// the low bits.
INLINE ints to_fp8(floats x) {
    floats size = smaller(absolute(x), splat(448.f / FP8_SHORTFALL));
    ints usual = ((ints)size - ((127 - 15) << 23) + 0x7FFFF + ((ints)size >> 20 & 1)) >> 20;
    ints tiny = (ints)(size + 64) - (ints)splat(64);
    return (ints)choose(size < 0x1p-14f, (floats)tiny, (floats)usual) | (0x7F & (x != x)) | ((ints)x >> 31 & -0x80);
}

INLINE void store_entry(Row entry, const floats *x, i64 width, float scale) {
    if (entry.type != FP8) return convert(entry, as_row(x), width);
    char codes[width + LANES];
    EACH_VECTOR(at, width) narrow_to_8(codes + at, to_fp8(x[at / LANES] / scale));
    memcpy(entry.data, codes, width);
}

INLINE float *query_at(const Attention *job, i64 token, i64 head) {
    return job->queries + (token * job->heads + head) * job->cache.key_dim;
}

INLINE void turn(float *x, const Rotary *rotary, i64 position) {
    i64 pairs = rotary->pairs;
    Row firsts = as_row(x), seconds = as_row(x + rotary->reach), angles = row_at(rotary->angles, position);
    EACH_VECTOR(at, pairs) {
        floats a = get(firsts, at, pairs), b = get(seconds, at, pairs);
        floats cosines = get(angles, at, pairs), sines = get(from(angles, pairs), at, pairs);
        put(firsts, at, pairs, a * cosines - b * sines);
        put(seconds, at, pairs, b * cosines + a * sines);
    }
}
