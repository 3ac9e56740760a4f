// Grouped GEMM on bfloat16 weights with float32 sums, and the MoE layer made of two.
//
// A decode step is bound by reading the weights. The libraries take one matrix per call, and their threads
// then spend much of each call starting up and waiting for each other.

#include "activation.h"
#include "amx.h"

#ifdef __AVX512BF16__
enum { HAS_BF16_DOT = 1 };
#else
enum { HAS_BF16_DOT = 0 };
#endif
enum { OUTPUTS_PER_TASK = 16 };

typedef uint32_t pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));  // of bfloat16

// Rows of activations, in the form that the GEMM reads: bfloat16 for the dot instruction, or else float32 with a
// row's even channels before its odd ones.
typedef struct {
    float *data;
    int64_t width;  // a multiple of 32
    int is_bf16;
} Staged;

static Staged staged_in(Floats scratch, int64_t width, Floats like) {
    return (Staged){scratch.data, width, HAS_BF16_DOT && like.is_bf16};
}

INLINE float *staged_row(Staged x, int64_t row) { return x.data + row * (x.width >> x.is_bf16); }

static void stage(const float *restrict values, Staged x, int64_t row) {
    float *to = staged_row(x, row);
    if (x.is_bf16) store(values, (Floats){to, 1}, 0, x.width);
    else for (int64_t i = 0; i < x.width / 2; i++) to[i] = values[2 * i], to[x.width / 2 + i] = values[2 * i + 1];
}

INLINE lanes multiply_add(lanes sum, pairs weights, const float *x, int64_t width, int is_bf16) {
#ifdef __AVX512BF16__
    if (is_bf16) return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)*(const lanes *)x);
#endif
    sum = madd_lanes((lanes)(weights << 16), *(const lanes *)x, sum);
    return madd_lanes((lanes)(weights & 0xFFFF0000), *(const lanes *)(x + width / 2), sum);
}

// `tokens` and `is_bf16` are constants at each call, so that the loops unroll.
INLINE void gemm_tile(
    const float *x, const uint16_t *weights, float *out, int64_t outputs, int64_t width, int tokens, int is_bf16
) {
    lanes sums[TOKENS][OUTPUTS] = {0};
    for (int64_t k = 0; k < width / 2; k += LANES) {
        for (int n = 0; n < OUTPUTS; n++) {
            __builtin_prefetch(weights + OUTPUTS * (width + 2 * k) + n * 2 * LANES);  // the next tile, in order
            pairs some = *(const pairs *)(weights + n * width + 2 * k);
            for (int t = 0; t < tokens; t++)
                sums[t][n] = multiply_add(sums[t][n], some, x + t * (width >> is_bf16) + k, width, is_bf16);
        }
    }
    for (int t = 0; t < tokens; t++) reduce(sums[t], out + t * outputs);
}

INLINE void gemm_rows(
    const float *x, const uint16_t *weights, float *out, int64_t outputs, int64_t width, int64_t rows, int is_bf16
) {
    switch (rows) {
        case 1: gemm_tile(x, weights, out, outputs, width, 1, is_bf16); break;
        case 2: gemm_tile(x, weights, out, outputs, width, 2, is_bf16); break;
        case 3: gemm_tile(x, weights, out, outputs, width, 3, is_bf16); break;
        default: gemm_tile(x, weights, out, outputs, width, TOKENS, is_bf16);
    }
}

// weights: [matrices, outputs, width]; out: [rows, outputs], where `outputs` is a multiple of 16.
// Rows starts[m] to starts[m + 1] use matrix m. With `for_amx`, the weights are in its layout, and `x` is bfloat16.
static void grouped_gemm(
    Staged x, const uint16_t *weights, const int64_t *starts, float *out,
    int64_t matrices, int64_t outputs, int64_t for_amx, int64_t threads
) {
    if (for_amx) {
        amx_grouped_gemm((const uint16_t *)x.data, weights, starts, out, matrices, outputs, x.width, threads);
        return;
    }
#pragma omp parallel for collapse(2) schedule(dynamic, 8) num_threads(threads)
    for (int64_t m = 0; m < matrices; m++)
        for (int64_t task = 0; task < outputs; task += OUTPUTS_PER_TASK)
            for (int64_t row = starts[m]; row < starts[m + 1]; row += TOKENS)
                for (int64_t n = task; n < task + OUTPUTS_PER_TASK; n += OUTPUTS) {
                    const uint16_t *tile = weights + (m * outputs + n) * x.width;
                    float *from = staged_row(x, row), *into = out + row * outputs + n;
                    int64_t left = starts[m + 1] - row;
                    if (HAS_BF16_DOT && x.is_bf16) gemm_rows(from, tile, into, outputs, x.width, left, 1);
                    else gemm_rows(from, tile, into, outputs, x.width, left, 0);
                }
}

