#include "galois.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define GROUP_ROWS 4            /* rows summed in registers during one pass over the sources */
#define TILE_BYTES (32 * 1024)  /* with more rows than that, later passes find the sources in cache */
#define PREFETCH_BYTES 512
#define INLINE static inline __attribute__((always_inline))

struct galois_product {
    int rows, columns;
    uint8_t matrix[GALOIS_MAX_SHARDS][GROUP_ROWS];
    const uint8_t *sources[GALOIS_MAX_SHARDS];
    uint8_t *targets[GROUP_ROWS];
};

static uint8_t times[256][256];
/* c * x = nibbles[c][0][x & 15] ^ nibbles[c][1][x >> 4], which a byte shuffle looks up 16 at a time. */
static uint8_t nibbles[256][2][16];
/* Multiplication by c as the 8x8 bit matrix that GF2P8AFFINEQB takes: byte 7 - i makes output bit i. */
static uint64_t affine[256];

/* Calls `body` with a constant row count, so that its loops unroll and its sums stay in registers. */
#define BY_ROWS(body)                               \
    switch (p->rows) {                              \
    case 1: return body(p, start, stop, 1);         \
    case 2: return body(p, start, stop, 2);         \
    case 3: return body(p, start, stop, 3);         \
    default: return body(p, start, stop, GROUP_ROWS); \
    }

static size_t run_scalar(const galois_product *p, size_t start, size_t stop)
{
    for (int r = 0; r < p->rows; r++) {
        uint8_t *target = p->targets[r];
        for (size_t i = start; i < stop; i++)
            target[i] = 0;
        for (int c = 0; c < p->columns; c++) {
            const uint8_t *table = times[p->matrix[c][r]], *source = p->sources[c];
            for (size_t i = start; i < stop; i++)
                target[i] ^= table[source[i]];
        }
    }
    return stop;
}

#if defined(__x86_64__)

#define GFNI __attribute__((target("gfni,avx512f,avx512bw")))
#define AVX2 __attribute__((target("avx2")))

GFNI INLINE size_t rows_gfni(const galois_product *p, size_t i, size_t stop, const int rows)
{
    const int columns = p->columns;
    __m512i factors[GALOIS_MAX_SHARDS][GROUP_ROWS];
    for (int c = 0; c < columns; c++)
        for (int r = 0; r < rows; r++)
            factors[c][r] = _mm512_set1_epi64((long long)affine[p->matrix[c][r]]);

    for (; i + 64 <= stop; i += 64) {
        __m512i sums[GROUP_ROWS];
        for (int r = 0; r < rows; r++)
            sums[r] = _mm512_setzero_si512();
        for (int c = 0; c < columns; c++) {
            __builtin_prefetch(p->sources[c] + i + PREFETCH_BYTES);
            __m512i x = _mm512_loadu_si512(p->sources[c] + i);
            for (int r = 0; r < rows; r++)
                sums[r] = _mm512_xor_si512(sums[r], _mm512_gf2p8affine_epi64_epi8(x, factors[c][r], 0));
        }
        for (int r = 0; r < rows; r++)
            _mm512_storeu_si512(p->targets[r] + i, sums[r]);
    }
    return i;
}

AVX2 INLINE size_t rows_avx2(const galois_product *p, size_t i, size_t stop, const int rows)
{
    const int columns = p->columns;
    const __m256i mask = _mm256_set1_epi8(15);
    __m256i tables[GALOIS_MAX_SHARDS][GROUP_ROWS][2];
    for (int c = 0; c < columns; c++)
        for (int r = 0; r < rows; r++)
            for (int half = 0; half < 2; half++)
                tables[c][r][half] = _mm256_broadcastsi128_si256(
                    _mm_loadu_si128((const __m128i *)nibbles[p->matrix[c][r]][half]));

    /* As many vectors at a time as there are registers for, so that each table is loaded once for all of them. */
    const int vectors = rows <= 2 ? 4 : 2;
    for (; i + 32 * vectors <= stop; i += 32 * vectors) {
        __m256i sums[GROUP_ROWS][4];
        for (int r = 0; r < rows; r++)
            for (int v = 0; v < vectors; v++)
                sums[r][v] = _mm256_setzero_si256();
        for (int c = 0; c < columns; c++) {
            for (int v = 0; v < vectors; v++) {
                if (v % 2 == 0)
                    __builtin_prefetch(p->sources[c] + i + 32 * v + PREFETCH_BYTES);
                __m256i x = _mm256_loadu_si256((const __m256i *)(p->sources[c] + i) + v);
                __m256i low = _mm256_and_si256(x, mask), high = _mm256_and_si256(_mm256_srli_epi64(x, 4), mask);
                for (int r = 0; r < rows; r++)
                    sums[r][v] = _mm256_xor_si256(sums[r][v],
                                                  _mm256_xor_si256(_mm256_shuffle_epi8(tables[c][r][0], low),
                                                                   _mm256_shuffle_epi8(tables[c][r][1], high)));
            }
        }
        for (int r = 0; r < rows; r++)
            for (int v = 0; v < vectors; v++)
                _mm256_storeu_si256((__m256i *)(p->targets[r] + i) + v, sums[r][v]);
    }
    return i;
}

