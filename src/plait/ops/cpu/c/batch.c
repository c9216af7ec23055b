// Reads a step's inputs from the token table and writes its results back, drafts included.
#include "step.h"

typedef struct {
    Batch batch;
    Table table;
} Prepare;

static void prepare_token(const Batch *batch, const Table *table, i64 sequence, i64 token) {
    const Layout *layout = &batch->layout;
    i64 row = layout->rows[sequence], start = layout->starts[sequence], root = table->lengths[row] - 1;
    i64 slot = start + token - layout->offsets[sequence], position = slot;
    uint64_t ancestors = 1;
    if (sequence < layout->sizes->decodes) {  // all three have counted from the root so far
        start = least(start, 1);
        position = least(position, 0);
        ancestors = ((uint64_t)1 << (position - start + 1)) - 1;
        for (i64 node = slot; node > 0; node = line(table->parents, row)[node], position++)
            ancestors |= (uint64_t)1 << (node - start);
        start += root;
        slot += root;
        position += root;
    }
    batch->ids[token] = line(table->tokens, row)[slot];
    if (batch->frozen) {
        start = slot = position = root - 1;
        ancestors = 1;
    }
    batch->places.rows[token] = row;
    batch->places.positions[token] = position;
    batch->slots[token] = slot;
    batch->starts[token] = start;
    batch->ancestors[token] = ancestors;
}

KERNEL(prepare, Prepare) {  // one task, as in all below that do not say otherwise
    const Batch *batch = &job->batch;
    i64 token = 0;
    for (i64 sequence = 0; sequence < batch->layout.sizes->sequences; sequence++)
        for (; token < batch->layout.offsets[sequence + 1]; token++) prepare_token(batch, &job->table, sequence, token);
    for (; token < batch->tokens; token++) {
        batch->ids[token] = batch->places.rows[token] = batch->places.positions[token] = 0;
        batch->slots[token] = batch->starts[token] = 0;
        batch->ancestors[token] = 1;
    }
}

typedef struct {
    Layout layout;
    i64 room;  // for sequences
    Table table;
    Layout out;
    int32_t *last;
} CatchUp;

KERNEL(catch_up, CatchUp) {
    i64 end = job->out.offsets[0] = 0;
    for (i64 sequence = 0; sequence < job->room; sequence++) {
        bool live = sequence < job->layout.sizes->decodes;
        i64 row = live ? job->layout.rows[sequence] : 0, length = job->table.lengths[row];
        i64 count = live ? length - job->table.followed[row] : 0;
        job->table.followed[row] = length;
        end += count;
        job->out.rows[sequence] = row;
        job->out.starts[sequence] = 1 - count;
        job->out.offsets[sequence + 1] = end;
        job->last[sequence] = live ? end - 1 : 0;
    }
    *job->out.sizes = (Sizes){job->layout.sizes->sequences, job->layout.sizes->decodes, end};
}

typedef struct {
    const int32_t *tokens;
    i64 count;
    Places places;
    Table table;
} Commit;

KERNEL(commit, Commit) {
    for (i64 sample = 0; sample < job->count; sample++) {
        i64 row = job->places.rows[sample], position = job->places.positions[sample];
        line(job->table.tokens, row)[position + 1] = job->tokens[sample];
        job->table.lengths[row] = position + 2;
    }
}

typedef struct {
    const int32_t *rows;
    Table table;
    i64 count, shortest, longest;
} LookUp;

KERNEL(look_up, LookUp) {  // a task is a row
    i64 row = job->rows[task], length = job->table.lengths[row], best = 0, first = length - 1;
    int32_t *tokens = line(job->table.tokens, row);
    for (i64 end = length - 2; end >= 0 && best < job->longest; end--) {
        i64 matched = 0;
        while (matched < job->longest && matched <= end && tokens[end - matched] == tokens[length - 1 - matched])
            matched++;
        if (matched > best && matched >= job->shortest) {
            best = matched;
            first = end + 1;
        }
    }
    for (i64 draft = 0; draft < job->count; draft++) tokens[length + draft] = tokens[first + draft];
    job->table.offered[row] = best ? job->count : 0;
}

typedef struct {
    const int32_t *sampled;
    Places places;
    const int32_t *spans;
    Table table;
    i64 nodes;
    Grid paths;
} Accept;

KERNEL(accept, Accept) {  // a task is a sequence
    i64 first = job->spans[task], row = job->places.rows[first], root = job->places.positions[first], last = 0;
    int32_t *tokens = line(job->table.tokens, row) + root, *parents = line(job->table.parents, row);
    const int32_t *sampled = job->sampled + first;
    Path *path = memset(line(job->paths, task), 0, sizeof(Path) + 2 * job->nodes * sizeof(int32_t));
    *path = (Path){row, root, 1, least(job->spans[task + 1] - first - 1, job->table.offered[row])};
    for (i64 node = 1; node <= path->offered; node++)
        if (parents[node] == last && tokens[node] == sampled[last]) path->nodes[path->length++] = last = node;
    for (i64 at = 0; at < path->length; at++) tokens[1 + at] = path->nodes[job->nodes + at] = sampled[path->nodes[at]];
    job->table.lengths[row] = root + 1 + path->length;
    path->last_sample = first + last;
}
