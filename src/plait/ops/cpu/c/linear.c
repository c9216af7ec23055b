// Products with a packed matrix. A row's result does not depend on the rows beside it.
#include "functions.h"
#include "packed.h"

enum { BLOCK_ROWS = 48, LONGEST_TILE = 8, FEW_ROWS = 2 };
enum { BYTES_UNDER_WAY = 256 * LANES };  // of a tile's planes, asked for and not yet read: enough to hide the latency
const i64 plait_block_rows = BLOCK_ROWS, plait_few_rows = FEW_ROWS;

// Threads share a matrix more evenly in halves of panels, but should not write to the same cache line.
const i64 plait_pieces = PANEL / 2 * sizeof(uint16_t) < CACHE_LINE ? 1 : 2;

typedef floats Sums[VECTORS];  // of one row and one panel

// Some rows of inputs, and half a panel or all of it. Meanwhile it asks for memory from `ahead` on, `pace` bytes a
// step.
typedef struct {
    const Packed *matrix;
    const char *weights, *scales, *inputs, *ahead;
    i64 plane_bytes, stride, pace;
    Sums *sums;
} Tile;

INLINE const uint32_t *row_words(const Tile *tile, int row) {
    return (const uint32_t *)(tile->inputs + row * tile->stride);
}

#define EACH_SUM(r, v)                 \
    UNROLLED(int r = 0; r < rows; r++) \
        UNROLLED(int v = 0; v < vectors; v++)

// One step of the panel, with the inputs from word `at`. The sizes are known when it is compiled.
INLINE void step(int format, int rows, int vectors, Tile *tile, i64 at, Sum (*sums)[VECTORS], bool asks) {
    UNROLLED(int v = 0; v < vectors * asks; v++) __builtin_prefetch(tile->ahead + v * tile->plane_bytes);
    UNROLLED(int pass = 0; pass < passes(format); pass++) {
        words own[VECTORS];
        UNROLLED(int v = 0; v < vectors; v++) own[v] = weights_of(format, tile->weights + v * tile->plane_bytes, pass);
        EACH_SUM(r, v) multiply_add(format, &sums[r][v], own[v], row_words(tile, r) + at + pass);
    }
    tile->weights += sizeof(words);
    tile->ahead += tile->pace;
}

INLINE void float_tile(int format, int rows, int vectors, Tile tile) {
    Sum sums[LONGEST_TILE][VECTORS];
    EACH_SUM(r, v) sums[r][v].real = splat(0);
    for (i64 at = 0, end = tile.matrix->steps * passes(format); at < end; at += passes(format))
        step(format, rows, vectors, &tile, at, sums, true);
    EACH_SUM(r, v) tile.sums[r][v] = sums[r][v].real;
}

INLINE void scaled_tile(int format, int rows, int vectors, Tile tile) {
    EACH_SUM(r, v) tile.sums[r][v] = splat(0);
    i64 group = tile.matrix->group, end = tile.matrix->inputs, bytes = LANES * scale_bytes(format);
    for (i64 at = 0; at < end; tile.scales += VECTORS * bytes) {
        Sum sums[LONGEST_TILE][VECTORS];
        EACH_SUM(r, v) sums[r][v].real = splat(0);
        for (i64 stop = least(at + group, end); at < stop; at += passes(format))
            step(format, rows, vectors, &tile, at, sums, true);
        ask_for(tile.scales + BYTES_UNDER_WAY / VECTORS, vectors * bytes);
        EACH_SUM(r, v) tile.sums[r][v] += sums[r][v].real * load(scale_type(format), tile.scales + v * bytes);
    }
}

INLINE void integer_tile(int format, int rows, int vectors, Tile tile) {
    EACH_SUM(r, v) tile.sums[r][v] = splat(0);
    i64 blocks = tile.matrix->blocks, end = tile.matrix->groups * blocks * block_words(format), left = blocks;
    for (i64 at = 0; at < end; at += block_words(format)) {
        Sum sums[LONGEST_TILE][VECTORS];
        EACH_SUM(r, v) sums[r][v].real = (floats)(sums[r][v].whole = splat_word(row_words(&tile, r)[at + 1]));
        UNROLLED(int index = 0; index < BLOCK / weights_per_word(format); index++)
            step(format, rows, vectors, &tile, at + 2 + index * passes(format), sums,
                 index * sizeof(words) % CACHE_LINE == 0);
        ask_for(tile.scales + BYTES_UNDER_WAY / VECTORS, vectors * 2 * LANES);
        floats scales[VECTORS];
        UNROLLED(int v = 0; v < vectors; v++) scales[v] = from_float16(tile.scales + v * 2 * LANES);
        EACH_SUM(r, v)
            tile.sums[r][v] += closing(sums[r][v]) * (scales[v] * *(const float *)(row_words(&tile, r) + at));
        if (!--left) {
            tile.scales += PANEL * scale_bytes(format);
            left = blocks;
        }
    }
}

