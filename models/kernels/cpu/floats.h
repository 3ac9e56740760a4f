// What the kernels share. They compute in float32, on rows that they load from and store to either dtype.
#pragma once

#include "vectors.h"

// A loop on the caller's `threads`, unless its rows take less time than waking them.
#define PRAGMA(text) _Pragma(#text)
#define FOR_EACH_ROW(row, count)                                    \
    PRAGMA(omp parallel for if ((count) >= 16) num_threads(threads)) \
    for (int64_t row = 0; row < (count); row++)

typedef struct {
    void *data;  // NULL for None
    int64_t is_bf16;
} Floats;

typedef union {
    float value;
    uint32_t bits;  // a bfloat16 is their upper half
} Word;

static inline void load(float *restrict row, Floats from, int64_t at, int64_t count) {
    const uint16_t *halves = (const uint16_t *)from.data + at;
    if (!from.is_bf16) memcpy(row, (const float *)from.data + at, count * sizeof(float));
    else for (int64_t i = 0; i < count; i++) row[i] = (Word){.bits = (uint32_t)halves[i] << 16}.value;
}

static inline uint16_t round_to_bf16(float value) {
    uint32_t bits = (Word){.value = value}.bits;
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;  // ties to even
}

static inline void store(const float *restrict row, Floats to, int64_t at, int64_t count) {
    uint16_t *halves = (uint16_t *)to.data + at;
    if (!to.is_bf16) memcpy((float *)to.data + at, row, count * sizeof(float));
    else for (int64_t i = 0; i < count; i++) halves[i] = round_to_bf16(row[i]);
}

// `expf`, for loops that must vectorize: 2^n times a Taylor series in the remainder. It saturates, and keeps NaN.
static inline float vector_exp(float x) {
    x = x < -87 ? -87 : x > 88 ? 88 : x;
    Word shifted = {.value = madd(x, 1.44269504f, 0x1.8p23f)};  // its low bits are n
    float n = shifted.value - 0x1.8p23f, r = madd(n, 2.12194440e-4f, madd(n, -0.693359375f, x)), series = 1;
    for (int term = 7; term > 0; term--) series = madd(series, r * (1.0f / term), 1);
    return series * (Word){.bits = (shifted.bits + 127) << 23}.value;
}

// RMSNorm in place. `weight` may be None.
static inline void normalize(float *row, int64_t width, Floats weight, int64_t weight_at, float eps) {
    float weights[width], scale = 1 / sqrtf(dot(row, row, width) / width + eps);
    for (int64_t i = 0; i < width; i++) row[i] *= scale;
    if (!weight.data) return;
    load(weights, weight, weight_at, width);
    for (int64_t i = 0; i < width; i++) row[i] *= weights[i];
}
