/* Runs one path of the kernel with no Python: one_path PATH K M LENGTH < matrix and data > parity */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef EMULATE_X86
/* SIMDe's portable versions of the intrinsics stand in for <immintrin.h>, on a CPU that claims everything. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>
#define _IMMINTRIN_H_INCLUDED
#define target(features) unused
#define __builtin_cpu_supports(feature) 1
#endif

#include "galois.c"

static uint8_t *take(size_t size)
{
    uint8_t *bytes = malloc(size);
    if (fread(bytes, 1, size, stdin) != size)
        exit(2);
    return bytes;
}

int main(int count, char **arguments)
{
    const galois_path *path = galois_init();
    while (path->name && strcmp(path->name, arguments[1]))
        path++;
    if (!path->name)
        return 1;
    galois_shards sources = {atoi(arguments[2])}, targets = {atoi(arguments[3])};
    size_t length = atol(arguments[4]);
    const uint8_t *matrix = take(sources.count * targets.count);
    for (int i = 0; i < sources.count; i++)
        sources.bytes[i] = take(sources.lengths[i] = length);
    for (int i = 0; i < targets.count; i++)
        targets.bytes[i] = malloc(targets.lengths[i] = length);
    galois_multiply(path, matrix, &sources, &targets);
    for (int i = 0; i < targets.count; i++)
        fwrite(targets.bytes[i], 1, length, stdout);
    return 0;
}