// Few rows take the whole panel at once, to have enough sums under way.
INLINE int tile_vectors(int rows) { return rows <= FEW_ROWS ? VECTORS : VECTORS / 2; }

INLINE void sized_tile(int format, int rows, const Tile *tile) {
    if (rows > tile_rows(format)) return;
    if (format >= INT8)
        integer_tile(format, rows, tile_vectors(rows), *tile);
    else if (format >= FP8)
        scaled_tile(format, rows, tile_vectors(rows), *tile);
    else
        float_tile(format, rows, tile_vectors(rows), *tile);
}

#define ANY_TILE(name, format)                          \
    static void name(int rows, const Tile *tile) {      \
        switch (rows) {                                 \
            case 1: return sized_tile(format, 1, tile); \
            case 2: return sized_tile(format, 2, tile); \
            case 3: return sized_tile(format, 3, tile); \
            case 4: return sized_tile(format, 4, tile); \
            case 5: return sized_tile(format, 5, tile); \
            case 6: return sized_tile(format, 6, tile); \
            case 7: return sized_tile(format, 7, tile); \
            case 8: return sized_tile(format, 8, tile); \
        }                                               \
    }

ANY_TILE(float32_tile, FLOAT32)
ANY_TILE(float16_tile, FLOAT16)
ANY_TILE(bfloat16_tile, BFLOAT16)
ANY_TILE(fp8_tile, FP8)
ANY_TILE(fp4_tile, FP4)
ANY_TILE(int8_tile, INT8)
ANY_TILE(int4_tile, INT4)

static void (*const TILES[])(int, const Tile *) = {float32_tile, float16_tile, bfloat16_tile, fp8_tile,
                                                   fp4_tile,     int8_tile,    int4_tile};

typedef struct {
    i64 panel, first, vectors;  // so many of the panel's vectors, from `first` on
} Piece;

// A single tile reads just behind what it asks for. Several ask for the next panel, each for its share.
static void multiply(const Packed *matrix, Piece piece, const char *inputs, i64 stride, i64 rows, Sums *sums) {
    i64 tiles = parts(rows, tile_rows(matrix->format)), panel_bytes = matrix->steps * sizeof(words);
    Tile tile = {matrix, .plane_bytes = matrix->plane_bytes, .stride = stride, .pace = parts(sizeof(words), tiles)};
    for (i64 v = 0; v < piece.vectors; v += tile_vectors(rows)) {
        tile.weights = (const char *)first_step(matrix, piece.panel, piece.first + v);
        tile.scales = matrix->scales + scale_offset(matrix, piece.panel, 0, (piece.first + v) * LANES);
        tile.ahead = tile.weights + (tiles == 1 ? BYTES_UNDER_WAY / tile_vectors(rows) : panel_bytes);
        for (i64 left = tiles, row = 0; left; left--) {
            i64 own = parts(rows - row, left);
            tile.inputs = inputs + row * stride;
            tile.sums = (Sums *)&sums[row][v];
            TILES[matrix->format](own, &tile);
            tile.ahead += panel_bytes / tiles;
            row += own;
        }
    }
}

// The tiles took every zero point to be the middle code.
static void add_zero_points(const Packed *matrix, Piece piece, const char *inputs, i64 stride, i64 rows, Sums *sums) {
    const char *group_sums = inputs + 4 * matrix->groups * matrix->blocks * block_words(matrix->format);
    for (i64 group = 0; group < matrix->groups; group++)
        for (i64 v = 0; v < piece.vectors; v++) {
            i64 offset = scale_offset(matrix, piece.panel, group, (piece.first + v) * LANES);
            floats shift = from_float16(matrix->zeros + offset) * from_float16(matrix->scales + offset);
            for (i64 r = 0; r < rows; r++) sums[r][v] += shift * ((const float *)(group_sums + r * stride))[group];
        }
}

