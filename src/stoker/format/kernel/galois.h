/* Matrix products over GF(2^8) with the polynomial 0x11d, as in ISA-L. Free of Python. */
#ifndef STOKER_GALOIS_H
#define STOKER_GALOIS_H

#include <stddef.h>
#include <stdint.h>

#define GALOIS_MAX_SHARDS 64

typedef struct {
    int count;
    uint8_t *bytes[GALOIS_MAX_SHARDS];
    size_t lengths[GALOIS_MAX_SHARDS];
} galois_shards;

typedef struct galois_product galois_product;

typedef struct {
    const char *name;
    /* Computes bytes [start, stop) of up to four rows in whole vectors; returns where it stopped. */
    size_t (*run)(const galois_product *, size_t start, size_t stop);
} galois_path;

/* Builds the tables, and returns the paths this CPU can run: fastest first, ended by a null name. */
const galois_path *galois_init(void);

/* targets[r][i] = the sum over c of matrix[r * sources->count + c] * sources[c][i], where a source that has
 * ended counts as zeros. No alignment is needed. Targets must not overlap sources. */
void galois_multiply(const galois_path *path, const uint8_t *matrix, const galois_shards *sources,
                     const galois_shards *targets);

#endif
