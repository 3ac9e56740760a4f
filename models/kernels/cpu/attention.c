#include "paged_cache.h"

enum { BLOCK = 16 };  // entries for each update of the online softmax

// Decode attention. queries and out: [tokens, kv_heads, gqa_group, head_size]
void paged_attention(
    Floats queries, Floats out, int64_t tokens, int64_t gqa_group, double scale, PAGED_CACHE, int64_t threads
) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < tokens * kv_heads; task++) {
        int64_t token = task / kv_heads, context = positions[token] + 1, size = gqa_group * head_size;
        float query[size], sums[size], maxima[gqa_group], totals[gqa_group], entries[BLOCK][2 * head_size];
        load(query, queries, task * size, size);
        memset(sums, 0, sizeof sums);
        for (int64_t head = 0; head < gqa_group; head++) maxima[head] = -INFINITY, totals[head] = 0;

        for (int64_t start = 0; start < context; start += BLOCK) {
            int64_t count = context - start < BLOCK ? context - start : BLOCK;
            for (int64_t n = 0; n < count; n++)
                load(entries[n], cache, ENTRY(token, task % kv_heads, start + n), 2 * head_size);
            for (int64_t head = 0; head < gqa_group; head++) {
                float scores[BLOCK] = {0}, *sum = sums + head * head_size, maximum = maxima[head];
                for (int64_t n = 0; n < count; n++) {
                    scores[n] = (float)scale * dot(query + head * head_size, entries[n], head_size);
                    maximum = scores[n] > maximum ? scores[n] : maximum;
                }
                if (maximum > maxima[head]) {
                    float decay = expf(maxima[head] - maximum);
                    for (int64_t i = 0; i < head_size; i++) sum[i] *= decay;
                    maxima[head] = maximum, totals[head] *= decay;
                }
#pragma omp simd
                for (int n = 0; n < BLOCK; n++) scores[n] = vector_exp(scores[n] - maximum);
                for (int64_t n = 0; n < count; n++) {
                    totals[head] += scores[n];
                    for (int64_t i = 0; i < head_size; i++) sum[i] += scores[n] * entries[n][head_size + i];
                }
            }
        }
        for (int64_t head = 0; head < gqa_group; head++)
            for (int64_t i = 0; i < head_size; i++) sums[head * head_size + i] /= totals[head];
        store(sums, out, task * size, size);
    }
}
