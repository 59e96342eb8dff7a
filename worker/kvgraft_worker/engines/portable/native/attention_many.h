/* Attention for many rows. Each lane has one row, so that the softmax too works lane by lane.
 *
 * A *tile* is up to TILE rows, and each of its arrays has a line of TILE floats for each item. A *band* is the
 * tiles that one task takes through the keys together, to share the cost of widening them.
 */

#define BAND_ROWS 256
#define BAND_TILES (BAND_ROWS / TILE)
#define MOST_PARTIAL_FLOATS (1 << 23)

/* With too few bands for the threads, each band's blocks are shared among `splits` tasks, which leave their
 * partials to be merged afterwards. */
struct many_plan {
    const struct attention *job;
    integer bands, splits;
    float *partials; /* By key head, tile and block. Null unless it is split. */
};

struct query_tile {
    integer first_row, rows;
    int vectors;
    struct range any_sees, all_see;
    float *queries; /* Scaled. */
    float *bounds;  /* Each row's first key, and then the end of its keys. */
    float *total;   /* The partials that have been merged so far. */
};

INLINE integer tile_count(const struct attention *job) { return divided_up(row_count(job), TILE); }
INLINE integer partial_floats(const struct attention *job) { return (VALUES + job->value_size) * TILE; }
INLINE integer tile_floats(const struct attention *job) { return (job->key_size + 2) * TILE + partial_floats(job); }

INLINE float *kept_partial(const struct many_plan *plan, integer key_head, const struct query_tile *tile, integer block) {
    const struct attention *job = plan->job;
    const integer number = key_head * tile_count(job) + tile->first_row / TILE;
    return plan->partials + (number * block_count(job) + block) * partial_floats(job);
}

static struct query_tile start_tile(const struct attention *job, integer key_head, integer number, float *memory) {
    struct query_tile tile = {.first_row = number * TILE, .any_sees = {job->keys, 0}, .all_see = {0, job->keys}};
    tile.rows = least(TILE, row_count(job) - tile.first_row);
    tile.vectors = divided_up(tile.rows, LANES);
    tile.queries = memory;
    tile.bounds = tile.queries + job->key_size * TILE;
    tile.total = tile.bounds + 2 * TILE;
    memset(tile.total, 0, partial_floats(job) * sizeof(float));
    for (integer lane = 0; lane < tile.vectors * LANES; lane++) {
        const integer row = tile.first_row + least(lane, tile.rows - 1); /* Spare lanes repeat the last row. */
        const struct range visible = visible_to(job, row);
        const float *query = query_at(job, key_head, row);
        for (integer d = 0; d < job->key_size; d++) tile.queries[d * TILE + lane] = query[d] * (float)job->scale;
        tile.bounds[lane] = visible.first;
        tile.bounds[TILE + lane] = visible.end;
        tile.any_sees = (struct range){least(tile.any_sees.first, visible.first), most(tile.any_sees.end, visible.end)};
        tile.all_see = overlap(tile.all_see, visible);
        tile.total[PEAK * TILE + lane] = first_peak(job, key_head, row);
        tile.total[WEIGHT * TILE + lane] = first_weight(job);
    }
    return tile;
}

static void cap_and_mask(const struct attention *job, const struct query_tile *tile, struct range keys, float *scores) {
    for (integer key = keys.first; key < keys.end; key++, scores += TILE) {
        const int is_masked = key < tile->all_see.first || key >= tile->all_see.end;
        if (!is_masked && !job->cap) continue;
        for (int at = 0; at < tile->vectors * LANES; at += LANES) {
            lanes score = load(scores + at);
            if (job->cap) score = capped(score, (float)job->cap);
            score = if_less(splat(key), load(tile->bounds + at), -INFINITE, score);
            store(scores + at, if_less(splat(key), load(tile->bounds + TILE + at), score, -INFINITE));
        }
    }
}

