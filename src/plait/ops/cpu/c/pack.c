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
    return (Column){first_step(matrix, panel, at / LANES), at % LANES, scale_offset(matrix, panel, 0, at),
                    panel * PANEL + at};
}

// float16 and FP8 are widened a whole vector at a time, so their inputs of a step lie apart.
INLINE char *number_at(int format, Column column, uint64_t input) {
    char *step = (char *)(column.steps + input / weights_per_word(format));
    if (format == FLOAT16) return step + (input % 2 * LANES + column.lane) * 2;
    if (format == FP8) return step + input % 4 * LANES + column.lane;
    if (format == FP4) return step + 4 * column.lane + input % 8 / 2;  // which it shares with a neighbour
    return step + 4 * column.lane + input % weights_per_word(format) * 2;
}

INLINE uint32_t *word_at(int format, const Packed *matrix, Column column, i64 group, uint64_t at) {
    return (uint32_t *)(column.steps + (group * matrix->blocks * BLOCK + at) / weights_per_word(format)) + column.lane;
}

INLINE Row of_group(int format, char *plane, Column column, i64 group) {
    return from((Row){plane + column.scale, scale_type(format)}, group * PANEL);
}

typedef struct {
    Packed matrix;  // all zero so far
    i64 first;
    const char *rows;
    i64 stride;
    const char *scales;  // [rows, groups], as are the zero points
    const uint8_t *zeros;
    const float *factors;
} Pack;

INLINE void pack_scales(int format, const Pack *job, i64 row, Column column) {
    i64 groups = job->matrix.groups, bytes = scale_bytes(format);
    for (i64 group = 0; group < groups; group++)
        memcpy(of_group(format, job->matrix.scales, column, group).data, job->scales + (row * groups + group) * bytes,
               bytes);
    job->matrix.factors[column.factor] = job->factors[row] * (format >= INT8 ? 1 : FP8_SHORTFALL);
}

INLINE void pack_codes(int format, const Pack *job, i64 row, Column column) {
    const Packed copy = job->matrix, *matrix = &copy;  // which no store can change
    pack_scales(format, job, row, column);
    const uint8_t *codes = (const uint8_t *)job->rows + row * job->stride;
    for (i64 group = 0, input = 0; group < matrix->groups; group++) {
        i64 own = row * matrix->groups + group;
        if (job->zeros)
            put(of_group(format, matrix->zeros, column, group), 0, 1, splat(middle_code(format) - job->zeros[own]));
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

INLINE void pack_bytes(int format, const Pack *job, i64 row, Column column) {
    pack_scales(format, job, row, column);
    const char *codes = job->rows + row * job->stride;
    for (i64 input = 0, inputs = job->matrix.inputs; input < inputs; input += 8 / weight_bits(format))
        *number_at(format, column, input) = *codes++;
}

KERNEL(pack, Pack) {  // a task is a row
    Column column = column_of(&job->matrix, job->first + task);
    switch (job->matrix.format) {
        case FLOAT32: return pack_numbers(FLOAT32, job, task, column);
        case FLOAT16: return pack_numbers(FLOAT16, job, task, column);
        case BFLOAT16: return pack_numbers(BFLOAT16, job, task, column);
        case FP8: return pack_bytes(FP8, job, task, column);
        case FP4: return pack_bytes(FP4, job, task, column);
        case INT8: return pack_codes(INT8, job, task, column);
        default: return pack_codes(INT4, job, task, column);
    }
}

INLINE void unpack_codes(int format, const Packed *matrix, Column column, float *numbers) {
    for (i64 group = 0, input = 0; group < matrix->groups; group++) {
        float scale = get_one(of_group(format, matrix->scales, column, group), 0) * matrix->factors[column.factor];
        float zero =
            middle_code(format) - (matrix->zeros ? get_one(of_group(format, matrix->zeros, column, group), 0) : 0);
        for (uint32_t at = 0, end = least(matrix->group, matrix->inputs - input); at < end; at++) {
            uint32_t word =
                *word_at(format, matrix, column, group, at) >> bit_of(format, at % weights_per_word(format));
            numbers[input++] = scale * ((word & (2 * middle_code(format) - 1)) - zero);
        }
    }
}

INLINE void unpack_bytes(int format, const Packed *matrix, Column column, float *numbers) {
    for (i64 group = 0, input = 0; group < matrix->groups; group++) {
        float scale = get_one(of_group(format, matrix->scales, column, group), 0) * matrix->factors[column.factor];
        for (i64 end = least(input + matrix->group, matrix->inputs); input < end; input++) {
            const char *vector = (const char *)(column.steps + input / passes(format));
            numbers[input] = scale * ((floats)weights_of(format, vector, input % passes(format)))[column.lane];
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
    Row row = {(char *)numbers, format >= FP8 ? FLOAT32 : format};
    if (format == INT8)
        unpack_codes(INT8, matrix, column, numbers);
    else if (format == INT4)
        unpack_codes(INT4, matrix, column, numbers);
    else if (format == FP8)
        unpack_bytes(FP8, matrix, column, numbers);
    else if (format == FP4)
        unpack_bytes(FP4, matrix, column, numbers);
    else if (format == FLOAT32)
        for (i64 at = 0; at < inputs; at++) numbers[at] = *(float *)number_at(format, column, at);
    else
        for (i64 at = 0; at < inputs; at++) memcpy(row.data + 2 * at, number_at(format, column, at), 2);
    EACH_VECTOR(at, inputs) put(row_at(job->out, task), at, inputs, get(row, at, inputs) * (float)job->scale);
}
