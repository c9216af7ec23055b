// What surrounds the products of experts: choosing them, sorting tokens by them, and adding up their results.
//
// A pair is a token and one of its slots. `order` lists the pairs' tokens expert by expert, as the products take them.
#include "dots.h"
#include "functions.h"

typedef struct {
    i64 experts, choices, chosen, shared, shared_gate, sigmoid, groups, kept_groups, group_best, renormalize;
} Routing;

typedef struct {
    Routing routing;
    i64 tokens;
    const int32_t *rows;  // padding has row 0
    Rows logits;
    const float *preferences, *scales;
    int32_t *ids;          // [tokens, slots]; -1 for the identity
    float *weights;        // likewise
    int32_t *order;        // [pairs]; ends in -1
    int32_t *ranks;        // [tokens, slots]; where each pair is in that order
    int32_t (*blocks)[3];  // as `linear` takes them
    i64 most_blocks, block_rows;
} Route;

static void score(float *scores, Row logits, i64 count, bool alone) {
    floats largest = splat(-INFINITY), total = {0};
    EACH_VECTOR(at, count) largest = larger(choose(before(at, count), get(logits, at, count), largest), largest);
    float top = largest_of(largest);
    EACH_VECTOR(at, count) {
        floats x = get(logits, at, count), y = alone ? sigmoid(x) : exponential(x - top);
        put(as_row(scores), at, count, y);
        total += choose(before(at, count), y, splat(0));
    }
    float sum = alone ? 1 : sum_of(total);
    for (i64 at = 0; at < count; at++) scores[at] /= sum;
}

static void drop_groups(float *merits, const Routing *routing) {
    i64 size = routing->choices / routing->groups;
    float own[size], totals[routing->groups];
    for (i64 group = 0; group < routing->groups; group++) {
        memcpy(own, merits + group * size, sizeof own);
        totals[group] = 0;
        for (i64 rank = 0; rank < routing->group_best; rank++)
            totals[group] += merits[group * size + take_best(own, size)];
    }
    for (i64 rank = 0; rank < routing->kept_groups; rank++) take_best(totals, routing->groups);
    for (i64 at = 0; at < routing->choices; at++) merits[at] = isnan(totals[at / size]) ? merits[at] : -INFINITY;
}

KERNEL(route, Route) {  // a task is a token
    const Routing *routing = &job->routing;
    i64 choices = routing->choices, slots = routing->chosen + routing->shared;
    int32_t *ids = job->ids + task * slots;
    float *weights = job->weights + task * slots, scores[choices], merits[choices], total = 0;
    if (!job->rows[task]) {
        for (i64 slot = 0; slot < slots; slot++) {
            ids[slot] = -1;
            weights[slot] = 0;
        }
        return;
    }
    Row logits = row_at(job->logits, task);
    score(scores, logits, choices, routing->sigmoid);
    for (i64 at = 0; at < choices; at++)
        merits[at] = isnan(scores[at]) ? 0 : scores[at] + (job->preferences ? job->preferences[at] : 0);
    if (routing->kept_groups < routing->groups) drop_groups(merits, routing);
    for (i64 slot = 0; slot < routing->chosen; slot++) total += scores[ids[slot] = take_best(merits, choices)];
    for (i64 slot = 0; slot < routing->chosen; slot++) {
        weights[slot] = scores[ids[slot]] / (routing->renormalize ? total + 1e-20f : 1) * job->scales[ids[slot]];
        if (ids[slot] >= routing->experts) ids[slot] = -1;
    }
    for (i64 slot = routing->chosen; slot < slots; slot++) {
        ids[slot] = routing->experts + slot - routing->chosen;
        weights[slot] = routing->shared_gate ? 1 / (1 + expf(-get_one(logits, choices))) : 1;
    }
}

KERNEL(sort_pairs, Route) {  // one task
    i64 slots = job->routing.chosen + job->routing.shared, pairs = job->tokens * slots, end = 0, block = 0;
    int32_t next[job->routing.experts + job->routing.shared];
    memset(next, 0, sizeof next);
    memset(job->order, -1, 4 * pairs);
    memset(job->blocks, 0, job->most_blocks * sizeof *job->blocks);
    for (i64 pair = 0; pair < pairs; pair++)
        if (job->ids[pair] >= 0) next[job->ids[pair]]++;
    for (i64 expert = 0; expert < job->routing.experts + job->routing.shared; expert++) {
        i64 first = end;
        end += next[expert];
        next[expert] = first;
        for (; first < end; first += job->block_rows, block++) {
            job->blocks[block][0] = expert;
            job->blocks[block][1] = first;
            job->blocks[block][2] = least(job->block_rows, end - first);
        }
    }
    for (i64 pair = 0; pair < pairs; pair++) {
        job->ranks[pair] = job->ids[pair] < 0 ? -1 : next[job->ids[pair]]++;
        if (job->ranks[pair] >= 0) job->order[job->ranks[pair]] = pair / slots;
    }
}

typedef struct {
    Rows x;  // normed
    i64 width, slots;
    const int32_t *ranks;
    const float *weights;
    Rows results, residual, out;
} Combine;

KERNEL(combine, Combine) {  // a task is a token
    i64 width = job->width;
    floats sums[parts(width, LANES)];
    if (job->residual.data)
        read_row(sums, row_at(job->residual, task), width);
    else
        memset(sums, 0, sizeof sums);
    for (i64 pair = task * job->slots; pair < (task + 1) * job->slots; pair++) {
        Row result = job->ranks[pair] < 0 ? row_at(job->x, task) : row_at(job->results, job->ranks[pair]);
        EACH_VECTOR(at, width) sums[at / LANES] += job->weights[pair] * get(result, at, width);
    }
    convert(row_at(job->out, task), as_row(sums), width);
}