/* Turns scores into weights, and notes their peaks and sums in a partial. */
INLINE void weigh_tile(float *scores, integer count, float *partial, int vectors) {
    lanes peaks[TILE_VECTORS], weights[TILE_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) {
        peaks[v] = splat(LOWEST);
        weights[v] = splat(0);
    }
    for (integer key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < vectors; v++) peaks[v] = larger(peaks[v], load(scores + key * TILE + v * LANES));
    for (integer key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *at = scores + key * TILE + v * LANES;
            lanes weight = exp_without_overflow(load(at) - peaks[v]);
            store(at, weight);
            weights[v] += weight;
        }
    UNROLLED for (int v = 0; v < vectors; v++) {
        store(partial + PEAK * TILE + v * LANES, peaks[v]);
        store(partial + WEIGHT * TILE + v * LANES, weights[v]);
    }
}

/* One block's keys and values as float32, and those of the next block where they lie. */
struct widened_block {
    struct range keys;
    float *k, *v;
    struct upcoming next_keys, next_values;
};

INLINE void widen_rows(float *out, const char *at, integer stride, integer rows, integer size, int type) {
    for (integer row = 0; row < rows; row++, out += size, at += stride * item_size(type))
        for (integer d = 0; d < size; d += LANES)
            store_some(out + d, size - d, load_some(at + d * item_size(type), size - d, type));
}

static void attend_block(const struct attention *job, const struct query_tile *tile, struct widened_block *block,
                         float *scores, float *partial) {
    const struct range keys = overlap(block->keys, tile->any_sees);
    const integer count = keys.end - keys.first, skipped = keys.first - block->keys.first;
    struct tile_product scoring = {
        .sums = scores, .sums_row = TILE, .b = tile->queries, .depth = job->key_size,
        .a = block->k + skipped * job->key_size, .a_stride = job->key_size, .upcoming = block->next_keys,
    };
    multiply(&scoring, count, tile->vectors);
    if (job->cap || keys.first < tile->all_see.first || keys.end > tile->all_see.end) cap_and_mask(job, tile, keys, scores);
#define WEIGH(n) \
    if (n <= TILE_VECTORS && tile->vectors == n) weigh_tile(scores, count, partial, n);
    WEIGH(1) WEIGH(2) WEIGH(3) WEIGH(4)
    struct tile_product mixing = {
        .sums = partial + VALUES * TILE, .sums_row = TILE, .b = scores, .depth = count,
        .a = block->v + skipped * job->value_size, .a_stride = job->value_size, .upcoming = block->next_values,
    };
    multiply_transposed(&mixing, job->value_size, tile->vectors);
    block->next_keys = scoring.upcoming;
    block->next_values = mixing.upcoming;
}

static void merge_partial(const struct attention *job, const struct query_tile *tile, const float *partial) {
    float *total = tile->total;
    const integer end = partial_floats(job);
    for (int lane = 0; lane < tile->vectors * LANES; lane += LANES) {
        const struct rescaling by = rescale(load(total + PEAK * TILE + lane), load(partial + PEAK * TILE + lane));
        store(total + PEAK * TILE + lane, by.peak);
        for (integer at = WEIGHT * TILE + lane; at < end; at += TILE)
            store(total + at, merged(by, load(total + at), load(partial + at)));
    }
}

static void finish_tile(const struct attention *job, integer key_head, const struct query_tile *tile) {
    float *values = tile->total + VALUES * TILE;
    for (int lane = 0; lane < tile->vectors * LANES; lane += LANES) {
        const lanes weight = load(tile->total + WEIGHT * TILE + lane);
        for (integer at = lane; at < job->value_size * TILE; at += TILE) store(values + at, (load(values + at) + 0.0f) / weight);
    }
    for (integer lane = 0; lane < tile->rows; lane++) {
        float *out = output_at(job, key_head, tile->first_row + lane);
        for (integer d = 0; d < job->value_size; d++) out[d] = values[d * TILE + lane];
    }
}

INLINE int sees_block(const struct attention *job, const struct query_tile *tile, integer block) {
    const struct range keys = overlap(keys_of_block(job, block), tile->any_sees);
    return keys.first < keys.end;
}

