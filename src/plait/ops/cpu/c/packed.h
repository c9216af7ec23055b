// The one layout of a matrix that serves every number of rows, and the form in which it wants its inputs.
//
// Outputs are taken in panels of VECTORS vectors. A panel goes through the inputs in steps, and a step has one 32-bit
// word of weights for each output: one float32, two 16-bit numbers, four bytes or eight nibbles. So a lane sums its own
// output, with no sums across lanes. With a gate, the first half of a panel has the gates of its second half.
//
// Each vector of the panels lies in a plane of its own, [panels, steps, LANES] words, since a core reads four streams
// of memory faster than one. Integers are unsigned, and each group of them is padded to whole blocks. A group of FP8
// or FP4 is whole steps as it is. A further plane has the scales, [panels, groups, PANEL] float16, or for FP4 E4M3.
// Zero points, if any, follow likewise, as distances below the middle code. Last come the outputs' factors,
// [panels, PANEL] float32, which also make up for FP8_SHORTFALL.
//
// A row of inputs is also a list of words. For integer weights it is rounded block by block, and each block opens
// with its scale and with what the middle code takes from its sum. The sum of each group ends the row.
#pragma once

#include "vector.h"

enum { VECTORS = 4, PANEL = VECTORS * LANES, BLOCK = 32 };

typedef struct {
    char *data;
    i64 format, outputs, inputs, gated;  // the outputs of one matrix of a stack, without their gates
    i64 group, groups, blocks;           // `blocks` of each group of integers
    i64 panels, steps, plane_bytes;      // `panels` of each matrix
    char *scales, *zeros;
    float *factors;
    const int32_t *order;  // [matrices, inputs]; the input that each column meets, or null: its own
} Packed;

INLINE int weight_bits(int format) {
    return format == FP4 || format == INT4 ? 4 : format == INT8 ? 8 : 8 * item_bytes(format);
}
INLINE int scale_type(int format) { return format == FP4 ? FP8 : FLOAT16; }
INLINE int scale_bytes(int format) { return item_bytes(scale_type(format)); }
INLINE int weights_per_word(int format) { return 32 / weight_bits(format); }
INLINE int middle_code(int format) { return 1 << (weight_bits(format) - 1); }

// A word of weights meets so many words of inputs, one in each pass.
INLINE int passes(int format) { return weights_per_word(format) / inputs_per_word(format); }

// Where a word has its weight of that number, so that one shift and one mask bring a pass's into place.
INLINE int bit_of(int format, int number) {
    int together = inputs_per_word(format);
    return number % together * (32 / together) + number / together * weight_bits(format);
}

// What one pass multiplies, of a step's vector.
INLINE words weights_of(int format, const char *vector, int pass) {
    if (format == FLOAT16) return (words)from_float16(vector + pass * 2 * LANES);
    if (format == FP8) return (words)from_fp8(vector + pass * LANES);
    words packed = *(const words *)vector;
    if (format == FP4) return (words)from_fp4(packed >> 4 * pass);
    if (passes(format) == 1) return packed;
    if (format == BFLOAT16) return pass ? packed & 0xFFFF0000 : packed << 16;
    uint32_t lowest = inputs_per_word(format) == 4 ? 0x01010101 : 1;
    return packed >> pass * weight_bits(format) & lowest * (2 * middle_code(format) - 1);
}

INLINE words *first_step(const Packed *matrix, i64 panel, i64 vector) {
    return (words *)(matrix->data + vector * matrix->plane_bytes) + panel * matrix->steps;
}

INLINE i64 scale_offset(const Packed *matrix, i64 panel, i64 group, i64 column) {
    return ((panel * matrix->groups + group) * PANEL + column) * scale_bytes(matrix->format);
}

INLINE i64 block_words(int format) { return 2 + BLOCK / inputs_per_word(format); }
