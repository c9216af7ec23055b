// Attention of prompt chunks. Each lane holds a query of its own, so that the softmax needs no sums across lanes and
// the cache needs no transposing.
#include "attention.h"

enum { QUERIES = 96, KEYS = 32, WIDE = 3, TALL = 4, BUNDLE = WIDE * LANES, BUNDLES = QUERIES / BUNDLE };
const i64 plait_queries = QUERIES;

typedef floats Bundle[WIDE];  // one number for each of BUNDLE queries

#define EACH_WIDE(v) UNROLLED(int v = 0; v < WIDE; v++)

typedef struct {
    Bundle largest, total;
    ints slots[WIDE];
    i64 first_slot, last_slot;
} Softmax;

// out[i] = out[i] * kept + the sum over j of numbers[i * across + j * along] * bundles[j], for TALL values of i.
INLINE void tile(Bundle *out, const floats *kept, const float *numbers, i64 across, i64 along, Bundle *bundles,
                 i64 count) {
    Bundle sums[TALL];
    UNROLLED(int i = 0; i < TALL; i++)
        EACH_WIDE(v) sums[i][v] = kept ? out[i][v] * kept[v] : splat(0);
    for (i64 j = 0; j < count; j++, numbers += along)
        UNROLLED(int i = 0; i < TALL; i++)
            EACH_WIDE(v) sums[i][v] += numbers[i * across] * bundles[j][v];
    UNROLLED(int i = 0; i < TALL; i++)
        EACH_WIDE(v) out[i][v] = sums[i][v];
}

// Turns the scores of the keys from `first` on into weights, and gives the factor for what was summed before.
static void weigh(Softmax *softmax, Bundle *scores, i64 first, i64 count, const Attention *job, Bundle kept) {
    bool hidden = first + count > softmax->first_slot + 1 || softmax->last_slot - first >= job->window;
    float cap = job->cap;
    EACH_WIDE(v) {
        floats largest = softmax->largest[v], total = {0};
        for (i64 k = 0; k < count; k++) {
            floats score = cap ? capped(scores[k][v], cap) : scores[k][v];
            words distance = (words)softmax->slots[v] - (uint32_t)(first + k);
            if (hidden) score = choose(distance < (uint32_t)job->window, score, splat(-INFINITY));
            largest = larger(scores[k][v] = score, largest);
        }
        for (i64 k = 0; k < count; k++) total += scores[k][v] = exponential(scores[k][v] - largest);
        kept[v] = exponential(softmax->largest[v] - largest);
        softmax->largest[v] = largest;
        softmax->total[v] = softmax->total[v] * kept[v] + total;
    }
}

// The queries of a KV head are numbered token by token. These belong to one sequence.
static void attend(const Attention *job, i64 kv_head, i64 first_query, i64 count) {
    const Cache *cache = &job->cache;
    i64 group = job->heads / cache->heads, key_dim = cache->key_dim, value_dim = cache->value_dim;
    i64 key_vectors = parts(key_dim, LANES), value_vectors = parts(value_dim, LANES), bundles = parts(count, BUNDLE);
    Bundle queries[bundles][key_dim], sums[bundles][value_vectors * LANES], scores[KEYS], kept;
    floats keys[KEYS][key_vectors], values[KEYS][value_vectors];
    Softmax softmaxes[BUNDLES];
    memset(sums, 0, sizeof sums);
    memset(keys, 0, sizeof keys);
    for (i64 q = 0; q < bundles * BUNDLE; q++) {
        i64 own = first_query + least(q, count - 1), token = own / group, head = kv_head * group + own % group;
        Softmax *softmax = &softmaxes[q / BUNDLE];
        i64 lane = q % BUNDLE, slot = softmax->last_slot = job->batch.slots[token];
        if (!lane) softmax->first_slot = slot;
        ((int32_t *)softmax->slots)[lane] = slot;
        ((float *)softmax->largest)[lane] = job->sinks ? job->sinks[head] : NO_SCORE;
        ((float *)softmax->total)[lane] = job->sinks != 0;
        const float *query = query_at(job, token, head);
        for (i64 d = 0; d < key_dim; d++) ((float *)queries[q / BUNDLE][d])[lane] = query[d];
    }

    i64 row = job->batch.places.rows[first_query / group], end = softmaxes[bundles - 1].last_slot + 1;
    for (i64 first = most(softmaxes[0].first_slot + 1 - job->window, 0); first < end; first += KEYS) {
        for (i64 k = 0; k < KEYS && first + k < end; k++) {
            i64 offset = entry_offset(cache, row, kv_head, first + k);
            read_row(keys[k], (Row){cache->keys + offset, cache->type}, key_dim);
            read_row(values[k], (Row){cache->values + offset, cache->type}, value_dim);
        }
        for (i64 b = 0; b < bundles; b++) {
            i64 seen = least(KEYS, softmaxes[b].last_slot + 1 - first);
            if (seen <= 0) continue;
            for (i64 k = 0; k < seen; k += TALL)
                tile(scores + k, 0, (float *)keys[k], key_vectors * LANES, 1, queries[b], key_dim);
            weigh(&softmaxes[b], scores, first, seen, job, kept);
            for (i64 d = 0; d < value_dim; d += TALL)
                tile(sums[b] + d, kept, (float *)values + d, 1, value_vectors * LANES, scores, seen);
        }
    }

    float scale = scale_of(cache->value_scales, kv_head);
    for (i64 q = 0; q < count; q++) {
        i64 own = first_query + q, head = kv_head * group + own % group, lane = q % BUNDLE;
        float *out = (float *)values, factor = scale / ((float *)softmaxes[q / BUNDLE].total)[lane];
        for (i64 d = 0; d < value_dim; d++) out[d] = ((float *)sums[q / BUNDLE][d])[lane] * factor;
        convert(from(row_at(job->out, own / group), head * value_dim), as_row(out), value_dim);
    }
}

KERNEL(prefill, Attention) {  // a task is a KV head and QUERIES of its queries, the later and costlier ones first
    const Batch *batch = &job->batch;
    const int32_t *rows = batch->places.rows;
    i64 group = job->heads / job->cache.heads, blocks = parts(batch->tokens * group, QUERIES),
        block = blocks - 1 - task % blocks;
    i64 first = most(block * QUERIES, batch->layout.sizes->decode_tokens * group);
    for (i64 end = least((block + 1) * QUERIES, live_tokens(batch) * group), next = first; first < end; first = next) {
        while (next < end && rows[next / group] == rows[first / group]) next++;
        attend(job, task / blocks, first, next - first);
    }
}
