/* The kernels for AVX2. */
#include "cpu.h"
#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNELS avx2_kernels
#define LANES 8
#define TILE_VECTORS 2
#define TILE_ROWS(vectors) ((vectors) == 2 ? 6 : 8)
#include "vectors.h"

INLINE lanes splat(float x) { return _mm256_set1_ps(x); }
INLINE lanes fused(lanes a, lanes b, lanes c) { return _mm256_fmadd_ps(a, b, c); }
INLINE lanes square_root(lanes x) { return _mm256_sqrt_ps(x); }
INLINE lanes larger(lanes a, lanes b) { return _mm256_max_ps(a, b); }

INLINE lanes from_float16(words half) {
    __m256i low = (__m256i)(half & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE lanes if_less(lanes a, lanes b, lanes then, lanes otherwise) {
    words is_less = (words)_mm256_cmp_ps(a, b, _CMP_LT_OQ);
    return from_bits((bits_of(then) & is_less) | (bits_of(otherwise) & ~is_less));
}

INLINE lanes load_widened(const char *at, int type) {
    if (type == FLOAT32) return _mm256_loadu_ps((const float *)at);
    __m128i halves = _mm_loadu_si128((const __m128i *)at);
    return type == BFLOAT16 ? from_bits((words)_mm256_cvtepu16_epi32(halves) << 16) : (lanes)_mm256_cvtph_ps(halves);
}

INLINE void load_columns(const char *at, integer stride, words columns[4]) {
    __m256i rows[4];
    UNROLLED for (int i = 0; i < 4; i++)
        rows[i] = _mm256_loadu2_m128i((const __m128i *)(at + (i + 4) * stride), (const __m128i *)(at + i * stride));
    __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    columns[0] = (words)_mm256_unpacklo_epi64(low01, low23);
    columns[1] = (words)_mm256_unpackhi_epi64(low01, low23);
    columns[2] = (words)_mm256_unpacklo_epi64(high01, high23);
    columns[3] = (words)_mm256_unpackhi_epi64(high01, high23);
}

#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
