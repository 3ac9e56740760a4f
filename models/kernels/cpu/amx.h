// The grouped GEMM on AMX, whose every output is one sum along the channels, however many rows there are.
#pragma once

#include "floats.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__)
enum { HAS_AMX = 1, AMX_ROWS = 16, AMX_DEPTH = 32 };

// Up to 32 rows by 32 outputs. It reads 16 or 32 rows of `x`, whatever `rows` is.
// weights: [2, width / 2, 16 outputs, 2 channels], which is AMX's layout
INLINE void amx_tile(const uint16_t *x, const uint16_t *weights, float *out, int64_t outputs, int64_t width, int rows) {
    float sums[2 * AMX_ROWS][32] ALIGNED;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t k = 0; k < width; k += AMX_DEPTH) {
        const uint16_t *left = weights + 16 * k, *right = left + 16 * width;
        for (int line = 0; line < 512; line += 32)
            __builtin_prefetch(left + 1024 + line), __builtin_prefetch(right + 1024 + line);
        _tile_loadd(4, x + k, 2 * width);
        _tile_loadd(6, left, 64);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, right, 64);
        _tile_dpbf16ps(1, 4, 7);
        if (rows <= AMX_ROWS) continue;
        _tile_loadd(5, x + AMX_ROWS * width + k, 2 * width);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][16], sizeof sums[0]);
    _tile_stored(2, &sums[AMX_ROWS][0], sizeof sums[0]);
    _tile_stored(3, &sums[AMX_ROWS][16], sizeof sums[0]);
    __asm__ volatile("" : : "r"(sums) : "memory");  // GCC's intrinsics do not say which memory they touch
    for (int row = 0; row < rows; row++) memcpy(out + row * outputs, sums[row], sizeof sums[row]);
}

// As `grouped_gemm`, where `outputs` is a multiple of 32, and 32 more rows of `x` may be read.
static void amx_grouped_gemm(
    const uint16_t *x, const uint16_t *weights, const int64_t *starts, float *out,
    int64_t matrices, int64_t outputs, int64_t width, int64_t threads
) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    int64_t most = 0, at_once = ((1 << 19) / width / 32 + 1) * 32;  // about a megabyte of rows, which stays in L2
    for (int64_t m = 0; m < matrices; m++) most = starts[m + 1] - starts[m] > most ? starts[m + 1] - starts[m] : most;
#pragma omp parallel num_threads(threads)
    {
        _tile_loadconfig(&shapes);
        for (int64_t done = 0; done < most; done += at_once) {
#pragma omp for collapse(2) schedule(dynamic, 4) nowait
            for (int64_t m = 0; m < matrices; m++)
                for (int64_t n = 0; n < outputs; n += 32) {
                    const uint16_t *tile = weights + (m * outputs + n) * width;
                    int64_t end = least(starts[m + 1], starts[m] + done + at_once);
                    for (int64_t row = starts[m] + done; row < end; row += 32)
                        amx_tile(x + row * width, tile, out + row * outputs + n, outputs, width, least(32, end - row));
                }
        }
        _tile_release();
    }
}
#else
enum { HAS_AMX = 0 };
#define amx_grouped_gemm(...) __builtin_trap()
#endif
