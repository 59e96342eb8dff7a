/* portable-1 on CUDA. It needs no header of the toolkit's, so NVRTC alone compiles it, with --fmad=false.
 *
 * One thread owns each sum. Tensor cores are not used, since their order of summing is not defined.
 * Every kernel runs with THREADS threads to a block, in a grid of one dimension.
 */

#define INLINE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define THREADS 128

#include "jobs.h"

#include "one_lane.h"

#include "functions.h"
#include "wide_functions.h"

INLINE float item_at(const char *items, integer index, integer type) {
    return load_widened(items + index * item_size(type), (int)type);
}

/* Copies a piece of a matrix into shared memory, as piece[step of the sum][row]. What lies outside is 0.
 * Neighbouring threads read neighbouring items. */
template <int DEPTH, int ROWS>
INLINE void stage(float (*piece)[ROWS + 1], const char *items, integer type, integer row_stride, integer depth_stride,
                  integer rows, integer depth) {
    for (int i = threadIdx.x; i < DEPTH * ROWS; i += THREADS) {
        const int d = depth_stride == 1 ? i % DEPTH : i / ROWS, row = depth_stride == 1 ? i / DEPTH : i % ROWS;
        piece[d][row] = row < rows && d < depth ? item_at(items, row * row_stride + d * depth_stride, type) : 0.0f;
    }
}

/* A block computes ROWS x OUTPUTS sums. Its threads stand in lines of ACROSS, and each has every ACROSS-th output. */
template <int ROWS, int OUTPUTS, int ACROSS, int DEPTH> INLINE void product_block(const struct product &job) {
    const int DOWN = THREADS / ACROSS, OWN_ROWS = ROWS / DOWN, OWN_OUTPUTS = OUTPUTS / ACROSS;
    __shared__ float x[DEPTH][ROWS + 1], weights[DEPTH][OUTPUTS + 1];
    const integer output_blocks = (job.outputs + OUTPUTS - 1) / OUTPUTS, row_blocks = (job.rows + ROWS - 1) / ROWS;
    const integer first_row = blockIdx.x % row_blocks * ROWS;
    const integer first_output = blockIdx.x / row_blocks % output_blocks * OUTPUTS;
    const integer batch = blockIdx.x / row_blocks / output_blocks;
    const int down = threadIdx.x / ACROSS, across = threadIdx.x % ACROSS;
    float sums[OWN_ROWS][OWN_OUTPUTS] = {};
    for (integer start = 0; start < job.depth; start += DEPTH) {
        const int depth = (int)least(DEPTH, job.depth - start);
        const float *x_at = job.x + batch * job.x_batch + first_row * job.x_row + start;
        const integer offset = batch * job.weights_batch + first_output * job.weights_output + start * job.weights_depth;
        stage<DEPTH, ROWS>(x, (const char *)x_at, FLOAT32, job.x_row, 1, job.rows - first_row, depth);
        stage<DEPTH, OUTPUTS>(weights, job.weights + offset * item_size(job.type), job.type, job.weights_output,
                              job.weights_depth, job.outputs - first_output, depth);
        __syncthreads();
        for (int d = 0; d < depth; d++)
#pragma unroll
            for (int r = 0; r < OWN_ROWS; r++)
#pragma unroll
                for (int o = 0; o < OWN_OUTPUTS; o++)
                    sums[r][o] = fused(x[d][r * DOWN + down], weights[d][o * ACROSS + across], sums[r][o]);
        __syncthreads();
    }
#pragma unroll
    for (int r = 0; r < OWN_ROWS; r++)
#pragma unroll
        for (int o = 0; o < OWN_OUTPUTS; o++) {
            const integer row = first_row + r * DOWN + down, output = first_output + o * ACROSS + across;
            if (row < job.rows && output < job.outputs)
                job.out[(batch * job.rows + row) * job.outputs + output] = sums[r][o] + (job.bias ? job.bias[output] : 0.0f);
        }
}

KERNEL product_of_many_rows(const struct product job) { product_block<64, 128, 16, 16>(job); }
KERNEL product_of_few_rows(const struct product job) { product_block<4, 32, 32, 128>(job); }

#define QUERIES 8      /* Of one head, that a block takes through the keys together. */
#define KEY_PIECE 32   /* Items of each key that are in shared memory at once. */
#define OWN_VALUES 4   /* Items of a value that a thread may own, so a value has at most 512. */

