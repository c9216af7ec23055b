// Products of a few vectors with rows that are not packed and may lie anywhere, such as keys, values and states.
#pragma once

#include "vector.h"

enum { CHUNK = 64 };  // rows at a time

typedef float Scores[CHUNK] __attribute__((aligned(sizeof(floats))));

typedef struct {
    i64 type, width, count;
    const char *rows[CHUNK];
} Chunk;

// Rows of a matrix from `first` on, but none from `end` on.
INLINE void chunk_of(Chunk *chunk, Rows matrix, i64 width, i64 first, i64 end) {
    chunk->type = matrix.type;
    chunk->width = width;
    chunk->count = least(CHUNK, end - first);
    for (i64 k = 0; k < chunk->count; k++) chunk->rows[k] = matrix.data + (first + k) * matrix.stride;
}

// In both, each of the `count` queries or sums is whole vectors, and the rows of `next` are asked for meanwhile.

// scores[q][k] = queries[q] . rows[k]
void dots(Scores *scores, const floats *queries, i64 count, const Chunk *chunk, const Chunk *next);

// sums[q] += weights[q][k] * rows[k]
void mix(floats *sums, const Scores *weights, i64 count, const Chunk *chunk, const Chunk *next);

// The index of the largest number, of equals the first. It becomes NaN, which is never taken while any other is left.
i64 take_best(float *numbers, i64 count);
