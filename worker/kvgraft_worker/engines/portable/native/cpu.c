/* The library's entry points. It has no threads of its own, and borrows torch's: a second pool would
 * compete with the first for the cores, since each spins for a while after its work. */

#include <fenv.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cpu.h"

#define EXPORTED __attribute__((visibility("default")))

/* OpenMP's GOMP_parallel. */
typedef void in_parallel(void (*body)(void *), void *argument, unsigned threads, unsigned flags);
static in_parallel *on_threads;

EXPORTED void kvgraft_use_threads(in_parallel *function) { on_threads = function; }

static void on_each_thread(void (*body)(void *), void *argument, int threads) {
    if (on_threads && threads > 1) on_threads(body, argument, threads, 0);
    else body(argument);
}

/* Each thread keeps its scratch, since faulting in new pages would cost more than a small job. */
struct scratch {
    integer floats;
    _Alignas(64) float memory[];
};
static pthread_key_t own_scratch_key, shared_scratch_key;

__attribute__((constructor)) static void make_keys(void) {
    pthread_key_create(&own_scratch_key, free);
    pthread_key_create(&shared_scratch_key, free);
}

static float *scratch_of(pthread_key_t key, integer floats) {
    struct scratch *kept = pthread_getspecific(key);
    if (kept && kept->floats >= floats) return kept->memory;
    void *fresh;
    floats += floats / 4;
    if (posix_memalign(&fresh, 64, sizeof *kept + floats * sizeof(float))) return NULL;
    free(kept);
    kept = fresh;
    kept->floats = floats;
    pthread_setspecific(key, kept);
    return kept->memory;
}

float *shared_scratch(integer floats) { return scratch_of(shared_scratch_key, floats); }

/* A program may have told a thread to flush subnormals, or to round another way. */
static _Thread_local fenv_t programs_flags;
static _Thread_local int holds;

static void hold_flags(void *unused) {
    (void)unused;
    if (holds++) return;
    fegetenv(&programs_flags);
    fesetenv(FE_DFL_ENV);
}

static void release_flags(void *unused) {
    (void)unused;
    if (holds && !--holds) fesetenv(&programs_flags);
}

/* Gives torch's threads the default flags, for the exact operators that are left to torch. */
EXPORTED void kvgraft_hold_flags(int threads) { on_each_thread(hold_flags, NULL, threads); }
EXPORTED void kvgraft_release_flags(int threads) { on_each_thread(release_flags, NULL, threads); }

struct tasks {
    task *work;
    const void *plan;
    integer count, scratch_floats;
    _Atomic integer next;
};

static void take_tasks(void *argument) {
    struct tasks *tasks = argument;
    float *scratch = scratch_of(own_scratch_key, tasks->scratch_floats);
    if (!scratch) return;
    hold_flags(NULL);
    for (integer number; (number = atomic_fetch_add(&tasks->next, 1)) < tasks->count;)
        tasks->work(tasks->plan, number, scratch);
    release_flags(NULL);
}

enum status run_tasks(task *work, const void *plan, integer count, integer scratch_floats, int threads) {
    struct tasks tasks = {work, plan, count, scratch_floats, 0};
    /* All the threads or one: OpenMP ends those that a smaller team leaves out. */
    on_each_thread(take_tasks, &tasks, count > 1 ? threads : 1);
    return tasks.next >= count ? DONE : OUT_OF_MEMORY;
}

/* The kernels of an instruction set, or null if this processor lacks it. */
EXPORTED const struct kernels *kvgraft_kernels(const char *name) {
#if defined(__x86_64__)
    /* Every processor that has both AVX2 and FMA also converts float16. */
    int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(name, "avx512") && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512_kernels;
    if (!strcmp(name, "avx2") && has_avx2) return &avx2_kernels;
#elif defined(__aarch64__)
    if (!strcmp(name, "neon")) return &neon_kernels;
#endif
    return strcmp(name, "plain") ? NULL : &plain_kernels;
}
