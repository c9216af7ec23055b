// The short convolution and the gated delta rule, token by token. Tentative tokens only write the log.
#include "dots.h"
#include "functions.h"
#include "step.h"

enum { CHANNELS = 512 };
const i64 plait_channels = CHANNELS;

// A page or a node of the log is some rows: the taps of a tail, or the heads of a state.
typedef struct {
    char *data;
    i64 type, page_stride, layer_stride;
    Grid table;
    char *log;
    i64 log_row_stride, log_layer_stride, node_stride, log_head_stride;
} States;

INLINE char *state_of(const States *states, i64 row, i64 layer) {
    return states->data + line(states->table, row)[0] * states->page_stride + layer * states->layer_stride;
}

INLINE Rows log_of(const States *states, i64 row, i64 layer, i64 head) {
    i64 offset = row * states->log_row_stride + layer * states->log_layer_stride + head * states->log_head_stride;
    return (Rows){states->log + offset, states->type, states->node_stride};
}

// Row `at` of a path's inputs, which are the listed ones of `inputs` or else all. Before the first comes the tail.
INLINE Row input_at(Rows tail, i64 kept, Rows inputs, const int32_t *nodes, i64 at) {
    return at < 0 ? row_at(tail, kept + at) : row_at(inputs, nodes ? nodes[at] : at);
}

static void advance_tail(Rows tail, i64 kept, i64 width, Rows inputs, const int32_t *nodes, i64 count) {
    for (i64 at = 0; at < kept; at++)
        convert(row_at(tail, at), input_at(tail, kept, inputs, nodes, count - kept + at), width);
}

typedef struct {
    Batch batch;
    i64 sequences;  // at most
    Rows x;
    i64 channels;
    Rows taps;  // of each token, or with no stride of all
    i64 count, tap_stride;
    States tails;
    Rows out;
} Convolve;

KERNEL(convolve, Convolve) {  // a task is CHANNELS channels and a sequence
    const Layout *layout = &job->batch.layout;
    i64 sequence = task % job->sequences, column = task / job->sequences * CHANNELS, kept = job->count - 1;
    if (sequence >= layout->sizes->sequences) return;
    i64 row = layout->rows[sequence], first = layout->offsets[sequence], end = layout->offsets[sequence + 1];
    i64 width = least(CHANNELS, job->channels - column);
    bool tentative = job->batch.tentative && sequence < layout->sizes->decodes;
    Rows tail = {state_of(&job->tails, row, 0), job->tails.type, job->channels * item_bytes(job->tails.type)};
    Rows x = part_of(job->x, first, column);
    Rows inputs = tentative ? part_of(log_of(&job->tails, row, 0, 0), 0, column) : x;
    tail = part_of(tail, 0, column);
    for (i64 token = first; token < end; token++) {
        int32_t nodes[64];
        i64 length = tentative ? list_bits(job->batch.ancestors[token], nodes) : token - first + 1;
        if (tentative) convert(row_at(inputs, nodes[length - 1]), row_at(x, token - first), width);
        floats sums[CHANNELS / LANES] = {0};
        for (i64 tap = 0; tap <= kept; tap++) {
            Row input = input_at(tail, kept, inputs, tentative ? nodes : 0, length - 1 - kept + tap);
            Row taps = from((Row){row_at(job->taps, token).data + tap * job->tap_stride, job->taps.type}, column);
            EACH_VECTOR(at, width) sums[at / LANES] += get(input, at, width) * get(taps, at, width);
        }
        Row out = from(row_at(job->out, token), column);
        EACH_VECTOR(at, width) put(out, at, width, silu(sums[at / LANES]));
    }
    if (!tentative) advance_tail(tail, kept, width, x, 0, end - first);
}

typedef struct {
    States states;
    i64 heads, value_dim, key_dim;
} Rule;

// state = state * decay + outer(updates, key), for `count` of a head's rows.
static void update(float *state, i64 count, i64 key_dim, float decay, const float *updates, const float *key) {
    for (i64 r = 0; r < count; r++, state += key_dim) {
        float own = updates[r];
        EACH_VECTOR(at, key_dim)
            put(as_row(state), at, key_dim,
                get(as_row(state), at, key_dim) * decay + own * get(as_row(key), at, key_dim));
    }
}

// A record of the log has the key, the updates and the decay. `state` holds the head's rows from `first` on.
static void replay(const Rule *rule, float *state, i64 first, i64 count, Rows log, const int32_t *nodes, i64 length) {
    for (i64 at = 0; at < length; at++) {
        const float *key = (const float *)row_at(log, nodes[at]).data, *updates = key + rule->key_dim;
        update(state, count, rule->key_dim, updates[rule->value_dim], updates + first, key);
    }
}

INLINE float *head_state(const Rule *rule, i64 row, i64 layer, i64 head) {
    return (float *)state_of(&rule->states, row, layer) + head * rule->value_dim * rule->key_dim;
}

