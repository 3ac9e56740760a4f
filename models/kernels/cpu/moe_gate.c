#include "matmul.h"

// Top-k without groups. hidden: [tokens, width], float32; gate: [experts, width]; ids and weights: [tokens, top_k]
// logits: [tokens, experts], float32, scratch
// `bias` may be None. The tokens whose slot is not `padding_slot` are counted in `counts`.
void select_experts(
    Floats hidden, Floats gate, Floats bias, int32_t *ids, Floats weights, Floats logits,
    int64_t tokens, int64_t experts, int64_t width, int64_t top_k, int64_t is_softmax, int64_t normalise,
    double scale, int64_t *counts, const int32_t *slots, int64_t padding_slot, int64_t threads
) {
    matmul_nt(hidden, gate, logits, 1, tokens, experts, width, 0, width, threads);
    FOR_EACH_ROW(token, tokens) {
        float *scores = (float *)logits.data + token * experts, biased[experts], chosen[top_k];
        float maximum = -INFINITY, total = 0, chosen_total = 0;
        char is_taken[experts];
        for (int64_t e = 0; e < experts; e++) maximum = scores[e] > maximum ? scores[e] : maximum;
        for (int64_t e = 0; e < experts; e++)
            total += scores[e] = is_softmax ? expf(scores[e] - maximum) : 1 / (1 + expf(-scores[e]));
        if (bias.data) load(biased, bias, 0, experts);
        for (int64_t e = 0; e < experts; e++) {
            scores[e] /= is_softmax ? total : 1;
            biased[e] = scores[e] + (bias.data ? biased[e] : 0), is_taken[e] = 0;
        }
        for (int64_t k = 0; k < top_k; k++) {
            int64_t best = -1;  // the ids are distinct even if the scores are NaN
            for (int64_t e = 0; e < experts; e++)
                if (!is_taken[e] && (best < 0 || biased[e] > biased[best])) best = e;
            ids[token * top_k + k] = best, is_taken[best] = 1, chosen_total += chosen[k] = scores[best];
            if (slots[token] != padding_slot) {
#pragma omp atomic
                counts[best]++;
            }
        }
        for (int64_t k = 0; k < top_k; k++)
            chosen[k] = (normalise ? chosen[k] / (chosen_total + 1e-20f) : chosen[k]) * (float)scale;
        store(chosen, weights, token * top_k, top_k);
    }
}
