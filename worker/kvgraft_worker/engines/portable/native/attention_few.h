/* Attention for a few rows, as in decoding. Lanes run across keys and then across a value's items, and
 * threads across blocks. */

struct few_plan {
    const struct attention *job;
    integer tasks;
    float *partials; /* By key head, block and row. */
};

INLINE integer few_partial_size(const struct attention *job) { return VALUES + job->value_size; }

INLINE float *few_partial(const struct few_plan *plan, integer key_head, integer block, integer row) {
    const struct attention *job = plan->job;
    return plan->partials + ((key_head * block_count(job) + block) * row_count(job) + row) * few_partial_size(job);
}

/* Turns a row's scores for `keys` into weights, and returns their peak. */
static float weigh_row(const struct attention *job, integer row, struct range keys, float *scores) {
    const struct range visible = overlap(visible_to(job, row), keys);
    const integer count = rounded_up(keys.end - keys.first, LANES);
    if (job->cap)
        for (integer i = 0; i < count; i += LANES) store(scores + i, capped(load(scores + i), (float)job->cap));
    for (integer i = 0; i < least(visible.first - keys.first, count); i++) scores[i] = -INFINITY;
    for (integer i = most(visible.end - keys.first, 0); i < count; i++) scores[i] = -INFINITY;
    lanes peaks = splat(LOWEST);
    for (integer i = 0; i < count; i += LANES) peaks = larger(peaks, load(scores + i));
    float each[LANES], peak = LOWEST;
    store(each, peaks);
    for (int lane = 0; lane < LANES; lane++) peak = each[lane] > peak ? each[lane] : peak;
    for (integer i = 0; i < count; i += LANES) store(scores + i, exp_without_overflow(load(scores + i) - peak));
    return peak;
}

static void few_attend_block(const struct few_plan *plan, integer key_head, integer block, const float *queries,
                             float *scores) {
    const struct attention *job = plan->job;
    const struct range keys = keys_of_block(job, block);
    const integer count = keys.end - keys.first, size = item_size(job->type), stride = few_partial_size(job);
    struct few_rows scoring = {
        .out = scores, .out_row = KEY_BLOCK, .x_row = job->key_size, .outputs = count, .depth = job->key_size,
        .weights = key_at(job, key_head, keys.first), .stride = job->k_row * size,
        .upcoming = keys_in(job, key_head, keys_of_block(job, block + 1)),
    };
    struct few_rows mixing = {
        .out_row = stride, .x = scores, .x_row = KEY_BLOCK, .outputs = job->value_size, .depth = count,
        .weights = value_at(job, key_head, keys.first), .stride = job->v_row * size,
        .upcoming = values_in(job, key_head, keys_of_block(job, block + 1)),
    };
    for (integer first = 0; first < row_count(job); first += FEW_ROWS) {
        const integer rows = least(FEW_ROWS, row_count(job) - first);
        float *partials = few_partial(plan, key_head, block, first);
        scoring.x = queries + first * job->key_size;
        few_by_outputs(&scoring, rows, job->type);
        for (integer r = 0; r < rows; r++)
            partials[r * stride + PEAK] = weigh_row(job, first + r, keys, scores + r * KEY_BLOCK);
        float weights[FEW_ROWS] = {0};
        for (integer i = 0; i < count; i++)
            UNROLLED for (int r = 0; r < FEW_ROWS; r++) weights[r] += scores[r * KEY_BLOCK + i];
        for (integer r = 0; r < rows; r++) partials[r * stride + WEIGHT] = weights[r];
        mixing.out = partials + VALUES;
        few_by_depth(&mixing, rows, job->type);
    }
}

static void few_blocks_task(const void *argument, integer number, float *scratch) {
    const struct few_plan *plan = argument;
    const struct attention *job = plan->job;
    const integer blocks = block_count(job), all = job->key_heads * blocks;
    const integer first = all * number / plan->tasks, end = all * (number + 1) / plan->tasks;
    float *scores = scratch, *queries = scores + FEW_ROWS * KEY_BLOCK;
    memset(scores, 0, FEW_ROWS * KEY_BLOCK * sizeof(float));
    for (integer at = first; at < end; at++) {
        if (at == first || at % blocks == 0)
            for (integer row = 0; row < row_count(job); row++) {
                const float *query = query_at(job, at / blocks, row);
                for (integer d = 0; d < job->key_size; d++) queries[row * job->key_size + d] = query[d] * (float)job->scale;
            }
        few_attend_block(plan, at / blocks, at % blocks, queries, scores);
    }
}

static void few_merge_task(const void *argument, integer number, float *values) {
    const struct few_plan *plan = argument;
    const struct attention *job = plan->job;
    const integer key_head = number / row_count(job), row = number % row_count(job), size = job->value_size;
    lanes peak = splat(first_peak(job, key_head, row)), weight = splat(first_weight(job));
    memset(values, 0, rounded_up(size, LANES) * sizeof(float));
    for (integer block = 0; block < block_count(job); block++) {
        const float *partial = few_partial(plan, key_head, block, row);
        const struct rescaling by = rescale(peak, splat(partial[PEAK]));
        peak = by.peak;
        weight = merged(by, weight, splat(partial[WEIGHT]));
        for (integer d = 0; d < size; d += LANES)
            store(values + d, merged(by, load(values + d), load_some((const char *)(partial + VALUES + d), size - d, FLOAT32)));
    }
    for (integer d = 0; d < size; d += LANES)
        store_some(output_at(job, key_head, row) + d, size - d, (load(values + d) + 0.0f) / weight);
}

static enum status attend_few(const struct attention *job, int threads) {
    const integer blocks = job->key_heads * block_count(job), rows = row_count(job);
    struct few_plan plan = {job, least(blocks, threads), shared_scratch(blocks * rows * few_partial_size(job))};
    if (!plan.partials) return OUT_OF_MEMORY;
    enum status status = run_tasks(few_blocks_task, &plan, plan.tasks, FEW_ROWS * KEY_BLOCK + rows * job->key_size, threads);
    if (status != DONE) return status;
    return run_tasks(few_merge_task, &plan, job->key_heads * rows, job->value_size + LANES, blocks > 32 ? threads : 1);
}
