// What surrounds attention over latents: queries go down to the latents, and what they gather comes up to values.
#include "attention.h"
#include "dots.h"

enum { TOKENS = 12 };
const i64 plait_latent_tokens = TOKENS;

typedef struct {
    Attention attention;  // its values are the latents, and its result is in float32
    Rows q;
    i64 q_head_stride;
    Rows kv;
    Rotary rotary;
    double scale;
    i64 adjacent;
    Norm norm;
    Rows up;  // each head's rows for keys, and then for values
    i64 plain_dim, value_dim;
    Rows out;
} Latent;

// The part of a query or key that turns.
static void read_turned(float *target, Row source, const Latent *job, i64 token) {
    i64 dim = job->attention.cache.key_dim - job->attention.cache.value_dim;
    float stored[dim + 1];
    convert(as_row(stored), source, dim);
    for (i64 at = 0; at < dim; at++) target[job->adjacent ? at % 2 * (dim / 2) + at / 2 : at] = stored[at];
    turn(target, &job->rotary, job->attention.batch.places.positions[token]);
}

KERNEL(store_latent, Latent) {  // a task is a token
    const Cache *cache = &job->attention.cache;
    const Batch *batch = &job->attention.batch;
    floats entry[parts(cache->key_dim, LANES)];
    read_normed(entry, row_at(job->kv, task), cache->value_dim, job->norm);
    read_turned((float *)entry + cache->value_dim, from(row_at(job->kv, task), cache->value_dim), job, task);
    Row stored = {cache->keys + entry_offset(cache, batch->places.rows[task], 0, batch->slots[task]), cache->type};
    store_entry(stored, entry, cache->key_dim, scale_of(cache->key_scales, 0));
}

INLINE Row query_head(const Latent *job, i64 token, i64 head) {
    return (Row){row_at(job->q, token).data + head * job->q_head_stride, job->q.type};
}

KERNEL(absorb, Latent) {  // a task is TOKENS tokens and a head, as in the next
    const Attention *attention = &job->attention;
    i64 head = task % attention->heads, first = task / attention->heads * TOKENS, rank = attention->cache.value_dim;
    i64 count = least(TOKENS, attention->batch.tokens - first), top = head * (job->plain_dim + job->value_dim);
    floats sums[count][parts(rank, LANES)];
    Scores weights[TOKENS];
    Chunk chunk;
    memset(sums, 0, sizeof sums);
    for (i64 at = 0; at < job->plain_dim; at += CHUNK) {
        chunk_of(&chunk, job->up, rank, top + at, top + job->plain_dim);
        for (i64 t = 0; t < count; t++)
            convert(as_row(weights[t]), from(query_head(job, first + t, head), at), chunk.count);
        mix(sums[0], weights, count, &chunk, 0);
    }
    for (i64 t = 0; t < count; t++) {
        float *query = memcpy(query_at(attention, first + t, head), sums[t], 4 * rank);
        read_turned(query + rank, from(query_head(job, first + t, head), job->plain_dim), job, first + t);
        i64 dim = attention->cache.key_dim;
        float scale = job->scale * scale_of(attention->cache.key_scales, 0);
        EACH_VECTOR(at, dim) put(as_row(query), at, dim, get(as_row(query), at, dim) * scale);
    }
}

KERNEL(lift, Latent) {
    const Attention *attention = &job->attention;
    i64 head = task % attention->heads, first = task / attention->heads * TOKENS, rank = attention->cache.value_dim;
    i64 count = least(TOKENS, attention->batch.tokens - first),
        top = (head + 1) * job->plain_dim + head * job->value_dim;
    floats mixed[count][parts(rank, LANES)];
    Scores values[TOKENS];
    Chunk chunk;
    for (i64 t = 0; t < count; t++) read_row(mixed[t], from(row_at(attention->out, first + t), head * rank), rank);
    for (i64 at = 0; at < job->value_dim; at += CHUNK) {
        chunk_of(&chunk, job->up, rank, top + at, top + job->value_dim);
        dots(values, mixed[0], count, &chunk, 0);
        for (i64 t = 0; t < count; t++)
            convert(from(row_at(job->out, first + t), head * job->value_dim + at), as_row(values[t]), chunk.count);
    }
}
