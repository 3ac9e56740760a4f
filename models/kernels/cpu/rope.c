#include "paged_cache.h"

// qkv: [tokens, heads + 2 * kv_heads, head_size]; queries: [tokens, heads, head_size]. `norm_weights` may be None.
void rotate_and_store(
    Floats qkv, Floats queries, int64_t tokens, int64_t heads,
    Floats frequencies, int64_t pairs, int64_t adjacent, double magnitude,
    Floats norm_weights, double eps, PAGED_CACHE, int64_t threads
) {
    int64_t step = adjacent ? 2 : 1, partner = adjacent ? 1 : pairs, all_heads = heads + 2 * kv_heads;
    FOR_EACH_ROW(token, tokens) {
        float cosines[pairs + 1], sines[pairs + 1], row[head_size];
        load(sines, frequencies, 0, pairs);
        for (int64_t i = 0; i < pairs; i++) {
            float angle = positions[token] * sines[i];
            cosines[i] = cosf(angle) * (float)magnitude, sines[i] = sinf(angle) * (float)magnitude;
        }
        for (int64_t head = 0; head < all_heads; head++) {
            int is_value = head >= heads + kv_heads;
            load(row, qkv, (token * all_heads + head) * head_size, head_size);
            if (norm_weights.data && !is_value) normalize(row, head_size, norm_weights, head * head_size, eps);
            for (int64_t i = 0; i < (is_value ? 0 : pairs); i++) {
                float x1 = row[i * step], x2 = row[i * step + partner];
                row[i * step] = x1 * cosines[i] - x2 * sines[i];
                row[i * step + partner] = x2 * cosines[i] + x1 * sines[i];
            }
            if (head < heads) {
                store(row, queries, (token * heads + head) * head_size, head_size);
            } else {
                int64_t entry = ENTRY(token, (head - heads) % kv_heads, positions[token]);
                store(row, cache, entry + is_value * head_size, head_size);
            }
        }
    }
}
