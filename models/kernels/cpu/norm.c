#include "floats.h"

// x, update and out: [rows, width]. Unless `update` is None, `scale * update` is first added to `x` in place.
void rms_norm(
    Floats x, Floats update, double scale, Floats weight, double eps, Floats out,
    int64_t rows, int64_t width, int64_t threads
) {
    FOR_EACH_ROW(index, rows) {
        int64_t at = index * width;
        float row[width], added[width];
        load(row, x, at, width);
        if (update.data) {
            load(added, update, at, width);
            for (int64_t i = 0; i < width; i++) row[i] += (float)scale * added[i];
            store(row, x, at, width);
            load(row, x, at, width);  // as it was rounded
        }
        normalize(row, width, weight, 0, eps);
        store(row, out, at, width);
    }
}
