// The parts of `vector.h` that are not inlined.
#include "vector.h"

floats load_few(Row row, i64 count) {
    char few[sizeof(floats)] = {0};
    if (count > 0) memcpy(few, row.data, count * item_bytes(row.type));
    return load(row.type, few);
}

void store_few(Row row, i64 count, floats x) {
    char few[sizeof(floats)];
    store(row.type, few, x);
    if (count > 0) memcpy(row.data, few, count * item_bytes(row.type));
}

void convert(Row target, Row source, i64 width) { EACH_VECTOR(at, width) put(target, at, width, get(source, at, width)); }

void read_normed(floats *target, Row source, i64 width, Norm norm, bool unweighted) {
    floats squares = {0};
    EACH_VECTOR(at, width) {
        floats x = target[at / LANES] = get(source, at, width);
        squares += x * x;
    }
    if (!norm.weight.data && !unweighted) return;
    float factor = 1 / sqrtf(sum_of(squares) / width + (float)norm.eps);
    EACH_VECTOR(at, width) target[at / LANES] *= unweighted ? splat(factor) : factor * get(norm.weight, at, width);
}
