/* Matrix products. With many rows, a task widens a panel of the weights into its cache, and runs tiles on it. */

#define PANEL 64                 /* Outputs. */
#define PANEL_DEPTH 768          /* The panel then stays in the second-level cache. */
#define PANEL_ROWS 512           /* That share the cost of widening it. */
#define SHORT_ROWS 32            /* With no more than these, waiting for the weights is much of the time. */
#define LEAST_SHARED_WORK 65536  /* Multiply-adds. Less than this is done sooner by one thread. */

/* Each task has `outputs` outputs of `rows` rows of one batch. */
struct product_plan {
    const struct product *job;
    integer rows, outputs, row_tasks, output_tasks;
};

/* One task's share of a job, as a job with one batch whose output has rows of `out_row` floats. */
static struct product share_of(const struct product_plan *plan, integer number) {
    const struct product *job = plan->job;
    integer first_output = number % plan->output_tasks * plan->outputs;
    integer first_row = number / plan->output_tasks % plan->row_tasks * plan->rows;
    integer batch = number / plan->output_tasks / plan->row_tasks;
    struct product share = *job;
    share.out += (batch * job->rows + first_row) * job->outputs + first_output;
    share.x += batch * job->x_batch + first_row * job->x_row;
    share.weights += (batch * job->weights_batch + first_output * job->weights_output) * item_size(job->type);
    if (job->bias) share.bias += first_output;
    share.rows = least(plan->rows, job->rows - first_row);
    share.outputs = least(plan->outputs, job->outputs - first_output);
    return share;
}

/* The weights of some outputs of a share, if they are one piece of memory. */
static struct upcoming weights_from(const struct product *share, integer first, integer end) {
    integer stride = share->weights_output * item_size(share->type);
    if (share->weights_depth != 1 || share->weights_output != share->depth) return (struct upcoming){0};
    return (struct upcoming){share->weights + first * stride, share->weights + least(end, share->outputs) * stride};
}

static void few_rows_task(const void *argument, integer number, float *scratch) {
    (void)scratch;
    const struct product_plan *plan = argument;
    const struct product share = share_of(plan, number);
    const integer out_row = plan->job->outputs;
    const int by_outputs = share.weights_depth == 1;
    struct few_rows p = {
        .out = share.out, .x = share.x, .weights = share.weights,
        .out_row = out_row, .x_row = share.x_row, .outputs = share.outputs, .depth = share.depth,
        .stride = (by_outputs ? share.weights_output : share.weights_depth) * item_size(share.type),
        .upcoming = weights_from(&share, GROUPS * LANES, share.outputs),
    };
    if (by_outputs) few_by_outputs(&p, share.rows, share.type);
    else few_by_depth(&p, share.rows, share.type);
    for (integer r = 0; r < share.rows; r++)
        for (integer o = 0; o < share.outputs; o++) share.out[r * out_row + o] += share.bias ? share.bias[o] : 0.0f;
}

/* Widens `depth` steps from `start` on, of up to LANES outputs from `first` on, into a column of a tile's `b`. */
INLINE void widen_lanes(float *b, const struct product *share, integer first, integer start, integer depth, int type) {
    const int size = item_size(type), step = column_count(type);
    const integer left = share->outputs - first;
    const char *at = share->weights + (first * share->weights_output + start * share->weights_depth) * size;
    if (share->weights_depth != 1) {
        for (integer d = 0; d < depth; d++) store(b + d * TILE, load_some(at + d * share->weights_depth * size, left, type));
        return;
    }
    const integer stride = share->weights_output * size;
    integer d = 0;
    if (left >= LANES)
        for (; d + step <= depth; d += step) {
            words columns[4];
            load_columns(at + d * size, stride, columns);
            UNROLLED for (int i = 0; i < step; i++) store(b + (d + i) * TILE, column(columns, i, type));
        }
    for (; d < depth; d += step) {
        words columns[4];
        load_edge_columns(at + d * size, stride, left, (depth - d) * size, columns);
        for (int i = 0; i < least(step, depth - d); i++) store(b + (d + i) * TILE, column(columns, i, type));
    }
}

