/* What the CPU's two ways to attend have in common.
 *
 * The heads that share a key head are worked on together. A *row* is one query of one of those heads, and
 * rows are in the order of their queries. Each block of keys gives a row its *partial*: the block's peak
 * score, its sum of weights, and its sums of weighted values. Partials are merged in the order of their blocks.
 */

enum partial_field { PEAK, WEIGHT, VALUES };

/* Rows of keys, from `first` to just before `end`. */
struct range {
    integer first, end;
};

INLINE struct range overlap(struct range a, struct range b) {
    return (struct range){most(a.first, b.first), least(a.end, b.end)};
}

INLINE integer heads_a_key(const struct attention *job) { return job->heads / job->key_heads; }
INLINE integer row_count(const struct attention *job) { return job->queries * heads_a_key(job); }
INLINE integer query_of(const struct attention *job, integer row) { return row / heads_a_key(job); }

INLINE integer head_of(const struct attention *job, integer key_head, integer row) {
    return key_head * heads_a_key(job) + row % heads_a_key(job);
}

INLINE const float *query_at(const struct attention *job, integer key_head, integer row) {
    return job->q + head_of(job, key_head, row) * job->q_head + query_of(job, row) * job->q_row;
}

INLINE float *output_at(const struct attention *job, integer key_head, integer row) {
    return job->out + (query_of(job, row) * job->heads + head_of(job, key_head, row)) * job->value_size;
}

INLINE const char *key_at(const struct attention *job, integer key_head, integer key) {
    return job->k + (key_head * job->k_head + key * job->k_row) * item_size(job->type);
}

INLINE const char *value_at(const struct attention *job, integer key_head, integer key) {
    return job->v + (key_head * job->v_head + key * job->v_row) * item_size(job->type);
}

INLINE struct upcoming keys_in(const struct attention *job, integer key_head, struct range keys) {
    return (struct upcoming){key_at(job, key_head, keys.first), key_at(job, key_head, keys.end)};
}

INLINE struct upcoming values_in(const struct attention *job, integer key_head, struct range keys) {
    return (struct upcoming){value_at(job, key_head, keys.first), value_at(job, key_head, keys.end)};
}

INLINE struct range visible_to(const struct attention *job, integer row) {
    const integer query = query_of(job, row);
    return (struct range){job->first_visible ? job->first_visible[query] : 0, job->keys - job->queries + query + 1};
}

/* Blocks are numbered from the one that has row 0 of the keys. */
INLINE integer block_of(const struct attention *job, integer key) { return (key + job->position % KEY_BLOCK) / KEY_BLOCK; }
INLINE integer block_count(const struct attention *job) { return block_of(job, job->keys - 1) + 1; }

INLINE struct range keys_of_block(const struct attention *job, integer block) {
    const integer first = block * KEY_BLOCK - job->position % KEY_BLOCK;
    return overlap((struct range){first, first + KEY_BLOCK}, (struct range){0, job->keys});
}

/* A sink is a first key with no value. */
INLINE float first_peak(const struct attention *job, integer key_head, integer row) {
    return job->sinks ? job->sinks[head_of(job, key_head, row)] : LOWEST;
}

INLINE float first_weight(const struct attention *job) { return job->sinks ? 1 : 0; }
