// The one layout of a matrix that serves every number of rows, and the form in which it wants its inputs.
//
// A matrix is a list of panels, each of PANEL outputs. A panel goes through the inputs in steps, and a step has one
// 32-bit word of weights for each output: one float32, two 16-bit numbers, four bytes or eight nibbles. So a product
// reads memory in order, and a lane sums its own output with no sums across lanes. With a gate, the first half of a
// panel has the gates of the outputs in its second half.
//
// Integers are unsigned. Each group of inputs opens with a float16 scale for each output, and is padded to whole
// blocks of 32. Zero points, if any, end the panel, as the float16 distance of each below the middle code.
//
// A row of inputs is also a list of words. For integer weights it is rounded block by block, and each block opens
// with its scale and with what the middle code takes from its sum. The sum of each group ends the row.
#pragma once

#include "vector.h"

enum { VECTORS = 4, PANEL = VECTORS * LANES, STEP_BYTES = 4 * PANEL, SCALE_BYTES = 2 * PANEL, BLOCK = 32 };

typedef struct {
    char *data;
    i64 format, outputs, inputs, gated;  // the outputs of one matrix of a stack, without their gates
    i64 group, groups, blocks, zeros;  // `blocks` of each group
    i64 panels, panel_bytes;
} Packed;

INLINE int weight_bits(int format) { return format == FLOAT32 ? 32 : format == INT8 ? 8 : format == INT4 ? 4 : 16; }
INLINE int weights_per_word(int format) { return 32 / weight_bits(format); }
INLINE int middle_code(int format) { return 1 << (weight_bits(format) - 1); }

// A word of weights meets so many words of inputs, one in each pass.
INLINE int passes(int format) { return weights_per_word(format) / inputs_per_word(format); }

// Where a word has its weight of that number, so that one shift and one mask bring a pass's into place.
INLINE int bit_of(int format, int number) {
    int together = inputs_per_word(format);
    return number % together * (32 / together) + number / together * weight_bits(format);
}

INLINE i64 group_bytes(const Packed *matrix) {
    return SCALE_BYTES + matrix->blocks * BLOCK / weights_per_word(matrix->format) * STEP_BYTES;
}

INLINE i64 block_words(int format) { return 2 + BLOCK / inputs_per_word(format); }
