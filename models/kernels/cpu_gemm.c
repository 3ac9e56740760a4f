// Grouped GEMM with float32 arithmetic on bfloat16 weights, for all of a layer's experts in one call.
//
// A decode step is bound by reading the weights. The libraries take one matrix per call, and their threads
// then spend much of each call starting up and waiting for each other.

#include <stdint.h>
#include <string.h>

#ifdef __AVX512F__
enum { LANES = 16, OUTPUTS = 4 };  // OUTPUTS x TOKENS sums must stay in registers
#else
enum { LANES = 8, OUTPUTS = 2 };
#endif
enum { TOKENS = 4, OUTPUTS_PER_TASK = 16 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t pairs __attribute__((vector_size(4 * LANES), aligned(2)));  // of bfloat16
typedef float quad __attribute__((vector_size(16)));

static inline float reduce_add(floats lanes) {
    quad parts[LANES / 4], sum = {0};
    memcpy(parts, &lanes, sizeof lanes);
    for (int part = 0; part < LANES / 4; part++) sum += parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// `tokens` is a constant at each call, so that the loops unroll.
static inline __attribute__((always_inline)) void gemm_tile(
    const float *x, const uint16_t *weights, float *out, int tokens, int64_t outputs, int64_t width
) {
    floats sums[TOKENS][OUTPUTS] = {0};
    for (int64_t k = 0; k < width / 2; k += LANES) {
        for (int n = 0; n < OUTPUTS; n++) {
            const uint16_t *at = weights + n * width + 2 * k;
            __builtin_prefetch(weights + OUTPUTS * (width + 2 * k) + n * 2 * LANES);  // the next tile, in order
            // A bfloat16 is the upper half of a float32.
            floats even = (floats)(*(const pairs *)at << 16), odd = (floats)(*(const pairs *)at & 0xFFFF0000);
            for (int t = 0; t < tokens; t++) {
                sums[t][n] += even * *(const floats *)(x + t * width + k);
                sums[t][n] += odd * *(const floats *)(x + t * width + width / 2 + k);
            }
        }
    }
    for (int t = 0; t < tokens; t++)
        for (int n = 0; n < OUTPUTS; n++) out[t * outputs + n] = reduce_add(sums[t][n]);
}

// x: [rows, even channels | odd channels]; weights: [matrices, outputs, width]; out: [rows, outputs].
// Rows starts[m] to starts[m + 1] use matrix m. `width` is a multiple of 32, and `outputs` of 16.
void grouped_gemm(
    const float *x, const uint16_t *weights, const int64_t *starts, float *out,
    int64_t matrices, int64_t outputs, int64_t width, int threads
) {
#pragma omp parallel for collapse(2) schedule(dynamic, 16) num_threads(threads)
    for (int64_t m = 0; m < matrices; m++)
        for (int64_t task = 0; task < outputs; task += OUTPUTS_PER_TASK)
            for (int64_t row = starts[m]; row < starts[m + 1]; row += TOKENS)
                for (int64_t n = task; n < task + OUTPUTS_PER_TASK; n += OUTPUTS) {
                    const uint16_t *tile = weights + (m * outputs + n) * width;
                    float *into = out + row * outputs + n;
                    switch (starts[m + 1] - row) {
                        case 1: gemm_tile(x + row * width, tile, into, 1, outputs, width); break;
                        case 2: gemm_tile(x + row * width, tile, into, 2, outputs, width); break;
                        case 3: gemm_tile(x + row * width, tile, into, 3, outputs, width); break;
                        default: gemm_tile(x + row * width, tile, into, TOKENS, outputs, width);
                    }
                }
}