// x: [rows, width]; weights: [padded_outputs, width]; out: [rows, outputs]
// scratch: [rows + 16, width + padded_outputs], float32
void linear(
    Floats x, Floats weights, Floats out, Floats scratch,
    int64_t rows, int64_t outputs, int64_t padded_outputs, int64_t width, int64_t for_amx, int64_t threads
) {
    Staged staged = staged_in(scratch, width, x);
    float *sums = staged.data + rows * width;
    FOR_EACH_ROW(row, rows) {
        float values[width];
        load(values, x, row * width, width);
        stage(values, staged, row);
    }
    grouped_gemm(staged, weights.data, (int64_t[]){0, rows}, sums, 1, padded_outputs, for_amx, threads);
    FOR_EACH_ROW(row, rows) store(sums + row * padded_outputs, out, row * outputs, outputs);
}

// hidden and out: [tokens, width]; ids and weights: [tokens, top_k]; w13: [experts, 2 * inner, width]
// w2: [experts, width, inner]; rows: [tokens, top_k], scratch for each choice's row
// scratch: [2, tokens * top_k + 16, max(width, 2 * inner)], float32
void fused_experts(
    Floats hidden, const int32_t *ids, Floats weights, Floats w13, Floats w2, Floats out, int32_t *rows, Floats scratch,
    int64_t tokens, int64_t top_k, int64_t experts, int64_t width, int64_t inner,
    double limit, double alpha, double up_offset, int64_t for_amx, int64_t threads
) {
    int64_t choices = tokens * top_k, starts[experts + 1], next[experts];
    memset(starts, 0, sizeof starts);
    for (int64_t at = 0; at < choices; at++) starts[ids[at] + 1] += ids[at] >= 0;
    for (int64_t e = 0; e < experts; e++) next[e] = starts[e], starts[e + 1] += starts[e];
    for (int64_t at = 0; at < choices; at++) rows[at] = ids[at] < 0 ? -1 : next[ids[at]]++;

    Staged inputs = staged_in(scratch, width, hidden), activations = staged_in(scratch, inner, hidden);
    float *sums = inputs.data + choices * (width > 2 * inner ? width : 2 * inner);
    FOR_EACH_ROW(token, tokens) {
        float values[width];
        load(values, hidden, token * width, width);
        for (int64_t at = token * top_k; at < (token + 1) * top_k; at++)
            if (rows[at] >= 0) stage(values, inputs, rows[at]);
    }
    grouped_gemm(inputs, w13.data, starts, sums, experts, 2 * inner, for_amx, threads);
    FOR_EACH_ROW(row, starts[experts]) {
        float values[inner];
        activate(sums + 2 * row * inner, values, inner, limit, alpha, up_offset);
        stage(values, activations, row);
    }
    grouped_gemm(activations, w2.data, starts, sums, experts, width, for_amx, threads);
    FOR_EACH_ROW(token, tokens) {
        float values[width], factors[top_k];
        load(factors, weights, token * top_k, top_k);
        memset(values, 0, sizeof values);
        for (int64_t k = 0; k < top_k; k++) {
            int64_t row = rows[token * top_k + k];
            for (int64_t i = 0; i < (row < 0 ? 0 : width); i++)
                values[i] = madd(factors[k], sums[row * width + i], values[i]);
        }
        store(values, out, token * width, width);
    }
}

int built_for_amx(void) { return HAS_AMX; }