static void band_task(const void *argument, integer number, float *scratch) {
    const struct many_plan *plan = argument;
    const struct attention *job = plan->job;
    const integer split = number % plan->splits, key_head = number / plan->splits % job->key_heads;
    const integer band = plan->bands - 1 - number / plan->splits / job->key_heads; /* The longest first. */
    const integer first_tile = tile_count(job) * band / plan->bands;
    const integer count = tile_count(job) * (band + 1) / plan->bands - first_tile;
    float *scores = scratch, *partial = scores + KEY_BLOCK * TILE;
    struct widened_block widened = {.k = partial + partial_floats(job)};
    widened.v = widened.k + KEY_BLOCK * job->key_size;
    float *memory = widened.v + KEY_BLOCK * job->value_size;

    struct query_tile tiles[BAND_TILES];
    struct range seen = {job->keys, 0};
    for (integer t = 0; t < count; t++) {
        tiles[t] = start_tile(job, key_head, first_tile + t, memory + t * tile_floats(job));
        seen = (struct range){least(seen.first, tiles[t].any_sees.first), most(seen.end, tiles[t].any_sees.end)};
    }
    const integer first_block = block_of(job, seen.first), blocks = block_of(job, seen.end - 1) + 1 - first_block;
    const integer end = first_block + blocks * (split + 1) / plan->splits;
    for (integer block = first_block + blocks * split / plan->splits; block < end; block++) {
        const struct range keys = widened.keys = overlap(keys_of_block(job, block), seen);
        const integer rows = keys.end - keys.first;
        FOR_TYPE(job->type, widen_rows, widened.k, key_at(job, key_head, keys.first), job->k_row, rows, job->key_size);
        FOR_TYPE(job->type, widen_rows, widened.v, value_at(job, key_head, keys.first), job->v_row, rows, job->value_size);
        widened.next_keys = keys_in(job, key_head, keys_of_block(job, block + 1));
        widened.next_values = values_in(job, key_head, keys_of_block(job, block + 1));
        for (const struct query_tile *tile = tiles; tile < tiles + count; tile++) {
            if (!sees_block(job, tile, block)) continue;
            attend_block(job, tile, &widened, scores, plan->partials ? kept_partial(plan, key_head, tile, block) : partial);
            if (!plan->partials) merge_partial(job, tile, partial);
        }
    }
    if (!plan->partials)
        for (integer t = 0; t < count; t++) finish_tile(job, key_head, &tiles[t]);
}

static void merge_task(const void *argument, integer number, float *scratch) {
    const struct many_plan *plan = argument;
    const struct attention *job = plan->job;
    const integer key_head = number / tile_count(job);
    const struct query_tile tile = start_tile(job, key_head, number % tile_count(job), scratch);
    for (integer block = 0; block < block_count(job); block++)
        if (sees_block(job, &tile, block)) merge_partial(job, &tile, kept_partial(plan, key_head, &tile, block));
    finish_tile(job, key_head, &tile);
}

static enum status attend_many(const struct attention *job, int threads) {
    const integer tiles = tile_count(job), partials = job->key_heads * tiles * block_count(job) * partial_floats(job);
    struct many_plan plan = {.job = job, .bands = divided_up(tiles, BAND_TILES), .splits = 1};
#define IS_UNEVEN (job->key_heads * plan.bands % threads && job->key_heads * plan.bands < 8 * threads)
    while (IS_UNEVEN && plan.bands < tiles * TILE / 64) plan.bands++;
    if (IS_UNEVEN && block_count(job) >= 2 * threads && partials <= MOST_PARTIAL_FLOATS) {
        plan.splits = threads;
        plan.partials = shared_scratch(partials);
        if (!plan.partials) return OUT_OF_MEMORY;
    }
    const integer scratch =
        KEY_BLOCK * (TILE + job->key_size + job->value_size) + partial_floats(job) + BAND_TILES * tile_floats(job);
    enum status status = run_tasks(band_task, &plan, job->key_heads * plan.bands * plan.splits, scratch, threads);
    if (status != DONE || !plan.partials) return status;
    return run_tasks(merge_task, &plan, job->key_heads * tiles, tile_floats(job), threads);
}
