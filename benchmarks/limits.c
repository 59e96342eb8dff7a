/* What one core can do at best: multiply-adds in its widest registers, and reading memory. */
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float lanes __attribute__((vector_size(BYTES), aligned(4)));
#define CHAINS 12

volatile lanes sink;

/* Returns how many floating-point operations it did. */
double multiply_and_add(long rounds) {
    lanes sums[CHAINS], factor = sink, addend = sink;
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sink;
    for (long round = 0; round < rounds; round++)
#pragma GCC unroll 16
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + addend;
    for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain];
    return 2.0 * rounds * CHAINS * (BYTES / 4);
}

/* Reads four runs side by side, which is faster than one. Returns how many bytes it read. */
double read_memory(const lanes *memory, size_t bytes) {
    const size_t quarter = bytes / BYTES / 4;
    lanes sums[4] = {0};
    for (size_t at = 0; at < quarter; at++)
#pragma GCC unroll 4
        for (int run = 0; run < 4; run++) sums[run] += memory[run * quarter + at];
    sink = sums[0] + sums[1] + sums[2] + sums[3];
    return bytes;
}
