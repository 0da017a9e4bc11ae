/* Matrix products over GF(2^8) with the polynomial 0x11d, as in ISA-L. Free of Python. */
#ifndef STOKER_GALOIS_H
#define STOKER_GALOIS_H

#include <stddef.h>
#include <stdint.h>

#define GALOIS_MAX_SHARDS 64

/* targets[r][i] = the sum over c of matrix[r * columns + c] * sources[c][i], for i below length.
 * No alignment is needed. Targets must not overlap sources. */
typedef struct {
    const uint8_t *matrix;
    int rows, columns;
    const uint8_t *const *sources;
    uint8_t *const *targets;
    size_t length;
} galois_product;

typedef struct {
    const char *name;
    /* Computes bytes [start, stop) of up to four rows in whole vectors; returns where it stopped. */
    size_t (*run)(const galois_product *, size_t start, size_t stop);
} galois_path;

/* Builds the tables, and returns the paths this CPU can run: fastest first, ended by a null name. */
const galois_path *galois_init(void);

void galois_multiply(const galois_path *path, const galois_product *product);

#endif
