// Attention of decode and verify rows, token by token. The heads that share K and V read them together.
//
// A token's keys are cut into at most PARTS by their number alone, so its result does not depend on its batch.
#include "attention.h"
#include "dots.h"

enum { PARTS = 8 };
const i64 plait_parts = PARTS;

typedef struct {
    Attention attention;
    float *partial;  // [tokens, heads, PARTS]: the largest score, the sum of the weights, and the weighted values
} Decode;

// A token sees the keys from `first` to `end` of a list: the committed slots, and then its ancestors.
typedef struct {
    i64 row, committed, first, end, part_length;
    int32_t nodes[64];
} Seen;

static void find_seen(Seen *seen, const Attention *job, i64 token) {
    const Batch *batch = &job->batch;
    seen->row = batch->places.rows[token];
    seen->committed = batch->drafts ? batch->starts[token] : batch->slots[token] + 1;
    seen->end = seen->committed + (batch->drafts ? list_bits(batch->ancestors[token], seen->nodes) : 0);
    seen->first = most(seen->end - job->window, 0);
    seen->part_length = parts(seen->end - seen->first, PARTS * CHUNK) * CHUNK;
}

static void find_keys(Chunk *keys, const Cache *cache, const Seen *seen, i64 head, i64 first, i64 end) {
    keys->type = cache->type;
    keys->width = cache->key_dim;
    keys->count = most(least(CHUNK, end - first), 0);
    for (i64 k = 0, at = first; k < keys->count; k++, at++) {
        i64 slot = at < seen->committed ? at : seen->committed + seen->nodes[at - seen->committed];
        keys->rows[k] = cache->keys + entry_offset(cache, seen->row, head, slot);
    }
}

INLINE float *partial_at(const Decode *job, i64 token, i64 head, i64 part) {
    return job->partial + ((token * job->attention.heads + head) * PARTS + part) * (2 + job->attention.cache.value_dim);
}

// Turns scores into weights under the largest score so far, and gives the factor for what was summed before.
static float weigh(Scores scores, i64 count, float cap, float *largest, floats *total) {
    floats *own = (floats *)scores, top = splat(*largest);
    EACH_VECTOR(at, count) {
        floats x = choose(before(at, count), own[at / LANES], splat(0));
        x = own[at / LANES] = choose(before(at, count), cap ? capped(x, cap) : x, splat(-INFINITY));
        top = larger(x, top);
    }
    float now = largest_of(top), factor = exponential(splat(*largest - now))[0];
    *largest = now;
    *total *= factor;
    EACH_VECTOR(at, count) *total += own[at / LANES] = exponential(own[at / LANES] - now);
    return factor;
}

KERNEL(decode, Decode) {  // a task is a token, a KV head and a part
    const Attention *attention = &job->attention;
    const Cache *cache = &attention->cache;
    i64 token = task / PARTS / cache->heads, kv_head = task / PARTS % cache->heads, part = task % PARTS;
    if (token >= attention->batch.layout.sizes->decode_tokens) return;
    Seen seen;
    find_seen(&seen, attention, token);
    i64 first = seen.first + part * seen.part_length, end = least(first + seen.part_length, seen.end);
    if (first >= end) return;

    i64 group = attention->heads / cache->heads, vectors = parts(cache->value_dim, LANES);
    floats queries[group][parts(cache->key_dim, LANES)], sums[group][vectors], totals[group];
    Scores scores[group];
    float largest[group];
    Chunk keys, values = {cache->type, cache->value_dim};
    find_keys(&keys, cache, &seen, kv_head, first, end);
    for (i64 k = 0; !part && k < keys.count; k++)  // a later part's were asked for by the one before it
        ask_for(keys.rows[k], keys.width * item_bytes(keys.type));
    memset(sums, 0, sizeof sums);
    memset(totals, 0, sizeof totals);
    for (i64 q = 0; q < group; q++) {
        read_row(queries[q], as_row(query_at(attention, token, kv_head * group + q)), cache->key_dim);
        largest[q] = NO_SCORE;
    }
    for (; first < end; first += CHUNK) {
        values.count = keys.count;
        for (i64 k = 0; k < keys.count; k++) values.rows[k] = cache->values + (keys.rows[k] - cache->keys);
        dots(scores, queries[0], group, &keys, &values);
        for (i64 q = 0; q < group; q++) {
            float factor = weigh(scores[q], values.count, attention->cap, &largest[q], &totals[q]);
            for (i64 v = 0; v < vectors; v++) sums[q][v] *= factor;
        }
        find_keys(&keys, cache, &seen, kv_head, first + CHUNK, seen.end);
        mix(sums[0], scores, group, &values, &keys);
    }
    for (i64 q = 0; q < group; q++) {
        float *partial = partial_at(job, token, kv_head * group + q, part);
        partial[0] = largest[q];
        partial[1] = sum_of(totals[q]);
        memcpy(partial + 2, sums[q], 4 * cache->value_dim);
    }
}

KERNEL(merge, Decode) {  // a task is a token and a KV head
    const Attention *attention = &job->attention;
    i64 token = task / attention->cache.heads, group = attention->heads / attention->cache.heads;
    if (token >= attention->batch.layout.sizes->decode_tokens) return;
    Seen seen;
    find_seen(&seen, attention, token);
    i64 count = parts(seen.end - seen.first, seen.part_length), dim = attention->cache.value_dim;
    float scale = scale_of(attention->cache.value_scales, task % attention->cache.heads);
    for (i64 head = task % attention->cache.heads * group, end = head + group; head < end; head++) {
        float sink = attention->sinks ? attention->sinks[head] : -INFINITY, largest = sink, weights[PARTS];
        const float *partial[PARTS];
        for (i64 p = 0; p < count; p++) {
            partial[p] = partial_at(job, token, head, p);
            largest = fmaxf(largest, partial[p][0]);
        }
        float total = attention->sinks ? expf(sink - largest) : 0;
        for (i64 p = 0; p < count; p++) {
            weights[p] = expf(partial[p][0] - largest);
            total += weights[p] * partial[p][1];
        }
        Row out = from(row_at(attention->out, token), head * dim);
        EACH_VECTOR(at, dim) {
            floats sum = {0};
            for (i64 p = 0; p < count; p++) sum += weights[p] * get(as_row(partial[p] + 2), at, dim);
            put(out, at, dim, sum * (scale / total));
        }
    }
}
