/* Attention, by the way that suits the number of rows. */

#include "attention_rows.h"

#include "attention_few.h"
#include "attention_many.h"

static enum status attention(const struct attention *job, int threads) {
    return row_count(job) <= most(FEW_ROWS, LANES / 2) ? attend_few(job, threads) : attend_many(job, threads);
}
