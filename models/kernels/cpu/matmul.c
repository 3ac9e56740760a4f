// Batch-invariant matmuls of any shape. `x` and `out` are contiguous float32, and the weights have either dtype.

#include "matmul.h"

enum { ROWS_PER_TASK = 64, NT_COLUMNS = 16, VECTORS = OUTPUTS, NN_COLUMNS = VECTORS * LANES, DEPTH = 64 };

// A loop over the output's tiles, on the caller's `threads` unless the work takes less time than waking them.
#define FOR_EACH_TASK(batch, row, output, outputs_per_task)                                                       \
    PRAGMA(omp parallel for collapse(3) if (batches * rows * outputs * width >= 1 << 18) num_threads(threads)) \
    for (int64_t batch = 0; batch < batches; batch++)                                                             \
        for (int64_t row = 0; row < rows; row += ROWS_PER_TASK)                                                   \
            for (int64_t output = 0; output < outputs; output += (outputs_per_task))

// panel: [OUTPUTS, padded], with zeros past `width`. `tokens` is a constant at each call, so that the loops unroll.
INLINE void nt_tile(
    const float *x, const float *panel, float totals[TOKENS][OUTPUTS], int64_t width, int64_t padded, int tokens
) {
    lanes sums[TOKENS][OUTPUTS] = {0}, tails[TOKENS];
    int64_t whole = width / LANES * LANES;
    for (int t = 0; t < (whole < width ? tokens : 0); t++) tails[t] = first_lanes(x + t * width + whole, width - whole);
    for (int64_t k = 0; k < whole; k += LANES)
        for (int t = 0; t < tokens; t++)
            for (int n = 0; n < OUTPUTS; n++) {
                lanes some = *(const lanes *)(x + t * width + k);
                sums[t][n] = madd_lanes(some, *(const lanes *)(panel + n * padded + k), sums[t][n]);
            }
    for (int t = 0; t < tokens; t++) {
        for (int n = 0; n < (whole < width ? OUTPUTS : 0); n++)
            sums[t][n] = madd_lanes(tails[t], *(const lanes *)(panel + n * padded + whole), sums[t][n]);
        reduce(sums[t], totals[t]);
    }
}

void matmul_nt(
    Floats x, Floats weights, Floats out, int64_t batches, int64_t rows, int64_t outputs, int64_t width,
    int64_t batch_stride, int64_t stride, int64_t threads
) {
    int64_t padded = (width / LANES + 1) * LANES;
    FOR_EACH_TASK(batch, first_row, first_output, NT_COLUMNS) {
        float panel[OUTPUTS * padded] ALIGNED, totals[TOKENS][OUTPUTS];
        int64_t end = batch * rows + least(rows, first_row + ROWS_PER_TASK);
        for (int64_t n = first_output; n < least(outputs, first_output + NT_COLUMNS); n += OUTPUTS) {
            int64_t count = least(OUTPUTS, outputs - n);
            for (int64_t i = 0; i < OUTPUTS; i++) {  // a partial tile repeats its last row
                *(lanes *)(panel + (i + 1) * padded - LANES) = (lanes){0};
                load(panel + i * padded, weights, batch * batch_stride + (n + least(i, count - 1)) * stride, width);
            }
            for (int64_t row = batch * rows + first_row, tokens; row < end; row += tokens) {
                const float *from = (const float *)x.data + row * width;
                tokens = end - row >= TOKENS ? TOKENS : 1;
                if (tokens == TOKENS) nt_tile(from, panel, totals, width, padded, TOKENS);
                else nt_tile(from, panel, totals, width, padded, 1);
                for (int64_t t = 0; t < tokens; t++) {
                    float *into = (float *)out.data + (row + t) * outputs + n;
                    if (count == OUTPUTS) memcpy(into, totals[t], sizeof totals[t]);
                    else memcpy(into, totals[t], count * sizeof(float));
                }
            }
        }
    }
}

INLINE void nn_tile(
    const float *x, lanes panel[DEPTH][VECTORS], lanes totals[][VECTORS], int64_t width, int64_t depth, int tokens
) {
    lanes sums[TOKENS][VECTORS];
    for (int t = 0; t < tokens; t++)
        for (int v = 0; v < VECTORS; v++) sums[t][v] = totals[t][v];
    for (int64_t k = 0; k < depth; k++)
        for (int t = 0; t < tokens; t++)
            for (int v = 0; v < VECTORS; v++)
                sums[t][v] = madd_lanes(broadcast(x[t * width + k]), panel[k][v], sums[t][v]);
    for (int t = 0; t < tokens; t++)
        for (int v = 0; v < VECTORS; v++) totals[t][v] = sums[t][v];
}

// As `matmul_nt`, for weights of [batches, width, outputs]. Each sum runs from the first channel to the last.
void matmul_nn(
    Floats x, Floats weights, Floats out, int64_t batches, int64_t rows, int64_t outputs, int64_t width,
    int64_t batch_stride, int64_t stride, int64_t threads
) {
    FOR_EACH_TASK(batch, first_row, n, NN_COLUMNS) {
        lanes panel[DEPTH][VECTORS] ALIGNED, totals[ROWS_PER_TASK][VECTORS];
        int64_t height = least(ROWS_PER_TASK, rows - first_row), count = least(NN_COLUMNS, outputs - n);
        memset(totals, 0, height * sizeof totals[0]);
        if (count < NN_COLUMNS) memset(panel, 0, sizeof panel);
        for (int64_t start = 0; start < width; start += DEPTH) {
            int64_t depth = least(DEPTH, width - start);
            for (int64_t k = 0; k < depth; k++)
                load((float *)panel[k], weights, batch * batch_stride + (start + k) * stride + n, count);
            for (int64_t row = 0, tokens; row < height; row += tokens) {
                const float *from = (const float *)x.data + (batch * rows + first_row + row) * width + start;
                tokens = height - row >= TOKENS ? TOKENS : 1;
                if (tokens == TOKENS) nn_tile(from, panel, totals + row, width, depth, TOKENS);
                else nn_tile(from, panel, totals + row, width, depth, 1);
            }
        }
        for (int64_t row = 0; row < height; row++)
            store((float *)totals[row], out, (batch * rows + first_row + row) * outputs + n, count);
    }
}