/* A thread has one key while it scores, and some items of the value while it mixes. */
KERNEL attention(const struct attention job) {
    static_assert(THREADS == KEY_BLOCK, "a thread has one key of a block");
    __shared__ float q[KEY_PIECE][QUERIES + 1], k[KEY_PIECE][KEY_BLOCK + 1], scores[QUERIES][KEY_BLOCK + 1];
    __shared__ float block_peaks[QUERIES], block_weights[QUERIES];
    const int thread = threadIdx.x, size = item_size(job.type);
    const integer head = blockIdx.x % job.heads, key_head = head / (job.heads / job.key_heads);
    const integer first_query = blockIdx.x / job.heads * QUERIES, queries = least(QUERIES, job.queries - first_query);
    const integer own_row = job.keys - job.queries + first_query, end = own_row + queries;

    float peaks[QUERIES], weights[QUERIES], values[OWN_VALUES][QUERIES] = {};
    integer first_visible[QUERIES], first = end;
#pragma unroll
    for (int r = 0; r < QUERIES; r++) {
        peaks[r] = job.sinks ? job.sinks[head] : LOWEST;
        weights[r] = job.sinks ? 1.0f : 0.0f;
        first_visible[r] = r >= queries ? end : job.first_visible ? job.first_visible[first_query + r] : 0;
        first = least(first, first_visible[r]);
    }
    for (integer count; first < end; first += count) {
        count = least(KEY_BLOCK - (job.position + first) % KEY_BLOCK, end - first);
        float dots[QUERIES] = {};
        for (integer start = 0; start < job.key_size; start += KEY_PIECE) {
            const int depth = (int)least(KEY_PIECE, job.key_size - start);
            const float *q_at = job.q + head * job.q_head + first_query * job.q_row + start;
            const char *k_at = job.k + (key_head * job.k_head + first * job.k_row + start) * size;
            stage<KEY_PIECE, QUERIES>(q, (const char *)q_at, FLOAT32, job.q_row, 1, queries, depth);
            stage<KEY_PIECE, KEY_BLOCK>(k, k_at, job.type, job.k_row, 1, count, depth);
            __syncthreads();
            for (int d = 0; d < depth; d++)
#pragma unroll
                for (int r = 0; r < QUERIES; r++) dots[r] = fused(q[d][r] * (float)job.scale, k[d][thread], dots[r]);
            __syncthreads();
        }
#pragma unroll
        for (int r = 0; r < QUERIES; r++) {
            const integer key = first + thread;
            const bool is_visible = thread < count && key >= first_visible[r] && key <= own_row + r;
            scores[r][thread] = !is_visible ? -INFINITE : job.cap ? capped(dots[r], (float)job.cap) : dots[r];
        }
        __syncthreads();
        if (thread < QUERIES) {
            float peak = LOWEST;
            for (int key = 0; key < count; key++) peak = larger(peak, scores[thread][key]);
            block_peaks[thread] = peak;
        }
        __syncthreads();
#pragma unroll
        for (int r = 0; r < QUERIES; r++) scores[r][thread] = exp_without_overflow(scores[r][thread] - block_peaks[r]);
        __syncthreads();
        if (thread < QUERIES) {
            float weight = 0;
            for (int key = 0; key < count; key++) weight += scores[thread][key];
            block_weights[thread] = weight;
        }
        __syncthreads();
        struct rescaling by[QUERIES];
#pragma unroll
        for (int r = 0; r < QUERIES; r++) {
            by[r] = rescale(peaks[r], block_peaks[r]);
            peaks[r] = by[r].peak;
            weights[r] = merged(by[r], weights[r], block_weights[r]);
        }
#pragma unroll
        for (int own = 0; own < OWN_VALUES; own++) {
            const integer item = own * THREADS + thread;
            if (item >= job.value_size) continue;
            float mixed[QUERIES] = {};
            for (int key = 0; key < count; key++) {
                const float value = item_at(job.v, key_head * job.v_head + (first + key) * job.v_row + item, job.type);
#pragma unroll
                for (int r = 0; r < QUERIES; r++) mixed[r] = fused(scores[r][key], value, mixed[r]);
            }
#pragma unroll
            for (int r = 0; r < QUERIES; r++) values[own][r] = merged(by[r], values[own][r], mixed[r]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int own = 0; own < OWN_VALUES; own++)
#pragma unroll
        for (int r = 0; r < QUERIES; r++) {
            const integer item = own * THREADS + thread;
            if (item < job.value_size && r < queries)
                job.out[((first_query + r) * job.heads + head) * job.value_size + item] = (values[own][r] + 0.0f) / weights[r];
        }
}

KERNEL map(const struct map job) {
    const integer i = (integer)blockIdx.x * THREADS + threadIdx.x;
    if (i < job.count) job.out[i] = job.function <= RSQRT ? apply(job.function, job.x[i]) : apply_wide(&job, i);
}

KERNEL sums(const struct sums job) {
    const integer row = (integer)blockIdx.x * THREADS + threadIdx.x;
    if (row >= job.rows) return;
    float total = 0;
    for (integer i = row * job.length; i < (row + 1) * job.length; i++) {
        total += job.x[i];
        if (job.running) job.out[i] = total;
    }
    if (!job.running) job.out[row] = total;
}
