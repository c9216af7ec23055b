// From scores to tokens. In every kernel a task is a sample.
#include "functions.h"
#include "step.h"

typedef struct {
    Rows scores;
    i64 vocabulary;
    Places places;
    Table table;
} Samples;

// NaN, and what lies past the end, is minus infinity.
INLINE floats clean(Row scores, i64 at, i64 end) {
    floats lowest = splat(-INFINITY), x = larger(get(scores, at, end), lowest);
    return at + LANES > end ? choose(before(at, end), x, lowest) : x;
}

static float highest(Row scores, i64 count) {
    floats largest = splat(-INFINITY);
    EACH_VECTOR(at, count) largest = larger(clean(scores, at, count), largest);
    return largest_of(largest);
}

// A float's bits with those of a negative one inverted sort as the floats do. Minus zero becomes zero first.
INLINE words sorting_keys(floats x) { return (words)(x + 0) ^ ((words)((ints)(x + 0) >> 31) | 0x80000000); }
INLINE float from_key(uint32_t key) { return ((floats)splat_word(key >> 31 ? key ^ 0x80000000 : ~key))[0]; }

// The highest score such that those from it up weigh `wanted`, among the scores from `floor` up. Without a temperature
// each weighs 1. With one it weighs its probability, and `wanted` is a share. A pass settles 11 bits of the answer.
static float threshold(Row scores, i64 count, float floor, double wanted, float top, float temperature) {
    uint32_t found = 0, settled = 0;
    for (int shift = 21; settled != UINT32_MAX; settled |= 2047u << shift, shift = shift > 11 ? shift - 11 : 0) {
        double bins[2048] = {0}, total = 0;
        EACH_VECTOR(at, count) {
            floats x = clean(scores, at, count);
            words keys = sorting_keys(x);
            ints counted = ((keys & settled) == found) & (x >= floor) & before(at, count);
            if (!any(counted)) continue;
            floats weights = choose(counted, temperature ? exponential((x - top) / temperature) : splat(1), splat(0));
            words own = keys >> shift & 2047;
            for (int lane = 0; lane < LANES; lane++) bins[own[lane]] += weights[lane];
        }
        if (temperature && !settled) {
            for (int bin = 0; bin < 2048; bin++) total += bins[bin];
            wanted *= total;
        }
        uint32_t reached = 0;
        for (int bin = 2047; bin >= 0; bin--) {
            if (!(bins[bin] > 0)) continue;
            reached = bin;
            if (bins[bin] >= wanted) break;
            wanted -= bins[bin];
        }
        found |= reached << shift;
    }
    return fmaxf(from_key(found), floor);
}

typedef struct {
    Samples samples;
    float *floors;
} Cutoff;

KERNEL(cutoff, Cutoff) {
    const Table *table = &job->samples.table;
    i64 row = job->samples.places.rows[task], count = job->samples.vocabulary, top_k = table->top_k[row];
    Row scores = row_at(job->samples.scores, task);
    float temperature = table->temperature[row], floor = -INFINITY;
    if (temperature) {
        float top = highest(scores, count);
        if (0 < top_k && top_k < count) floor = threshold(scores, count, floor, top_k, top, 0);
        if (table->top_p[row] < 1) floor = threshold(scores, count, floor, table->top_p[row], top, temperature);
        floor = fmaxf(floor, top + temperature * logf(table->min_p[row]));
    }
    job->floors[task] = floor;
}

INLINE words hash(words x) {
    x = (x ^ x >> 16) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return x ^ x >> 15;
}

typedef struct {
    float temperature;
    words first, second;
} Noise;

static Noise noise_of(const Samples *samples, i64 sample) {
    const Table *table = &samples->table;
    i64 row = samples->places.rows[sample];
    words index = splat_word(samples->places.positions[sample] + 1 - table->prompt_lengths[row]);
    words first = hash((uint32_t)table->seed_low[row] + hash(index + 1));
    return (Noise){table->temperature[row], first, hash((uint32_t)table->seed_high[row] ^ hash(first + index))};
}

INLINE floats perturbed(const Noise *noise, floats scores, i64 at) {
    if (!noise->temperature) return scores;
    words bits = hash(hash((words)lane_numbers() + (uint32_t)at + noise->first) ^ noise->second);
    floats uniform = smaller(splat(1 - 0x1p-24f), (__builtin_convertvector(bits, floats) + 0.5f) * 0x1p-32f);
    floats rest = 1 - uniform;  // the quotient below undoes its rounding
    floats wait = choose(rest == 1, uniform, logarithm(rest) * uniform / (rest - 1));
    return scores / noise->temperature - logarithm(wait);
}

typedef struct {
    Samples samples;
    const float *floors;
    int32_t *tokens;
} Sample;

KERNEL(sample, Sample) {
    i64 count = job->samples.vocabulary, token = 0;
    Row scores = row_at(job->samples.scores, task);
    Noise noise = noise_of(&job->samples, task);
    float floor = job->floors ? job->floors[task] : -INFINITY, best = -INFINITY;
    EACH_VECTOR(at, count) {
        floats x = clean(scores, at, count);
        if (noise.temperature) {
            if (!any(~(x < floor))) continue;
            x = choose(x < floor, splat(-INFINITY), perturbed(&noise, x, at));
        }
        if (!any(x > best)) continue;
        for (int lane = 0; lane < LANES; lane++)
            if (x[lane] > best) {
                best = x[lane];
                token = at + lane;
            }
    }
    job->tokens[task] = token;
}

typedef struct {
    Samples samples;
    Rows out;
} Perturb;

KERNEL(perturb, Perturb) {
    i64 count = job->samples.vocabulary;
    Row scores = row_at(job->samples.scores, task), out = row_at(job->out, task);
    Noise noise = noise_of(&job->samples, task);
    EACH_VECTOR(at, count) put(out, at, count, perturbed(&noise, clean(scores, at, count), at));
}

typedef struct {
    Rows scores;
    i64 vocabulary;
    Grid allowed;
    const int32_t *rows;
    Rows out;
} Mask;

KERNEL(mask, Mask) {
    i64 count = job->vocabulary;
    Row scores = row_at(job->scores, task), out = row_at(job->out, task);
    const int32_t *allowed = line(job->allowed, job->rows[task]);
    EACH_VECTOR(at, count) {
        ints barred = (splat_word((uint32_t)allowed[at / 32] >> at % 32) >> (words)lane_numbers() & 1) == 0;
        put(out, at, count, choose(barred, splat(-INFINITY), get(scores, at, count)));
    }
}
