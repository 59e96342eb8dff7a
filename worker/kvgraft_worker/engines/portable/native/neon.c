/* The kernels for ARM64. */
#include "cpu.h"
#if defined(__aarch64__)
#include <arm_neon.h>

#define KERNELS neon_kernels
#define LANES 4
#define TILE_VECTORS 4
#define TILE_ROWS(vectors) ((vectors) == 4 ? 5 : 6)
#include "vectors.h"

INLINE lanes splat(float x) { return vdupq_n_f32(x); }
INLINE lanes fused(lanes a, lanes b, lanes c) { return vfmaq_f32(c, a, b); }
INLINE lanes square_root(lanes x) { return vsqrtq_f32(x); }
INLINE lanes larger(lanes a, lanes b) { return vmaxq_f32(a, b); }
INLINE lanes from_float16(words half) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(half))); }
INLINE lanes if_less(lanes a, lanes b, lanes then, lanes otherwise) { return vbslq_f32(vcltq_f32(a, b), then, otherwise); }

INLINE lanes load_widened(const char *at, int type) {
    if (type == FLOAT32) return vld1q_f32((const float *)at);
    uint16x4_t halves = vld1_u16((const uint16_t *)at);
    return type == BFLOAT16 ? from_bits(vshll_n_u16(halves, 16)) : (lanes)vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

INLINE void load_columns(const char *at, integer stride, words columns[4]) {
    uint32x4_t rows[4];
    UNROLLED for (int i = 0; i < 4; i++) rows[i] = vreinterpretq_u32_u8(vld1q_u8((const uint8_t *)(at + i * stride)));
    uint32x4x2_t even = vzipq_u32(rows[0], rows[2]), odd = vzipq_u32(rows[1], rows[3]);
    columns[0] = vzip1q_u32(even.val[0], odd.val[0]);
    columns[1] = vzip2q_u32(even.val[0], odd.val[0]);
    columns[2] = vzip1q_u32(even.val[1], odd.val[1]);
    columns[3] = vzip2q_u32(even.val[1], odd.val[1]);
}

#include "kernels.h"
#endif
