// What every kernel is made of. A kernel does one task of a job; the tasks of a job may run in any order, or at once.
//
// A job's arguments arrive from Python as 8-byte words in the order of its struct, so every field is a pointer, an
// i64, a double or a struct of those.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef int64_t i64;

#define KERNEL(name, Job)                         \
    const i64 plait_##name##_bytes = sizeof(Job); \
    void plait_##name(const Job *job, i64 task)

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

enum { PAGE = 16, CACHE_LINE = 64 };
enum { FLOAT32, FLOAT16, BFLOAT16, FP8, FP4, INT8, INT4 };  // a tensor has one of the first three, or a cache FP8

// An E4M3 number is read as the float16 with the same bits, which is so many times smaller. Its scale makes up for it.
enum { FP8_SHORTFALL = 256 };

typedef struct {
    char *data;  // null if the argument was left out
    i64 type;
} Row;

typedef struct {
    char *data;
    i64 type, stride;  // strides are in bytes throughout
} Rows;

typedef struct {
    Row weight;
    double eps;
} Norm;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts(i64 whole, i64 part) { return (whole + part - 1) / part; }
INLINE i64 item_bytes(i64 type) { return type == FLOAT32 ? 4 : type == FP8 ? 1 : 2; }

INLINE Row row_at(Rows rows, i64 index) { return (Row){rows.data ? rows.data + index * rows.stride : 0, rows.type}; }
INLINE Row from(Row row, i64 first) { return (Row){row.data ? row.data + first * item_bytes(row.type) : 0, row.type}; }
INLINE Rows part_of(Rows rows, i64 first_row, i64 first_column) {
    return (Rows){from(row_at(rows, first_row), first_column).data, rows.type, rows.stride};
}
INLINE Row as_row(const void *numbers) { return (Row){(char *)numbers, FLOAT32}; }

// Starts to fetch memory that will soon be read or written.
INLINE void ask_for(const char *first, i64 bytes) {
    for (i64 at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(first + at);
}