/* Computes up to TILE outputs of a share from `first` on. */
static void multiply_strip(const struct product *share, integer first, integer out_row, struct upcoming *upcoming,
                           float *scratch) {
    const integer width = least(TILE, share->outputs - first);
    const int vectors = divided_up(width, LANES), is_whole = width % LANES == 0;
    float *addends = scratch, *b = addends + TILE, *spare_sums = b + PANEL_DEPTH * TILE;
    for (integer o = 0; o < TILE; o++) addends[o] = share->bias && o < width ? share->bias[first + o] : 0.0f;
    /* With few rows, a short piece is still in the first-level cache when it is used. */
    const integer longest = share->rows <= SHORT_ROWS ? 6144 / TILE : PANEL_DEPTH;
    const integer piece = rounded_up(divided_up(share->depth, divided_up(share->depth, least(longest, PANEL_DEPTH))), 8);
    for (integer start = 0; start < share->depth; start += piece) {
        const integer depth = least(piece, share->depth - start);
        for (int v = 0; v < vectors; v++) FOR_TYPE(share->type, widen_lanes, b + v * LANES, share, first + v * LANES, start, depth);
        struct tile_product p = {
            .sums = is_whole ? share->out + first : spare_sums, .sums_row = is_whole ? out_row : TILE,
            .a = share->x + start, .a_stride = share->x_row, .b = b, .depth = depth,
            .resumes = start > 0, .addends = start + depth == share->depth ? addends : NULL, .upcoming = *upcoming,
        };
        multiply(&p, share->rows, vectors);
        *upcoming = p.upcoming;
    }
    if (!is_whole)
        for (integer r = 0; r < share->rows; r++)
            memcpy(share->out + r * out_row + first, spare_sums + r * TILE, width * sizeof(float));
}

static void many_rows_task(const void *argument, integer number, float *scratch) {
    const struct product_plan *plan = argument;
    const struct product share = share_of(plan, number);
    for (integer first = 0; first < share.outputs; first += TILE) {
        struct upcoming upcoming = weights_from(&share, first + TILE, first + 2 * TILE);
        multiply_strip(&share, first, plan->job->outputs, &upcoming, scratch);
    }
}

static enum status product(const struct product *job, int threads) {
    const integer work = job->batches * job->rows * job->outputs * job->depth;
    if (work < LEAST_SHARED_WORK) threads = 1;
    struct product_plan plan = {.job = job, .rows = job->rows, .outputs = PANEL};
    if (job->rows <= SHORT_ROWS) {
        /* Long runs of weights, which the processor can fetch ahead, and as many for each thread. */
        integer tasks_a_thread = 1 + job->outputs * job->depth / threads / (1 << 21);
        plan.outputs = rounded_up(divided_up(job->outputs, threads * tasks_a_thread), GROUPS * LANES);
    } else {
        /* Enough tasks that no thread is left waiting long for the last. */
        integer panels = job->batches * divided_up(job->outputs, PANEL);
        integer row_tasks = divided_up(job->rows, PANEL_ROWS);
        while (panels * row_tasks % threads && panels * row_tasks < 16 * threads && job->rows / (row_tasks + 1) >= SHORT_ROWS)
            row_tasks++;
        plan.rows = divided_up(job->rows, row_tasks);
    }
    plan.row_tasks = divided_up(job->rows, plan.rows);
    plan.output_tasks = divided_up(job->outputs, plan.outputs);
    const integer tasks = job->batches * plan.row_tasks * plan.output_tasks;
    if (job->rows <= FEW_ROWS) return run_tasks(few_rows_task, &plan, tasks, 0, threads);
    return run_tasks(many_rows_task, &plan, tasks, (1 + PANEL_DEPTH + PANEL_ROWS) * TILE, threads);
}
