// Products with matrices that are not packed: small ones, and an output layer of which only a few rows are read.
#include "dots.h"

enum { ROWS = 12 };
const i64 plait_plain_rows = ROWS, plait_chunk = CHUNK;

typedef struct {
    Rows x;
    i64 rows, inputs;
    Norm norm;
    Rows weight;
    i64 outputs;
    Row bias;
    i64 biased;  // outputs
    Rows out;
} Plain;

KERNEL(plain, Plain) {  // a task is ROWS rows and CHUNK outputs
    i64 chunks = parts(job->outputs, CHUNK), first = task / chunks * ROWS, rows = least(ROWS, job->rows - first);
    i64 column = task % chunks * CHUNK;
    floats x[rows][parts(job->inputs, LANES)];
    Scores scores[ROWS];
    Chunk chunk;
    for (i64 r = 0; r < rows; r++) read_normed(x[r], row_at(job->x, first + r), job->inputs, job->norm);
    chunk_of(&chunk, job->weight, job->inputs, column, job->outputs);
    dots(scores, x[0], rows, &chunk, 0);
    for (i64 r = 0; r < rows; r++)
        EACH_VECTOR(at, chunk.count) {
            floats y = get(as_row(scores[r]), at, chunk.count) + get(job->bias, column + at, job->biased);
            put(row_at(job->out, first + r), column + at, job->outputs, y);
        }
}

typedef struct {
    Rows x, scores, weight;
    i64 inputs, clusters, size, chosen;
    const int32_t *members;
    int32_t *best;  // [rows, chosen]
    Rows out;
} Clusters;

KERNEL(choose_clusters, Clusters) {  // a task is a row
    float scores[job->clusters];
    convert(as_row(scores), row_at(job->scores, task), job->clusters);
    for (i64 cluster = 0; cluster < job->clusters; cluster++)
        scores[cluster] = isnan(scores[cluster]) ? 0 : scores[cluster];
    for (i64 rank = 0; rank < job->chosen; rank++)
        job->best[task * job->chosen + rank] = take_best(scores, job->clusters);
    Row out = row_at(job->out, task);
    i64 vocabulary = job->clusters * job->size;
    EACH_VECTOR(at, vocabulary) put(out, at, vocabulary, splat(-INFINITY));
}

KERNEL(score_clusters, Clusters) {  // a task is one of a row's best clusters
    i64 row = task / job->chosen;
    const int32_t *members = job->members + job->best[task] * job->size;
    floats x[parts(job->inputs, LANES)];
    read_row(x, row_at(job->x, row), job->inputs);
    for (i64 first = 0; first < job->size; first += CHUNK) {
        Chunk chunk = {job->weight.type, job->inputs, least(CHUNK, job->size - first)};
        Scores scores;
        for (i64 k = 0; k < chunk.count; k++) chunk.rows[k] = row_at(job->weight, members[first + k]).data;
        dots(&scores, x, 1, &chunk, 0);
        for (i64 k = 0; k < chunk.count; k++)
            store_few(from(row_at(job->out, row), members[first + k]), 1, splat(scores[k]));
    }
}
