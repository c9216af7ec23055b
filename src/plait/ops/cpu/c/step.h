// The structs of `plait.ops.types` that describe a step. Their fields are explained there.
#pragma once

#include "kernel.h"

typedef struct {
    int32_t *data;
    i64 width;  // between rows, in entries
} Grid;

typedef struct {
    Grid tokens, parents;
    int32_t *lengths, *followed, *offered, *prompt_lengths, *second_texts, *seed_low, *seed_high, *top_k;
    float *temperature, *top_p, *min_p, *frequency_penalty, *presence_penalty, *repetition_penalty;
} Table;

typedef struct {
    int32_t sequences, decodes, decode_tokens;
} Sizes;

typedef struct {
    Sizes *sizes;
    int32_t *rows, *starts, *offsets;
} Layout;

typedef struct {
    int32_t *rows, *positions;
} Places;

typedef struct {
    i64 tokens, drafts, tentative, frozen;
    Layout layout;
    int32_t *ids;
    Places places;
    int32_t *slots, *starts;
    uint64_t *ancestors;
} Batch;

typedef struct {
    int32_t row, root, length, offered, last_sample, nodes[];  // the tokens follow the nodes
} Path;

INLINE int32_t *line(Grid grid, i64 row) { return grid.data + row * grid.width; }
INLINE i64 live_tokens(const Batch *batch) { return batch->layout.offsets[batch->layout.sizes->sequences]; }

// Writes the numbers of the bits that are set, in order, and gives their count.
INLINE i64 list_bits(uint64_t bits, int32_t *numbers) {
    i64 count = 0;
    for (; bits; bits &= bits - 1) numbers[count++] = __builtin_ctzll(bits);
    return count;
}
