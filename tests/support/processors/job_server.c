/* Reads jobs with their tensors from standard input, runs them, and writes each one's output. */
#include <stdio.h>

#include "cpu.h"

const struct kernels *kvgraft_kernels(const char *name);

static void take(void *into, integer bytes) {
    if (bytes && fread(into, bytes, 1, stdin) != 1) exit(0);
}

int main(int count, char **arguments) {
    const struct kernels *kernels = kvgraft_kernels(arguments[count - 1]);
    for (;;) {
        struct { integer kernel, threads, pointers, bytes; } header;
        union { struct product product; struct attention attention; struct map map; struct sums sums; } job;
        void *tensors[8];
        integer sizes[8];
        take(&header, sizeof header);
        take(&job, header.bytes);
        for (int i = 0; i < header.pointers; i++) {
            take(&sizes[i], sizeof sizes[i]);
            tensors[i] = sizes[i] ? malloc(sizes[i]) : NULL;
            take(tensors[i], sizes[i]);
        }
        memcpy(&job, tensors, header.pointers * sizeof *tensors);
        enum status status = header.kernel == 0   ? kernels->product(&job.product, header.threads)
                             : header.kernel == 1 ? kernels->attention(&job.attention, header.threads)
                             : header.kernel == 2 ? kernels->map(&job.map, header.threads)
                                                  : kernels->sums(&job.sums, header.threads);
        if (status != DONE) return 1;
        fwrite(tensors[0], sizes[0], 1, stdout);
        fflush(stdout);
        for (int i = 0; i < header.pointers; i++) free(tensors[i]);
    }
}