INLINE void apply_factors(const float *factors, i64 vectors, Sums *sums, i64 rows) {
    for (i64 v = 0; v < vectors; v++) {
        floats own = ((const floats *)factors)[v];
        for (i64 r = 0; r < rows; r++) sums[r][v] *= own;
    }
}

INLINE void apply_gate(Activation gate, Sums *sums, i64 rows) {
    for (i64 r = 0; r < rows; r++)
        UNROLLED(int v = 0; v < VECTORS / 2; v++) sums[r][v] = activated(gate, sums[r][v], sums[r][v + VECTORS / 2]);
}

INLINE void write_sums(i64 type, Rows out, Rows residual, Sums *sums, i64 rows, i64 count) {
    for (i64 r = 0; r < rows; r++)
        EACH_VECTOR(at, count) {
            floats y = sums[r][at / LANES];
            if (residual.data) y += get((Row){residual.data + r * residual.stride, type}, at, count);
            put((Row){out.data + r * out.stride, type}, at, count, y);
        }
}

typedef struct {
    Packed matrix;
    const char *inputs;
    i64 stride, rows;
    i64 pieces;                  // of a panel; 1 in a stack, with a gate, or with few rows
    const int32_t (*blocks)[3];  // in a stack, the matrix, the first row and the rows of each block
    Rows bias;                   // for each matrix
    Activation gate;
    Rows residual, out;  // of one type
} Linear;

KERNEL(linear, Linear) {  // a task is a block of rows and a piece of a panel
    const Packed *matrix = &job->matrix;
    i64 index = task % matrix->panels, part = task / matrix->panels % job->pieces;
    i64 block = task / matrix->panels / job->pieces, which = 0, first, rows;
    if (job->blocks) {
        which = job->blocks[block][0];
        first = job->blocks[block][1];
        rows = job->blocks[block][2];
    } else {  // equally long, so that none is left with few rows
        i64 blocks = parts(job->rows, BLOCK_ROWS);
        first = job->rows * block / blocks;
        rows = job->rows * (block + 1) / blocks - first;
    }
    i64 vectors = VECTORS / job->pieces, width = vectors * LANES >> matrix->gated;
    i64 column = (index * job->pieces + part) * width, count = least(width, matrix->outputs - column);
    if (!rows || count <= 0) return;

    Rows residual = part_of(job->residual, first, column), out = part_of(job->out, first, column);
    for (i64 r = 0; r < rows; r++) {  // these lie far apart, where no hardware would look ahead
        ask_for(row_at(out, r).data, count * item_bytes(out.type));
        if (residual.data) ask_for(row_at(residual, r).data, count * item_bytes(out.type));
    }

    Sums sums[BLOCK_ROWS];
    Piece piece = {which * matrix->panels + index, part * vectors, vectors};
    const char *inputs = job->inputs + first * job->stride;
    const float *factors = matrix->factors ? matrix->factors + piece.panel * PANEL + piece.first * LANES : 0;
    if (factors) ask_for((const char *)factors, vectors * sizeof(floats));
    multiply(matrix, piece, inputs, job->stride, rows, sums);
    if (matrix->zeros) add_zero_points(matrix, piece, inputs, job->stride, rows, sums);
    if (factors) apply_factors(factors, vectors, sums, rows);
    for (i64 half = 0; job->bias.data && half <= matrix->gated; half++)
        EACH_VECTOR(at, count) {
            floats bias = get(from(row_at(job->bias, which), half * matrix->outputs + column), at, count);
            for (i64 r = 0; r < rows; r++) sums[r][(half * width + at) / LANES] += bias;
        }
    if (job->gate.kind == SILU)
        apply_gate((Activation){SILU}, sums, rows);
    else if (job->gate.kind)
        apply_gate(job->gate, sums, rows);
    if (out.type == BFLOAT16 && count == PANEL)
        write_sums(BFLOAT16, out, residual, sums, rows, PANEL);
    else if (out.type == BFLOAT16 && count == PANEL / 2)
        write_sums(BFLOAT16, out, residual, sums, rows, PANEL / 2);
    else
        write_sums(out.type, out, residual, sums, rows, count);
}
