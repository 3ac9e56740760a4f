// Batch-invariant elementwise functions and row sums, on contiguous float32.

#include "floats.h"

enum { PIECE = 1024 };

#define ELEMENTWISE(name, expression)                                                                    \
    void elementwise_##name(Floats from, Floats to, int64_t count, int64_t threads) {                    \
        FOR_EACH_ROW(piece, (count + PIECE - 1) / PIECE) {                                               \
            const float *restrict in = (const float *)from.data + piece * PIECE;                         \
            float *restrict out = (float *)to.data + piece * PIECE;                                      \
            for (int64_t i = 0, left = count - piece * PIECE; i < (left < PIECE ? left : PIECE); i++) { \
                float x = in[i];                                                                         \
                out[i] = (expression);                                                                   \
            }                                                                                            \
        }                                                                                                \
    }

ELEMENTWISE(exp, x < -87 ? 0 : x > 88 ? INFINITY : vector_exp(x))  // a masked score must weigh exactly nothing
ELEMENTWISE(log, logf(x))
ELEMENTWISE(log1p, log1pf(x))
ELEMENTWISE(sqrt, sqrtf(x))
ELEMENTWISE(cos, cosf(x))
ELEMENTWISE(sin, sinf(x))

// x: [rows, width]; out: [rows]
void sum_rows(Floats x, Floats out, int64_t rows, int64_t width, int64_t threads) {
    FOR_EACH_ROW(row, rows) {
        const float *values = (const float *)x.data + row * width;
        lanes sums = {0};
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) sums += *(const lanes *)(values + i);
        ((float *)out.data)[row] = add_lanes(sums + first_lanes(values + i, width - i));
    }
}

// Builds that agree on this round alike.
const char *instruction_set(void) {
#if defined(__AVX512BF16__)
    return "AVX-512 BF16";
#elif defined(__AVX512F__)
    return "AVX-512";
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return "FMA";
#else
    return "no FMA";
#endif
}
