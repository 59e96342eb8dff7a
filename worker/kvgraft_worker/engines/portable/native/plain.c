/* The kernels for any other little-endian processor. */
#include "cpu.h"

#define KERNELS plain_kernels
#define TILE_VECTORS 2
#define TILE_ROWS(vectors) 4
#include "one_lane.h"

INLINE void load_columns(const char *at, integer stride, words columns[4]) {
    (void)stride;
    memcpy(columns, at, 4 * sizeof(words));
}

#include "kernels.h"
