/* Matrix products with a few rows, as in decoding. Each weight is read once, from where it lies. */

#define FEW_ROWS 4
#define GROUPS 2 /* Vectors of outputs in hand at once. With one, each step would wait for the last. */

/* out[r][o] = the sum over d of x[r][d] * weight(o, d). */
struct few_rows {
    float *out;
    const float *x;
    const char *weights;
    integer out_row, x_row, outputs, depth;
    integer stride; /* In bytes, from one run of weights to the next. */
    struct upcoming upcoming;
};

INLINE void add_column(lanes sums[FEW_ROWS], const float *x, integer x_row, lanes weights, int rows) {
    UNROLLED for (int r = 0; r < rows; r++) sums[r] = fused(splat(x[r * x_row]), weights, sums[r]);
}

/* Each output's weights are a run. They are transposed in registers, so that a lane has one output. */
INLINE void by_outputs_of(struct few_rows *p, int rows, int type) {
    const integer stride = p->stride, x_row = p->x_row, depth = p->depth;
    const int step = column_count(type), size = item_size(type);
    const float *x = p->x;
    struct upcoming upcoming = p->upcoming;
    for (integer first = 0; first < p->outputs; first += GROUPS * LANES) {
        const integer left = p->outputs - first;
        const char *weights = p->weights + first * stride;
        lanes sums[GROUPS][FEW_ROWS];
        UNROLLED for (int g = 0; g < GROUPS; g++)
            UNROLLED for (int r = 0; r < rows; r++) sums[g][r] = splat(0);
        integer d = 0;
        if (left >= GROUPS * LANES)
            for (; d + step <= depth; d += step) {
                fetch_ahead(&upcoming, (GROUPS * LANES + 3) / 4);
                UNROLLED for (int g = 0; g < GROUPS; g++) {
                    words columns[4];
                    load_columns(weights + g * LANES * stride + d * size, stride, columns);
                    UNROLLED for (int i = 0; i < step; i++)
                        add_column(sums[g], x + d + i, x_row, column(columns, i, type), rows);
                }
            }
        for (; d < depth; d += step)
            UNROLLED for (int g = 0; g < GROUPS; g++) {
                words columns[4];
                const char *at = weights + g * LANES * stride + d * size;
                load_edge_columns(at, stride, left - g * LANES, (depth - d) * size, columns);
                for (int i = 0; i < least(step, depth - d); i++)
                    add_column(sums[g], x + d + i, x_row, column(columns, i, type), rows);
            }
        UNROLLED for (int g = 0; g < GROUPS; g++)
            UNROLLED for (int r = 0; r < rows; r++)
                if (left > g * LANES) store_some(p->out + r * p->out_row + first + g * LANES, left - g * LANES, sums[g][r]);
    }
    p->upcoming = upcoming;
}

/* `vectors` of outputs from `first` on, of which the last has `last_count`. */
INLINE void by_depth_from(struct few_rows *p, integer first, int vectors, integer last_count, int rows, int type) {
    const integer stride = p->stride, x_row = p->x_row, depth = p->depth;
    const int size = item_size(type);
    const char *weights = p->weights + first * size;
    const float *x = p->x;
    struct upcoming upcoming = p->upcoming;
    lanes sums[TILE_VECTORS][FEW_ROWS];
    UNROLLED for (int v = 0; v < vectors; v++)
        UNROLLED for (int r = 0; r < rows; r++) sums[v][r] = splat(0);
    for (integer d = 0; d < depth; d++, weights += stride) {
        fetch_ahead(&upcoming, (TILE * size + CACHE_LINE - 1) / CACHE_LINE);
        UNROLLED for (int v = 0; v < vectors; v++)
            add_column(sums[v], x + d, x_row, load_some(weights + v * LANES * size, last_count, type), rows);
    }
    UNROLLED for (int v = 0; v < vectors; v++)
        UNROLLED for (int r = 0; r < rows; r++)
            store_some(p->out + r * p->out_row + first + v * LANES, last_count, sums[v][r]);
    p->upcoming = upcoming;
}

/* The weights of each step of the sum are a run. */
INLINE void by_depth_of(struct few_rows *p, int rows, int type) {
    integer first = 0;
    for (; first + TILE <= p->outputs; first += TILE) by_depth_from(p, first, TILE_VECTORS, LANES, rows, type);
    for (; first < p->outputs; first += LANES) by_depth_from(p, first, 1, p->outputs - first, rows, type);
}

#define FOR_ROWS(function)                                \
    switch (rows) {                                       \
    case 1: FOR_TYPE(type, function, p, 1); break;        \
    case 2: FOR_TYPE(type, function, p, 2); break;        \
    case 3: FOR_TYPE(type, function, p, 3); break;        \
    default: FOR_TYPE(type, function, p, FEW_ROWS); break; \
    }

static void few_by_outputs(struct few_rows *p, integer rows, integer type) { FOR_ROWS(by_outputs_of) }
static void few_by_depth(struct few_rows *p, integer rows, integer type) { FOR_ROWS(by_depth_of) }