GFNI static size_t run_gfni(const galois_product *p, size_t start, size_t stop) { BY_ROWS(rows_gfni) }
AVX2 static size_t run_avx2(const galois_product *p, size_t start, size_t stop) { BY_ROWS(rows_avx2) }

#elif defined(__aarch64__)

INLINE size_t rows_neon(const galois_product *p, size_t i, size_t stop, const int rows)
{
    const int columns = p->columns;
    uint8x16_t tables[GALOIS_MAX_SHARDS][GROUP_ROWS][2];
    for (int c = 0; c < columns; c++)
        for (int r = 0; r < rows; r++)
            for (int half = 0; half < 2; half++)
                tables[c][r][half] = vld1q_u8(nibbles[p->matrix[c][r]][half]);

    for (; i + 16 <= stop; i += 16) {
        uint8x16_t sums[GROUP_ROWS];
        for (int r = 0; r < rows; r++)
            sums[r] = vdupq_n_u8(0);
        for (int c = 0; c < columns; c++) {
            uint8x16_t x = vld1q_u8(p->sources[c] + i);
            uint8x16_t low = vandq_u8(x, vdupq_n_u8(15)), high = vshrq_n_u8(x, 4);
            for (int r = 0; r < rows; r++)
                sums[r] = veorq_u8(sums[r], veorq_u8(vqtbl1q_u8(tables[c][r][0], low),
                                                     vqtbl1q_u8(tables[c][r][1], high)));
        }
        for (int r = 0; r < rows; r++)
            vst1q_u8(p->targets[r] + i, sums[r]);
    }
    return i;
}

static size_t run_neon(const galois_product *p, size_t start, size_t stop) { BY_ROWS(rows_neon) }

#endif

static uint8_t multiply_bytes(unsigned a, unsigned b)
{
    unsigned product = 0;
    for (; b; b >>= 1) {
        if (b & 1)
            product ^= a;
        a = (a << 1) ^ (a & 0x80 ? 0x11d : 0);
    }
    return (uint8_t)product;
}

const galois_path *galois_init(void)
{
    for (int c = 0; c < 256; c++) {
        for (int x = 0; x < 256; x++)
            times[c][x] = multiply_bytes(c, x);
        for (int x = 0; x < 16; x++) {
            nibbles[c][0][x] = times[c][x];
            nibbles[c][1][x] = times[c][x << 4];
        }
        for (int in = 0; in < 8; in++)
            for (int out = 0; out < 8; out++)
                affine[c] |= (uint64_t)(times[c][1 << in] >> out & 1) << (8 * (7 - out) + in);
    }

    static galois_path paths[4];
    galois_path *next = paths;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("gfni") && __builtin_cpu_supports("avx512bw"))
        *next++ = (galois_path){"gfni-avx512", run_gfni};
    if (__builtin_cpu_supports("avx2"))
        *next++ = (galois_path){"avx2", run_avx2};
#elif defined(__aarch64__)
    *next++ = (galois_path){"neon", run_neon};
#endif
    *next = (galois_path){"scalar", run_scalar};
    return paths;
}

/* The first length in `shards` that lies between `start` and `stop`, or else `stop`. */
static size_t next_end(const galois_shards *shards, size_t start, size_t stop)
{
    for (int i = 0; i < shards->count; i++)
        if (start < shards->lengths[i] && shards->lengths[i] < stop)
            stop = shards->lengths[i];
    return stop;
}

void galois_multiply(const galois_path *path, const uint8_t *matrix, const galois_shards *sources,
                     const galois_shards *targets)
{
    size_t tile = targets->count > GROUP_ROWS ? TILE_BYTES : SIZE_MAX;
    for (size_t start = 0, stop; (stop = next_end(targets, start, SIZE_MAX)) != SIZE_MAX; start = stop) {
        stop = next_end(sources, start, stop - start > tile ? start + tile : stop);
        for (int row = 0; row < targets->count;) {
            galois_product p;
            for (p.rows = 0; row < targets->count && p.rows < GROUP_ROWS; row++) {
                if (targets->lengths[row] < stop)
                    continue;
                p.columns = 0;
                for (int c = 0; c < sources->count; c++)
                    if (sources->lengths[c] >= stop) {
                        p.sources[p.columns] = sources->bytes[c];
                        p.matrix[p.columns++][p.rows] = matrix[row * sources->count + c];
                    }
                p.targets[p.rows++] = targets->bytes[row];
            }
            if (p.rows)
                run_scalar(&p, path->run(&p, start, stop), stop);
        }
    }
}
