// The paged KV cache, [pages, kv heads, page_size, key | value], with a batch's index tensors.
#pragma once

#include "floats.h"

// The parameters for which `paged_cache.py` gives the arguments.
#define PAGED_CACHE                                                                                       \
    Floats cache, int64_t kv_heads, int64_t page_size, int64_t head_size, int64_t page_stride,            \
    int64_t head_stride, int64_t entry_stride, const int32_t *page_table, int64_t table_stride,           \
    const int32_t *slots, const int32_t *positions

// Where the entry begins that `token`'s sequence has at `position`.
#define ENTRY(token, head, position)                                                                      \
    (page_table[slots[token] * table_stride + (position) / page_size] * page_stride                       \
     + (head) * head_stride + (position) % page_size * entry_stride)
