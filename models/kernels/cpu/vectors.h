// Vectors of float32, and sums whose order is fixed by the source.
//
// The compiler may neither reorder a sum nor fuse a multiply and an add by itself, since it could do so differently
// for a full tile and a partial one. Channel i of a sum goes to lane i % LANES, so zeros at its end change nothing.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__) || defined(__FMA__)
#include <immintrin.h>
#endif
#ifdef __AVX512F__
enum { LANES = 16, OUTPUTS = 4 };  // a GEMM tile's OUTPUTS x TOKENS sums must stay in registers
#else
enum { LANES = 8, OUTPUTS = 2 };
#endif
enum { TOKENS = 4 };

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// a * b + c
INLINE float madd(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE lanes madd_lanes(lanes a, lanes b, lanes c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#else
    for (int i = 0; i < LANES; i++) c[i] = madd(a[i], b[i], c[i]);
    return c;
#endif
}

INLINE lanes broadcast(float value) { return value - (lanes){0}; }

// The first `count` values, then zeros.
INLINE lanes first_lanes(const float *values, int64_t count) {
    lanes some = {0};
    memcpy(&some, values, count * sizeof(float));
    return some;
}

INLINE quad add_quads(lanes all) {
    quad parts[LANES / 4], sum = {0};
    memcpy(parts, &all, sizeof all);
    for (int part = 0; part < LANES / 4; part++) sum += parts[part];
    return sum;
}

INLINE float add_lanes(lanes all) {
    quad sum = add_quads(all);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Adds up the lanes of each output.
INLINE void reduce(const lanes sums[OUTPUTS], float *out) {
#ifdef __AVX512F__
    lanes a = _mm512_unpacklo_ps(sums[0], sums[1]) + _mm512_unpackhi_ps(sums[0], sums[1]);
    lanes b = _mm512_unpacklo_ps(sums[2], sums[3]) + _mm512_unpackhi_ps(sums[2], sums[3]);
    quad totals = add_quads(_mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xEE));
    memcpy(out, &totals, sizeof totals);
#else
    for (int n = 0; n < OUTPUTS; n++) out[n] = add_lanes(sums[n]);
#endif
}

static inline float dot(const float *a, const float *b, int64_t count) {
    lanes sums = {0};
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sums = madd_lanes(*(const lanes *)(a + i), *(const lanes *)(b + i), sums);
    if (i < count) sums = madd_lanes(first_lanes(a + i, count - i), first_lanes(b + i, count - i), sums);
    return add_lanes(sums);
}
