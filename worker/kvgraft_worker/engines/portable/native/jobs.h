/* What a kernel is asked to do, on a CPU and on a GPU alike. `kernels.py` fills these in.
 *
 * A job has its pointers first, with the output before the others, then its integers, then its doubles.
 * Each field is 8 bytes. Strides count items, and an output is always contiguous float32.
 */
#ifndef KVGRAFT_JOBS_H
#define KVGRAFT_JOBS_H

typedef long long integer;

enum number_type { FLOAT32, BFLOAT16, FLOAT16 };

enum function { EXP, TANH, ERF, SIGMOID, SILU, GELU, GELU_TANH, SQRT, RSQRT, LOG, LOG1P, EXPM1, SIN, COS, POWER };

/* Attention takes keys in blocks of this many, counted from the prompt's first token. */
#define KEY_BLOCK 128

/* out[b][r][o] = the sum over d of x[b][r][d] * weights[b][o][d], plus bias[o] or +0.
 * One of the weights' last two strides is 1. */
struct product {
    float *out;
    const float *x;
    const char *weights;
    const float *bias;
    integer batches, rows, outputs, depth;
    integer x_batch, x_row;
    integer weights_batch, weights_output, weights_depth, type;
};

/* out[query][head] = causal attention. The queries belong to the last `queries` of the `keys` rows. */
struct attention {
    float *out;
    const float *q;
    const char *k, *v;
    const integer *first_visible; /* For each query, the first row that it sees. Null means row 0. */
    const float *sinks;           /* For each head, or null. */
    integer heads, key_heads, queries, keys, key_size, value_size;
    integer q_head, q_row, k_head, k_row, v_head, v_row, type;
    integer position; /* Of row 0 in the prompt. A window has dropped the rows before it. */
    double scale, cap; /* A cap of 0 means none. */
};

/* out[i] = function(x[i]), or x[i] to the power of exponents[i]. */
struct map {
    float *out;
    const float *x, *exponents;
    integer function, count;
};

/* out[r] = the sum of row r. If `running`, out[r][i] = the sum of its items up to i. */
struct sums {
    float *out;
    const float *x;
    integer rows, length, running;
};

#endif
