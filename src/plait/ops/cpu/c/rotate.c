// Norms and turns a step's queries and keys, and stores its keys and values.
#include "attention.h"

typedef struct {
    Rows rows;
    i64 head_stride;
} Heads;

typedef struct {
    Attention attention;
    Heads q, k, v;
    Rotary rotary;
    double scale;
    Norm q_norm, k_norm;
    i64 v_norm;
} Rotate;

INLINE Row head_at(Heads heads, i64 token, i64 head) {
    return (Row){heads.rows.data + token * heads.rows.stride + head * heads.head_stride, heads.rows.type};
}

KERNEL(rotate, Rotate) {  // a task is a token and a KV head
    const Attention *attention = &job->attention;
    const Cache *cache = &attention->cache;
    const Batch *batch = &attention->batch;
    i64 token = task / cache->heads, kv_head = task % cache->heads, position = batch->places.positions[token];
    i64 dim = cache->key_dim, group = attention->heads / cache->heads;
    i64 offset = 0;
    if (job->k.rows.data) {  // the entry arrives while the queries are turned
        offset = entry_offset(cache, batch->places.rows[token], kv_head, batch->slots[token]);
        ask_for(cache->keys + offset, dim * item_bytes(cache->type));
        ask_for(cache->values + offset, dim * item_bytes(cache->type));
    }
    floats x[parts(dim, LANES)];
    float key_scale = scale_of(cache->key_scales, kv_head), scale = job->scale * key_scale;
    for (i64 head = kv_head * group; head < (kv_head + 1) * group; head++) {
        read_normed(x, head_at(job->q, token, head), dim, job->q_norm);
        turn((float *)x, &job->rotary, position);
        Row query = as_row(query_at(attention, token, head));
        EACH_VECTOR(at, dim) put(query, at, dim, x[at / LANES] * scale);
    }
    if (!job->k.rows.data) return;
    read_normed(x, head_at(job->k, token, kv_head), dim, job->k_norm);
    turn((float *)x, &job->rotary, position);
    store_entry((Row){cache->keys + offset, cache->type}, x, dim, key_scale);
    read_row(x, head_at(job->v, token, kv_head), dim);
    if (job->v_norm) normalize(x, dim, (Norm){.eps = job->q_norm.eps});
    store_entry((Row){cache->values + offset, cache->type}, x, dim, scale_of(cache->value_scales, kv_head));
}
