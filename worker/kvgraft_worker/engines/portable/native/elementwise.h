/* Functions of each item, and the sums of rows. */

#define ITEMS_A_TASK 16384
#define ROWS_AT_ONCE 8 /* Their chains are independent, so the processor overlaps them. */

INLINE void apply_to_range(const struct map *job, integer first, integer end, int function) {
    const float *x = job->x;
    float *out = job->out;
    for (integer i = first; i < end; i += LANES)
        store_some(out + i, end - i, apply(function, load_some((const char *)(x + i), end - i, FLOAT32)));
}

static void map_task(const void *argument, integer number, float *scratch) {
    (void)scratch;
    const struct map *job = argument;
    const integer first = number * ITEMS_A_TASK, end = least(first + ITEMS_A_TASK, job->count);
    switch (job->function) {
#define APPLY(function) \
    case function: apply_to_range(job, first, end, function); break;
        APPLY(EXP) APPLY(TANH) APPLY(ERF) APPLY(SIGMOID) APPLY(SILU) APPLY(GELU) APPLY(GELU_TANH) APPLY(SQRT) APPLY(RSQRT)
    default:
        for (integer i = first; i < end; i++) job->out[i] = apply_wide(job, i);
    }
}

static enum status map(const struct map *job, int threads) {
    return run_tasks(map_task, job, divided_up(job->count, ITEMS_A_TASK), 0, threads);
}

INLINE integer rows_a_task(const struct sums *job) {
    return rounded_up(divided_up(ITEMS_A_TASK, job->length), ROWS_AT_ONCE);
}

static void sums_task(const void *argument, integer number, float *scratch) {
    (void)scratch;
    const struct sums *job = argument;
    const integer length = job->length, end = least((number + 1) * rows_a_task(job), job->rows);
    integer row = number * rows_a_task(job);
    for (; !job->running && row + ROWS_AT_ONCE <= end; row += ROWS_AT_ONCE) {
        float totals[ROWS_AT_ONCE] = {0};
        for (integer i = 0; i < length; i++)
            UNROLLED for (int r = 0; r < ROWS_AT_ONCE; r++) totals[r] += job->x[(row + r) * length + i];
        memcpy(job->out + row, totals, sizeof totals);
    }
    for (; row < end; row++) {
        float total = 0;
        for (integer i = row * length; i < (row + 1) * length; i++) {
            total += job->x[i];
            if (job->running) job->out[i] = total;
        }
        if (!job->running) job->out[row] = total;
    }
}

static enum status sums(const struct sums *job, int threads) {
    return run_tasks(sums_task, job, divided_up(job->rows, rows_a_task(job)), 0, threads);
}
