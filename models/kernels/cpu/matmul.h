#pragma once

#include "floats.h"

// Batched x @ weights.T. x: [batches, rows, width]; out: [batches, rows, outputs]
// weights: [batches, outputs, width], whose first two dimensions have these strides
void matmul_nt(
    Floats x, Floats weights, Floats out, int64_t batches, int64_t rows, int64_t outputs, int64_t width,
    int64_t batch_stride, int64_t stride, int64_t threads
);
