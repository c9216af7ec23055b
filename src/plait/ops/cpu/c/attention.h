// What the kernels of attention share.
#pragma once

#include "functions.h"
#include "step.h"

typedef struct {
    char *keys, *values;
    i64 type, page_stride, head_stride, slot_stride, heads, key_dim, value_dim;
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
