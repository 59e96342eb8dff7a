/* What the kernels of each instruction set have in common: how they get threads, and how they are found. */
#ifndef KVGRAFT_CPU_H
#define KVGRAFT_CPU_H

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "jobs.h"

#if defined(__FAST_MATH__) || (defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2)
#error "portable arithmetic needs each operation rounded as IEEE 754 says"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum status { DONE, OUT_OF_MEMORY };

/* Does task `number` of a plan. `scratch` is this thread's alone, and is aligned for any vector. */
typedef void task(const void *plan, integer number, float *scratch);

/* Runs tasks 0 to `count` - 1 in any order, each with `scratch_floats` of scratch. */
enum status run_tasks(task *work, const void *plan, integer count, integer scratch_floats, int threads);

/* Memory for the tasks of one job to share. It lasts until this thread asks again. Null if there is none. */
float *shared_scratch(integer floats);

struct kernels {
    enum status (*product)(const struct product *job, int threads);
    enum status (*attention)(const struct attention *job, int threads);
    enum status (*map)(const struct map *job, int threads);
    enum status (*sums)(const struct sums *job, int threads);
};

extern const struct kernels avx512_kernels, avx2_kernels, neon_kernels, plain_kernels;

#endif
