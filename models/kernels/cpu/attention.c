#include "paged_cache.h"

enum { BLOCK = 16 };  // entries for each update of the online softmax, counted from the sequence's start
enum { TILE = 16 };   // tokens of a sequence that share a read of the cache

typedef struct {
    float maximum, totals[BLOCK];  // the softmax's denominator is the sum of `totals`
} Softmax;

// Adds a block's first `count` entries to one query's `sum`. Every row has `vectors` vectors.
INLINE void attend_block(
    const lanes *query, const lanes *keys, const lanes *values, int count, int64_t vectors, float scale,
    Softmax *softmax, lanes *sum
) {
    float scores[BLOCK] = {0}, maximum = softmax->maximum;
    for (int first = 0; first < count; first += OUTPUTS) {
        lanes products[OUTPUTS] = {0};
        for (int64_t v = 0; v < vectors; v++)
            for (int n = 0; n < OUTPUTS; n++)
                products[n] = madd_lanes(query[v], keys[(first + n) * vectors + v], products[n]);
        reduce(products, scores + first);
    }
#pragma omp simd reduction(max : maximum)
    for (int n = 0; n < BLOCK; n++) {
        scores[n] = n < count ? scale * scores[n] : -INFINITY;
        maximum = scores[n] > maximum ? scores[n] : maximum;
    }
    float decay = maximum > softmax->maximum ? expf(softmax->maximum - maximum) : 1;
    softmax->maximum = maximum;
#pragma omp simd
    for (int n = 0; n < BLOCK; n++) {
        scores[n] = n < count ? vector_exp(scores[n] - maximum) : 0;
        softmax->totals[n] = madd(softmax->totals[n], decay, scores[n]);
    }
    for (int64_t v = 0; v < vectors; v++) {
        lanes added = {0};
        for (int n = 0; n < count; n++) added = madd_lanes(broadcast(scores[n]), values[n * vectors + v], added);
        sum[v] = madd_lanes(sum[v], broadcast(decay), added);
    }
}

// Causal attention, in which a token's arithmetic does not depend on the others in its tile.
// queries and out: [tokens, kv_heads, gqa_group, head_size]
void paged_attention(
    Floats queries, Floats out, int64_t tokens, int64_t gqa_group, double scale, PAGED_CACHE, int64_t threads
) {
    int64_t vectors = (head_size + LANES - 1) / LANES, starts[tokens + 1], tiles = 0;
    for (int64_t token = 0; token < tokens; token++)
        if (!token || slots[token] != slots[token - 1] || token - starts[tiles - 1] == TILE) starts[tiles++] = token;
    starts[tiles] = tokens;

#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < tiles * kv_heads; task++) {
        int64_t first = starts[task / kv_heads], kv_head = task % kv_heads, context = 0;
        int64_t rows = (starts[task / kv_heads + 1] - first) * gqa_group, offsets[rows], contexts[rows];
        lanes query[rows][vectors] ALIGNED, sums[rows][vectors] ALIGNED, entries[2][BLOCK][vectors] ALIGNED;
        Softmax softmaxes[rows];
        memset(query, 0, sizeof query), memset(sums, 0, sizeof sums), memset(entries, 0, sizeof entries);
        for (int64_t row = 0; row < rows; row++) {
            int64_t token = first + row / gqa_group;
            offsets[row] = ((token * kv_heads + kv_head) * gqa_group + row % gqa_group) * head_size;
            contexts[row] = positions[token] + 1, context = contexts[row] > context ? contexts[row] : context;
            softmaxes[row] = (Softmax){.maximum = -INFINITY};
            load((float *)query[row], queries, offsets[row], head_size);
        }

        for (int64_t start = 0; start < context; start += BLOCK) {
            for (int64_t n = 0; n < least(BLOCK, context - start); n++) {
                int64_t entry = ENTRY(first, kv_head, start + n);
                load((float *)entries[0][n], cache, entry, head_size);
                load((float *)entries[1][n], cache, entry + head_size, head_size);
            }
            for (int64_t row = 0; row < rows; row++) {
                int count = least(BLOCK, contexts[row] - start);
                if (count <= 0) continue;
                attend_block(query[row], *entries[0], *entries[1], count, vectors, scale, softmaxes + row, sums[row]);
            }
        }

        for (int64_t row = 0; row < rows; row++) {
            float total = 0;
            for (int n = 0; n < BLOCK; n++) total += softmaxes[row].totals[n];
            for (int64_t v = 0; v < vectors; v++) sums[row][v] /= total;
            store((float *)sums[row], out, offsets[row], head_size);
        }
    }
}
