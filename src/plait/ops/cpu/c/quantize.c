// Rounds rows of weights to integers, to the same codes as the reference.
#include "functions.h"

typedef struct {
    Rows rows;
    i64 inputs, bits, group;
    uint8_t *codes;
    i64 stride;
    Rows scales;
} Quantize;

KERNEL(quantize, Quantize) {  // a task is a row
    float middle = 1 << (job->bits - 1);
    int8_t codes[job->inputs + LANES];
    for (i64 first = 0; first < job->inputs; first += job->group) {
        i64 count = least(job->group, job->inputs - first);
        Row numbers = from(row_at(job->rows, task), first),
            stored = from(row_at(job->scales, task), first / job->group);
        floats highest = {0}, deepest = {0};
        EACH_VECTOR(at, count) {
            floats x = get(numbers, at, count);
            highest = larger(x, highest);
            deepest = larger(-x, deepest);
        }
        float high = largest_of(highest), deep = largest_of(deepest);
        put(stored, 0, 1, splat(high > deep ? -fminf(high / middle, 65504) : fminf(deep / middle, 65504)));
        float scale = get_one(stored, 0);
        EACH_VECTOR(at, count) {
            floats x = get(numbers, at, count) / scale;
            x = larger(smaller(choose(x == x, x, splat(0)), splat(middle - 1)), splat(-middle));
            narrow_to_8((char *)codes + first + at, (ints)(x + ROUNDER) - (ints)splat(ROUNDER));
        }
    }
    uint8_t *out = job->codes + task * job->stride;
    codes[job->inputs] = -8;
    if (job->bits == 8)
        for (i64 at = 0, end = job->inputs; at < end; at++) out[at] = codes[at] + 128;
    else
        for (i64 at = 0, end = job->inputs; at < end; at += 2) out[at / 2] = (codes[at] + 8) | (codes[at + 1] + 8) << 4;
}