static void read_with_length(floats *target, Row source, i64 dim, float length) {
    read_row(target, source, dim);
    float factor = length / sqrtf(sum_of_squares(target, dim) + 1e-6f);
    EACH_VECTOR(at, dim) target[at / LANES] *= factor;
}

typedef struct {
    Batch batch;
    i64 sequences;  // at most
    Rule rule;
    i64 key_heads;
    Rows q, k, v, a, b;
    const float *log_rate, *bias;
} Delta;

// One token and the rows of a head's state from `first` on, which are independent of the others. The result replaces v.
static void one_token(const Delta *job, i64 token, i64 head, i64 first, const Chunk *state, float *record) {
    const Rule *rule = &job->rule;
    i64 dim = rule->key_dim, column = head / (rule->heads / job->key_heads) * dim, count = state->count;
    floats both[2][parts(dim, LANES)], overlap = {0};
    read_with_length(both[0], from(row_at(job->k, token), column), dim, 1);
    read_with_length(both[1], from(row_at(job->q, token), column), dim, 1 / sqrtf(dim));
    EACH_VECTOR(at, dim) overlap += both[0][at / LANES] * both[1][at / LANES];
    float a = get_one(row_at(job->a, token), head) + job->bias[head], softplus = a > 20 ? a : log1pf(expf(a));
    float decay = expf(-expf(job->log_rate[head]) * softplus), along = sum_of(overlap);
    float strength = 1 / (1 + expf(-get_one(row_at(job->b, token), head)));

    // The new state's product with the query follows from the old one's, so the state is read only twice.
    Scores products[2], updates;
    dots(products, both[0], 2, state, 0);
    Row v = from(row_at(job->v, token), head * rule->value_dim + first);
    EACH_VECTOR(at, count) {
        floats own = (get(v, at, count) - decay * get(as_row(products[0]), at, count)) * strength;
        put(as_row(updates), at, count, own);
        put(v, at, count, decay * get(as_row(products[1]), at, count) + own * along);
    }
    update((float *)state->rows[0], count, dim, decay, updates, (float *)both[0]);
    if (!record) return;
    memcpy(record, both[0], 4 * dim);
    memcpy(record + dim + first, updates, 4 * count);
    record[dim + rule->value_dim] = decay;
}

KERNEL(delta, Delta) {  // a task is a head and a sequence
    const Layout *layout = &job->batch.layout;
    const Rule *rule = &job->rule;
    i64 sequence = task % job->sequences, head = task / job->sequences, dim = rule->key_dim;
    if (sequence >= layout->sizes->sequences) return;
    i64 row = layout->rows[sequence];
    bool tentative = job->batch.tentative && sequence < layout->sizes->decodes;
    Rows log = log_of(&rule->states, row, 0, head);
    floats trial[CHUNK * dim / LANES];
    for (i64 first = 0; first < rule->value_dim; first += CHUNK) {
        float *stored = head_state(rule, row, 0, head) + first * dim;
        Chunk state;
        chunk_of(&state, (Rows){tentative ? (char *)trial : (char *)stored, FLOAT32, 4 * dim}, dim, 0,
                 rule->value_dim - first);
        uint64_t held = -1;  // the nodes that the trial has taken in
        for (i64 token = layout->offsets[sequence]; token < layout->offsets[sequence + 1]; token++) {
            float *record = 0;
            if (tentative) {
                int32_t nodes[64];
                uint64_t ancestors = job->batch.ancestors[token];
                i64 last = list_bits(ancestors, nodes) - 1;
                if (held != (ancestors ^ (uint64_t)1 << nodes[last]))
                    replay(rule, memcpy(trial, stored, 4 * state.count * dim), first, state.count, log, nodes, last);
                held = ancestors;
                record = (float *)row_at(log, nodes[last]).data;
            }
            one_token(job, token, head, first, &state, record);
        }
    }
}

typedef struct {
    Grid paths;
    i64 layers;
    Rule rule;
    States tails;
    i64 kept, channels;
} Fold;

KERNEL(fold, Fold) {  // a task is a sequence, a layer, and a head or after them the tail
    const Rule *rule = &job->rule;
    i64 head = task % (rule->heads + 1), layer = task / (rule->heads + 1) % job->layers;
    const Path *path = (const Path *)line(job->paths, task / (rule->heads + 1) / job->layers);
    if (head == rule->heads) {
        Rows tail = {state_of(&job->tails, path->row, layer), job->tails.type,
                     job->channels * item_bytes(job->tails.type)};
        return advance_tail(tail, job->kept, job->channels, log_of(&job->tails, path->row, layer, 0), path->nodes,
                            path->length);
    }
    Rows log = log_of(&rule->states, path->row, layer, head);
    replay(rule, head_state(rule, path->row, layer, head), 0, rule->value_dim, log, path->nodes, path->length);
}
