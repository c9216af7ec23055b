// Lookups, norms and activations.
#include "functions.h"
#include "step.h"

typedef struct {
    Rows table;
    i64 width, bytes;  // of a row
    const char *indices;
    i64 index_bytes;
    double scale;  // with 1, the rows may be of any type
    Rows out;
} Gather;

KERNEL(gather, Gather) {  // a task is an index
    Row row = row_at(job->table, *(const int32_t *)(job->indices + task * job->index_bytes)),
        out = row_at(job->out, task);
    if (job->scale == 1)
        memcpy(out.data, row.data, job->bytes);
    else
        EACH_VECTOR(at, job->width) put(out, at, job->width, get(row, at, job->width) * (float)job->scale);
}

typedef struct {
    Batch batch;
    Table table;
    Rows rows;
    i64 width;
    const i64 *height, *factors;
    i64 longest, eos;
    double scale;
    Rows out;
} Ngrams;

KERNEL(ngrams, Ngrams) {  // of one table; a task is a token
    i64 row = job->batch.places.rows[task], slot = job->batch.slots[task], root = job->table.lengths[row] - 1;
    const int32_t *tokens = line(job->table.tokens, row), *parents = line(job->table.parents, row);
    i64 hash = job->batch.ids[task] * job->factors[0];
    for (i64 back = 1; back < job->longest; back++) {
        slot = slot > root ? root + parents[slot - root] : slot - 1;
        if (slot < 0 || tokens[slot] == job->eos) break;
        hash += tokens[slot] * job->factors[back];
    }
    Row found = row_at(job->rows, hash % *job->height), out = row_at(job->out, task);
    EACH_VECTOR(at, job->width) put(out, at, job->width, get(found, at, job->width) * (float)job->scale);
}

typedef struct {
    Rows x;
    i64 parts, width;  // of a row, and of a part
    Norm norm;
    Rows gate, residual;
    Row scale;
    Rows out;
} Normalize;

KERNEL(norm, Normalize) {  // a task is a row
    i64 width = job->width;
    float scale = job->scale.data ? get_one(job->scale, 0) : 1;
    floats normed[parts(width, LANES)];
    for (i64 first = 0; first < job->parts * width; first += width) {
        Row gate = from(row_at(job->gate, task), first), residual = from(row_at(job->residual, task), first);
        Row out = from(row_at(job->out, task), first);
        read_normed(normed, from(row_at(job->x, task), first), width, job->norm);
        EACH_VECTOR(at, width) {
            floats y = normed[at / LANES];
            if (gate.data) y *= silu(get(gate, at, width));
            if (residual.data) y += get(residual, at, width);
            put(out, at, width, y * scale);
        }
    }
}

typedef struct {
    Rows x;
    i64 heads, head_stride, width;  // the last of a head
    Activation activation;
    Rows up, out;
} Activate;

KERNEL(activate, Activate) {  // a task is a row
    i64 width = job->width;
    Activation activation = job->activation;
    for (i64 head = 0; head < job->heads; head++) {
        Row x = {row_at(job->x, task).data + head * job->head_stride, job->x.type};
        Row up = from(row_at(job->up, task), head * width), out = from(row_at(job->out, task), head * width);
        EACH_VECTOR(at, width)
            put(out, at, width, activated(activation, get(x, at, width), up.data ? get(up, at, width) : splat(1)));
    }
}

typedef struct {
    Rows x;
    i64 width, parts;
    double limit;
} Cap;

KERNEL(cap, Cap) {  // a task is a part of a row
    i64 length = parts(job->width, job->parts), first = task % job->parts * length;
    i64 count = least(length, job->width - first);
    Row x = from(row_at(job->x, task / job->parts), first);
    EACH_VECTOR(at, count) put(x, at, count, capped(get(x, at, count), job->limit));
}
