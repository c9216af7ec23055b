// Norms rows of inputs, and brings them into the form that a packed matrix wants.
#include "functions.h"
#include "packed.h"

// An odd number of cache lines, so that a tile's rows do not compete for one set of the cache.
i64 plait_input_bytes(const Packed *matrix) {
    i64 format = matrix->format, words = parts(matrix->inputs, LANES) * LANES / inputs_per_word(format);
    if (format >= INT8) words = matrix->groups * (matrix->blocks * block_words(format) + 1);
    return (parts(4 * words, CACHE_LINE) | 1) * CACHE_LINE;
}

// Rounds the first BLOCK of `count` numbers, and gives the sum of what they have become.
INLINE float round_block(int format, uint32_t *block, Row numbers, i64 count) {
    enum { COUNT = BLOCK / LANES };
    int bytes = 4 / inputs_per_word(format);
    floats x[COUNT], largest = splat(1e-30f), sizes = {0}, total = {0};
    UNROLLED(int v = 0; v < COUNT; v++) sizes += absolute(x[v] = get(numbers, v * LANES, count));
    UNROLLED(int v = 0; v < COUNT; v++) largest = larger(magnitudes(format, x[v], sizes), largest);
    float scale = largest_of(largest) / (bytes == 1 ? 127 : 32767), factor = 1 / scale;
    char *codes = (char *)(block + 2);
    UNROLLED(int v = 0; v < COUNT; v++) {
        floats shifted = x[v] * factor + ROUNDER, rounded = shifted - ROUNDER;
        ints code = (ints)shifted - (ints)splat(ROUNDER);
        if (bytes == 1)
            narrow_to_8(codes + v * LANES, code);
        else
            store(FLOAT32, codes + 4 * v * LANES, rounded);
        total += rounded;
    }
    float sum = sum_of(total), shift = -middle_code(format);
    *(float *)block = isnan(sum) ? sum : scale;
    block[1] = isnan(sum) ? 0 : opening(total * shift, sum * shift);
    return scale * sum;
}

INLINE void round_row(int format, const Packed *matrix, uint32_t *block, Row numbers) {
    float *sums = (float *)block + matrix->groups * matrix->blocks * block_words(format);
    for (i64 group = 0; group < matrix->groups; group++) {
        i64 first = group * matrix->group, end = least(first + matrix->group, matrix->inputs);
        sums[group] = 0;
        for (i64 index = 0; index < matrix->blocks; index++, first += BLOCK, block += block_words(format))
            sums[group] += round_block(format, block, from(numbers, first), end - first);
    }
}

typedef struct {
    Packed matrix;
    Rows x;
    const int32_t *sources;  // the row of x for each, or -1 for none; null: the same
    Norm norm;
    char *out;
    i64 stride;
    const int32_t (*blocks)[3];  // as `linear` takes them
    i64 block_count;
} Inputs;

// Into the order of the columns of the matrix that takes this row.
static void reorder(float *numbers, const Inputs *job, i64 row) {
    i64 width = job->matrix.inputs, which = 0;
    for (i64 block = 0; block < job->block_count && job->blocks[block][2] && job->blocks[block][1] <= row; block++)
        which = job->blocks[block][0];
    const int32_t *order = job->matrix.order + which * width;
    float given[width];
    memcpy(given, numbers, sizeof given);
    for (i64 at = 0; at < width; at++) numbers[at] = given[order[at]];
}

KERNEL(inputs, Inputs) {  // a task is a row
    const Packed *matrix = &job->matrix;
    i64 source = job->sources ? job->sources[task] : task, width = matrix->inputs, format = matrix->format;
    if (source < 0) return;
    char *out = job->out + task * job->stride;
    if (format < FP8 && inputs_per_word(format) == 1)
        return read_normed((floats *)out, row_at(job->x, source), width, job->norm);
    floats numbers[parts(width, LANES)];
    read_normed(numbers, row_at(job->x, source), width, job->norm);
    if (matrix->order) reorder((float *)numbers, job, task);
    if (format == INT8)
        round_row(INT8, matrix, (uint32_t *)out, as_row(numbers));
    else if (format == INT4)
        round_row(INT4, matrix, (uint32_t *)out, as_row(numbers));
    else if (format >= FP8)  // a step may be longer than a vector
        EACH_VECTOR(at, matrix->steps * passes(format))
            store(FLOAT32, out + 4 * at, at < width ? numbers[at / LANES] : splat(0));
    else
        convert((Row){out, format}, as_row(numbers), parts(width, LANES) * LANES);
}
