/* The kernels for AVX-512. */
#include "cpu.h"
#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx2,fma,f16c")
#endif

#define KERNELS avx512_kernels
#define LANES 16
#define TILE_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 6 : 8)
#include "vectors.h"

INLINE lanes splat(float x) { return _mm512_set1_ps(x); }
INLINE lanes fused(lanes a, lanes b, lanes c) { return _mm512_fmadd_ps(a, b, c); }
INLINE lanes square_root(lanes x) { return _mm512_sqrt_ps(x); }
INLINE lanes larger(lanes a, lanes b) { return _mm512_max_ps(a, b); }
INLINE lanes from_float16(words half) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)half)); }

INLINE lanes if_less(lanes a, lanes b, lanes then, lanes otherwise) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), then, otherwise);
}

INLINE lanes load_widened(const char *at, int type) {
    if (type == FLOAT32) return _mm512_loadu_ps(at);
    __m256i halves = _mm256_loadu_si256((const __m256i *)at);
    return type == BFLOAT16 ? from_bits((words)_mm512_cvtepu16_epi32(halves) << 16) : (lanes)_mm512_cvtph_ps(halves);
}

INLINE void load_columns(const char *at, integer stride, words columns[4]) {
    __m512i rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const char *row = at + i * stride;
        __m512i four = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)row));
        four = _mm512_inserti32x4(four, _mm_loadu_si128((const __m128i *)(row + 4 * stride)), 1);
        four = _mm512_inserti32x4(four, _mm_loadu_si128((const __m128i *)(row + 8 * stride)), 2);
        rows[i] = _mm512_inserti32x4(four, _mm_loadu_si128((const __m128i *)(row + 12 * stride)), 3);
    }
    __m512i low01 = _mm512_unpacklo_epi32(rows[0], rows[1]), low23 = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i high01 = _mm512_unpackhi_epi32(rows[0], rows[1]), high23 = _mm512_unpackhi_epi32(rows[2], rows[3]);
    columns[0] = (words)_mm512_unpacklo_epi64(low01, low23);
    columns[1] = (words)_mm512_unpackhi_epi64(low01, low23);
    columns[2] = (words)_mm512_unpacklo_epi64(high01, high23);
    columns[3] = (words)_mm512_unpackhi_epi64(high01, high23);
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
