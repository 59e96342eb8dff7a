/* Reading numbers of each type, and the innermost loop of a matrix product with many rows. */

#define TILE (TILE_VECTORS * LANES)
#define CACHE_LINE 64

/* Calls an inline function with `type` as a constant last argument, so that its loops do not test it. */
#define FOR_TYPE(type, function, ...)                          \
    do {                                                       \
        if (type == FLOAT32) function(__VA_ARGS__, FLOAT32);   \
        else if (type == BFLOAT16) function(__VA_ARGS__, BFLOAT16); \
        else function(__VA_ARGS__, FLOAT16);                   \
    } while (0)

INLINE integer divided_up(integer a, integer b) { return (a + b - 1) / b; }
INLINE integer rounded_up(integer a, integer b) { return divided_up(a, b) * b; }

INLINE lanes load(const float *at) {
    lanes x;
    memcpy(&x, at, sizeof x);
    return x;
}

INLINE void store(float *at, lanes x) { memcpy(at, &x, sizeof x); }

/* Reads `count` items, which may be fewer than LANES. The other lanes are 0. */
INLINE lanes load_some(const char *at, integer count, int type) {
    if (count >= LANES) return load_widened(at, type);
    _Alignas(64) char padded[4 * LANES] = {0};
    memcpy(padded, at, count * item_size(type));
    __asm__("" : : "r"(padded) : "memory"); /* It is read as another type. */
    return load_widened(padded, type);
}

INLINE void store_some(float *at, integer count, lanes x) {
    if (count >= LANES) store(at, x);
    else memcpy(at, &x, count * sizeof(float));
}

/* How many items `load_columns` reads from each row. */
INLINE int column_count(int type) { return 16 / item_size(type); }

/* Item `index` of each row that `load_columns` has read. */
INLINE lanes column(const words columns[4], int index, int type) {
    if (type == FLOAT32) return from_bits(columns[index]);
    words pair = columns[index / 2];
    if (type == BFLOAT16) return from_bits(index % 2 ? pair & 0xffff0000u : pair << 16);
    return from_float16(index % 2 ? pair >> 16 : pair);
}

/* `load_columns` at a matrix's edge, where only some rows and bytes may be read. The rest are 0. */
static void load_edge_columns(const char *at, integer stride, integer rows, integer bytes, words columns[4]) {
    _Alignas(64) char padded[LANES][16] = {{0}};
    for (integer row = 0; row < least(rows, LANES); row++) memcpy(padded[row], at + row * stride, least(bytes, 16));
    load_columns(padded[0], 16, columns);
}

/* Memory that a loop asks for while it computes, so that it has arrived when the next loop needs it. */
struct upcoming {
    const char *next, *end;
};

INLINE void fetch_ahead(struct upcoming *upcoming, int lines) {
    if (upcoming->next >= upcoming->end) return;
    UNROLLED for (int line = 0; line < lines; line++) __builtin_prefetch(upcoming->next + line * CACHE_LINE, 0, 2);
    upcoming->next += lines * CACHE_LINE;
}

/* sums[r][lane] = the sum over d of a[r][d] * b[d][lane]. Each row of `b` is TILE floats from the last. */
struct tile_product {
    float *sums;
    const float *a, *b;
    integer sums_row, a_stride, depth;
    int resumes;          /* Whether `sums` has the start of each chain. */
    const float *addends; /* For each lane, to add once the chains have ended. It may be null. */
    struct upcoming upcoming;
};

/* With `a_is_transposed`, a[r][d] is at `d * a_stride + r`, and otherwise at `r * a_stride + d`. */
INLINE void multiply_tile(struct tile_product *p, integer first_row, int rows, int vectors, int a_is_transposed) {
    const integer a_row = a_is_transposed ? 1 : p->a_stride, a_depth = a_is_transposed ? p->a_stride : 1;
    const integer sums_row = p->sums_row;
    const float *a = p->a + first_row * a_row, *b = p->b, *end = b + p->depth * TILE;
    float *out = p->sums + first_row * sums_row;
    struct upcoming upcoming = p->upcoming;
    lanes sums[8][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = p->resumes ? load(out + r * sums_row + v * LANES) : splat(0);
    /* The loop has no test: with nothing to fetch ahead, it keeps asking for a line that it has. */
    const integer lines = (upcoming.end - upcoming.next) / CACHE_LINE;
    const integer ahead = lines <= 0 ? 0 : 2 * lines > p->depth ? CACHE_LINE / 2 : CACHE_LINE / 8;
    if (!ahead) upcoming.next = (const char *)b;
    _Pragma("GCC unroll 4") for (; b < end; a += a_depth, b += TILE) {
        __builtin_prefetch(upcoming.next, 0, 2);
        upcoming.next += ahead;
        lanes across[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) across[v] = load(b + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            lanes factor = splat(a[r * a_row]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = fused(factor, across[v], sums[r][v]);
        }
    }
    if (ahead) p->upcoming.next = upcoming.next;
    const float *addends = p->addends;
    if (addends)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += load(addends + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(out + r * sums_row + v * LANES, sums[r][v]);
}

INLINE void multiply_tiles(struct tile_product *p, integer rows, int vectors, int a_is_transposed) {
    const int limit = TILE_ROWS(vectors);
    for (integer row = 0, count; row < rows; row += count) {
        /* The last two tiles are made even, since a low one waits on its own chains. */
        integer left = rows - row;
        count = left >= 2 * limit ? limit : left > limit ? (left + 1) / 2 : left;
#define TILE_OF(n) \
    if (n <= limit && count == n) multiply_tile(p, row, n, vectors, a_is_transposed);
        TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6) TILE_OF(7) TILE_OF(8)
    }
}

INLINE void multiply_any_width(struct tile_product *p, integer rows, int vectors, int a_is_transposed) {
#define WIDTH_OF(n) \
    if (n <= TILE_VECTORS && vectors == n) multiply_tiles(p, rows, n, a_is_transposed);
    WIDTH_OF(1) WIDTH_OF(2) WIDTH_OF(3) WIDTH_OF(4)
}

static void multiply(struct tile_product *p, integer rows, int vectors) { multiply_any_width(p, rows, vectors, 0); }

static void multiply_transposed(struct tile_product *p, integer rows, int vectors) {
    multiply_any_width(p, rows, vectors, 1);
}
