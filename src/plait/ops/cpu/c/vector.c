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

INLINE void read_as(i64 type, floats *target, const char *source, i64 width) {
    for (i64 v = 0; v < width / LANES; v++) target[v] = load(type, source + v * LANES * item_bytes(type));
    if (width % LANES) target[width / LANES] = get((Row){(char *)source, type}, width - width % LANES, width);
}

void convert(Row target, Row source, i64 width) {
    EACH_VECTOR(at, width) put(target, at, width, get(source, at, width));
}

void read_row(floats *target, Row source, i64 width) {
    if (source.type == BFLOAT16)
        read_as(BFLOAT16, target, source.data, width);
    else if (source.type == FLOAT16)
        read_as(FLOAT16, target, source.data, width);
    else if (source.type == FP8)
        read_as(FP8, target, source.data, width);
    else
        read_as(FLOAT32, target, source.data, width);
}

float sum_of_squares(const floats *x, i64 width) {
    floats even = {0}, odd = {0};
    i64 count = parts(width, LANES);
    for (i64 v = 1; v < count; v += 2) {
        even += x[v - 1] * x[v - 1];
        odd += x[v] * x[v];
    }
    return sum_of(even + odd + (count % 2 ? x[count - 1] * x[count - 1] : splat(0)));
}

void normalize(floats *x, i64 width, Norm norm) {
    float factor = 1 / sqrtf(sum_of_squares(x, width) / width + (float)norm.eps);
    EACH_VECTOR(at, width) x[at / LANES] *= norm.weight.data ? factor * get(norm.weight, at, width) : splat(factor);
}
