// Tiles of up to three queries by four rows, or by four vectors of a row.
#include "dots.h"

enum { QUERIES = 3, FOUR = 4 };

#define EACH(q, k, count)                 \
    UNROLLED(int k = 0; k < (count); k++) \
        UNROLLED(int q = 0; q < queries; q++)

// The rows take turns from four quarters, since four streams of memory come faster than one.
INLINE void ask_in_turn(const Chunk *next, uint64_t turn, i64 first, i64 end) {
    i64 row = turn % 4 * ((next->count + 3) >> 2) + turn / 4;
    if (row < next->count) ask_for(next->rows[row] + first, end - first);
}

INLINE void some_dots(int type, int queries, Scores *scores, const floats *x, const Chunk *chunk, const Chunk *next) {
    i64 width = chunk->width, vectors = parts(width, LANES), whole = width / LANES, bytes = LANES * item_bytes(type);
    for (i64 first = 0; first < chunk->count; first += FOUR) {
        const char *rows[FOUR];
        floats sums[QUERIES][FOUR] = {0}, own[FOUR];
        UNROLLED(int k = 0; k < FOUR; k++) {
            rows[k] = chunk->rows[least(first + k, chunk->count - 1)];
            if (next) ask_in_turn(next, first + k, 0, next->width * item_bytes(type));
        }
        if (whole < vectors) {
            UNROLLED(int k = 0; k < FOUR; k++)
                own[k] = load_few((Row){(char *)rows[k] + whole * bytes, type}, width % LANES);
            EACH(q, k, FOUR) sums[q][k] = x[q * vectors + whole] * own[k];
        }
        for (i64 v = 0; v < whole; v++)
            EACH(q, k, FOUR) sums[q][k] += x[q * vectors + v] * load(type, rows[k] + v * bytes);
        UNROLLED(int q = 0; q < queries; q++) sum_four(&scores[q][first], sums[q]);
    }
}

INLINE void some_mix(int type, int queries, floats *sums, const Scores *weights, const Chunk *chunk,
                     const Chunk *next) {
    i64 width = chunk->width, vectors = parts(width, LANES), bytes = LANES * item_bytes(type), first = 0;
    for (; (first + FOUR) * LANES <= width; first += FOUR) {
        floats own[QUERIES][FOUR];
        EACH(q, v, FOUR) own[q][v] = sums[q * vectors + first + v];
        for (i64 k = 0; k < chunk->count; k++) {
            if (next) ask_in_turn(next, k, first * bytes, (first + FOUR) * bytes);
            EACH(q, v, FOUR) own[q][v] += weights[q][k] * load(type, chunk->rows[k] + (first + v) * bytes);
        }
        EACH(q, v, FOUR) sums[q * vectors + first + v] = own[q][v];
    }
    for (i64 k = 0; k < chunk->count; k++)
        for (i64 v = first; v < vectors; v++) {
            floats row = get((Row){(char *)chunk->rows[k], type}, v * LANES, width);
            UNROLLED(int q = 0; q < queries; q++) sums[q * vectors + v] += weights[q][k] * row;
        }
}

// Calls one of the above with a type and a number of queries that are known when it is compiled.
#define WITH_COUNT(call, type, count, ...) \
    ((count) >= 3 ? call(type, 3, __VA_ARGS__) : (count) == 2 ? call(type, 2, __VA_ARGS__) : call(type, 1, __VA_ARGS__))
#define WITH_TYPE(call, type, ...)                                 \
    ((type) == BFLOAT16  ? WITH_COUNT(call, BFLOAT16, __VA_ARGS__) \
     : (type) == FLOAT16 ? WITH_COUNT(call, FLOAT16, __VA_ARGS__)  \
     : (type) == FP8     ? WITH_COUNT(call, FP8, __VA_ARGS__)      \
                         : WITH_COUNT(call, FLOAT32, __VA_ARGS__))

void dots(Scores *scores, const floats *queries, i64 count, const Chunk *chunk, const Chunk *next) {
    for (i64 q = 0, vectors = parts(chunk->width, LANES); q < count; q += QUERIES, next = 0)
        WITH_TYPE(some_dots, chunk->type, count - q, scores + q, queries + q * vectors, chunk, next);
}

void mix(floats *sums, const Scores *weights, i64 count, const Chunk *chunk, const Chunk *next) {
    for (i64 q = 0, vectors = parts(chunk->width, LANES); q < count; q += QUERIES, next = 0)
        WITH_TYPE(some_mix, chunk->type, count - q, sums + q * vectors, weights + q, chunk, next);
}

i64 take_best(float *numbers, i64 count) {
    floats largest = splat(-INFINITY);
    i64 best = 0;
    EACH_VECTOR(at, count)
        largest = larger(choose(before(at, count), get(as_row(numbers), at, count), largest), largest);
    for (float wanted = largest_of(largest); best < count - 1 && numbers[best] != wanted;) best++;
    numbers[best] = NAN;
    return best;
}
