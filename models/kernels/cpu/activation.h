#pragma once

#include "floats.h"

// `GatedActivation` of a row. gate_up: [gate | up]; out: [width]
static inline void activate(
    const float *restrict gate_up, float *restrict out, int64_t width, float limit, float alpha, float up_offset
) {
    for (int64_t i = 0; i < width; i++) {
        float gate = gate_up[i], up = gate_up[width + i];
        gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
        out[i] = gate / (1 + vector_exp(-alpha * gate)) * (up + up_offset);
    }
}
