#include "activation.h"

// gate_up: [rows, gate | up]; out: [rows, width]
void swiglu(
    Floats gate_up, Floats out, int64_t rows, int64_t width, double limit, double alpha, double up_offset,
    int64_t threads
) {
    FOR_EACH_ROW(row, rows) {
        float inputs[2 * width], values[width];
        load(inputs, gate_up, 2 * row * width, 2 * width);
        activate(inputs, values, width, limit, alpha, up_offset);
        store(values, out, row * width, width);
    }
}
