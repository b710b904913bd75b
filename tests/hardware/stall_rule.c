/* Times single float32 instructions, and says whether the stall rule expects each to stall. */
#include <x86intrin.h>

#include "stall_rule.h"

/* In the order of OPERATIONS in stall_rule.py. */
enum { FMA, MULTIPLY, ADD, DIVIDE, SQRT };
enum { REPEATS = 16, TRIALS = 5 };

#define REPEAT(instruction)                                           \
    for (int repeat = 0; repeat < REPEATS; repeat++) {                \
        __m128 sum = c;                                               \
        __asm__ volatile(instruction : "+x"(sum) : "x"(a), "x"(b));   \
    }

static __m128 broadcast(uint32_t bits) { return _mm_castsi128_ps(_mm_set1_epi32(bits)); }

/* The fastest of several trials, in ticks of the time-stamp counter for each instruction. */
static double ticks_of(int operation, const uint32_t bits[3]) {
    __m128 a = broadcast(bits[0]), b = broadcast(bits[1]), c = broadcast(bits[2]);
    uint64_t best = UINT64_MAX;
    for (int trial = 0; trial < TRIALS; trial++) {
        _mm_lfence();
        uint64_t start = __rdtsc();
        _mm_lfence();
        if (operation == FMA) REPEAT("vfmadd231ps %2, %1, %0")
        if (operation == MULTIPLY) REPEAT("vmulps %2, %1, %0")
        if (operation == ADD) REPEAT("vaddps %2, %1, %0")
        if (operation == DIVIDE) REPEAT("vdivps %2, %1, %0")
        if (operation == SQRT) REPEAT("vsqrtps %1, %0")
        _mm_lfence();
        uint64_t taken = __rdtsc() - start;
        if (taken < best) best = taken;
    }
    return (double)best / REPEATS;
}

static int should_stall(int operation, const uint32_t bits[3]) {
    Single a = single_from_bits(bits[0]), b = single_from_bits(bits[1]), c = single_from_bits(bits[2]);
    switch (operation) {
    case FMA: return single_fma_stalls(a, b, c, 1);
    case MULTIPLY: return single_fma_stalls(a, b, single_from_bits(0), 1);
    case ADD: return single_add_stalls(a, b, 1);
    case DIVIDE: return single_divide_stalls(a, b, 1);
    default: return single_sqrt_stalls(a);
    }
}

void time_cases(int operation, int count, const uint32_t (*operands)[3], double *ticks, uint8_t *predicted) {
    for (int k = 0; k < count; k++) {
        ticks[k] = ticks_of(operation, operands[k]);
        predicted[k] = should_stall(operation, operands[k]);
    }
}
