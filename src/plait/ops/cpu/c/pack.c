// Writes rows of weights into the layout of `packed.h`, and reads them back for a tied embedding.
#include "packed.h"

const i64 plait_panel = PANEL;

typedef struct {
    words *steps;
    i64 lane, scale, factor;  // the offset of its first scale, and the index of its factor
} Column;

// `row` counts through all matrices of a stack, and in each through its gates first.
static Column column_of(const Packed *matrix, i64 row) {
    i64 half = row / matrix->outputs, output = row % matrix->outputs, width = PANEL >> matrix->gated;
    i64 panel = (half >> matrix->gated) * matrix->panels + output / width;
    i64 at = output % width + (half & matrix->gated) * width;
    return (Column){first_step(matrix, panel, at / LANES), at % LANES, scale_offset(matrix, panel, 0) + 2 * at,
                    panel * PANEL + at};
}

// float16 is widened a whole vector at a time, so its two inputs of a step lie apart.
INLINE char *number_at(int format, Column column, uint64_t input) {
    char *step = (char *)(column.steps + input / weights_per_word(format));
    if (format == FLOAT16) return step + (input % 2 * LANES + column.lane) * 2;
    return step + 4 * column.lane + input % weights_per_word(format) * 2;
}

INLINE uint32_t *word_at(int format, const Packed *matrix, Column column, i64 group, uint64_t at) {
    return (uint32_t *)(column.steps + (group * matrix->blocks * BLOCK + at) / weights_per_word(format)) + column.lane;
}

INLINE Row of_group(char *plane, Column column, i64 group) {
    return (Row){plane + column.scale + group * SCALE_BYTES, FLOAT16};
}

typedef struct {
    Packed matrix;  // all zero so far
    i64 first;
    const char *rows;
    i64 stride;
    const uint16_t *scales;  // [rows, groups], as are the zero points
    const uint8_t *zeros;
    const float *factors;
} Pack;

INLINE void pack_codes(int format, const Pack *job, i64 row, Column column) {
    const Packed copy = job->matrix, *matrix = &copy;  // which no store can change
    const uint8_t *codes = (const uint8_t *)job->rows + row * job->stride;
    for (i64 group = 0, input = 0; group < matrix->groups; group++) {
        i64 own = row * matrix->groups + group;
        memcpy(of_group(matrix->scales, column, group).data, &job->scales[own], 2);
        if (job->zeros) put(of_group(matrix->zeros, column, group), 0, 1, splat(middle_code(format) - job->zeros[own]));
        for (uint32_t at = 0, end = least(matrix->group, matrix->inputs - input); at < end; at++, input++) {
            uint32_t code = format == INT8 ? codes[input] : codes[input >> 1] >> 4 * (input & 1) & 15;
            *word_at(format, matrix, column, group, at) |= code << bit_of(format, at % weights_per_word(format));
        }
    }
}

INLINE void pack_numbers(int format, const Pack *job, i64 row, Column column) {
    const char *numbers = job->rows + row * job->stride;
    for (i64 input = 0, inputs = job->matrix.inputs; input < inputs; input++)
        memcpy(number_at(format, column, input), numbers + input * item_bytes(format), item_bytes(format));
}

KERNEL(pack, Pack) {  // a task is a row
    Column column = column_of(&job->matrix, job->first + task);
    if (job->factors) job->matrix.factors[column.factor] = job->factors[task];
    switch (job->matrix.format) {
        case FLOAT32: return pack_numbers(FLOAT32, job, task, column);
        case FLOAT16: return pack_numbers(FLOAT16, job, task, column);
        case BFLOAT16: return pack_numbers(BFLOAT16, job, task, column);
        case INT8: return pack_codes(INT8, job, task, column);
        default: return pack_codes(INT4, job, task, column);
    }
}

INLINE void unpack_codes(int format, const Packed *matrix, Column column, float *numbers) {
    for (i64 group = 0, input = 0; group < matrix->groups; group++) {
        float scale = get_one(of_group(matrix->scales, column, group), 0) * matrix->factors[column.factor];
        float zero = middle_code(format) - (matrix->zeros ? get_one(of_group(matrix->zeros, column, group), 0) : 0);
        for (uint32_t at = 0, end = least(matrix->group, matrix->inputs - input); at < end; at++) {
            uint32_t word =
                *word_at(format, matrix, column, group, at) >> bit_of(format, at % weights_per_word(format));
            numbers[input++] = scale * ((word & (2 * middle_code(format) - 1)) - zero);
        }
    }
}

typedef struct {
    Packed matrix;
    const char *indices;
    i64 index_bytes;
    double scale;
    Rows out;
} Unpack;

KERNEL(unpack, Unpack) {  // a task is an index
    const Packed *matrix = &job->matrix;
    Column column = column_of(matrix, *(const int32_t *)(job->indices + task * job->index_bytes));
    i64 format = matrix->format, inputs = matrix->inputs;
    float numbers[inputs];
    Row row = {(char *)numbers, format >= INT8 ? FLOAT32 : format};
    if (format == INT8)
        unpack_codes(INT8, matrix, column, numbers);
    else if (format == INT4)
        unpack_codes(INT4, matrix, column, numbers);
    else if (format == FLOAT32)
        for (i64 at = 0; at < inputs; at++) numbers[at] = *(float *)number_at(format, column, at);
    else
        for (i64 at = 0; at < inputs; at++) memcpy(row.data + 2 * at, number_at(format, column, at), 2);
    EACH_VECTOR(at, inputs) put(row_at(job->out, task), at, inputs, get(row, at, inputs) * (float)job->scale);
}
