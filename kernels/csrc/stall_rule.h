/* The stall rule: which operands make an instruction "stall", that is, take an Intel core's slow path for subnormals.
 * The rule was found by timing instructions on Skylake, and is stated for one lane (element) of a vector.
 *
 * A vector instruction stalls once if any active lane does. Compares, max, rounding and conversions never stall. The
 * CPU raises its denormal and underflow exceptions in many cases that don't stall, so they don't prove a stall.
 *
 * float32 values are held in doubles, and float64 values in long doubles, where their subnormals and products are
 * normal numbers. So applying the rule never stalls, and its answer doesn't depend on the caller's flush mode.
 */
#pragma once

#include <math.h>
#include <stdint.h>

/* `binade` is 2 to the power of (exponent field − bias). For a subnormal, that is half the smallest normal number. */
typedef struct { double value, binade; } Single;
typedef struct { long double value, binade; } Double;

#define SINGLE_LEAST_NORMAL 0x1p-126
#define DOUBLE_LEAST_NORMAL 0x1p-1022L

/* Defines the rule's functions for one float format, with `name` (single or double) in front of their names.
 *
 * `_tiny` tests for a value that is nonzero and below the normal range, and `_ordinary` for one that is nonzero and
 * finite. A "free" case is one that doesn't stall. A "deep" underflow is a product or quotient of about DEEP or less,
 * which is far below the smallest subnormal.
 *
 * Pass `no_ftz` as 0 if flush-to-zero is on, which makes a subnormal result free. If denormals-are-zero is on, pass
 * subnormal operands as 0. The FMA rule has no branches, so that it vectorises.
 */
#define STALL_RULE(name, Number, Real, magnitude, LEAST_NORMAL, DEEP)                                       \
    static inline __attribute__((always_inline)) int name##_tiny(Real x) {                                  \
        return (x != 0) & (magnitude(x) < LEAST_NORMAL);                                                    \
    }                                                                                                       \
    static inline __attribute__((always_inline)) int name##_ordinary(Number x) {                            \
        return (x.value != 0) & (magnitude(x.value) < INFINITY);                                            \
    }                                                                                                       \
    /* a × b + c; for a multiply, c is 0. A zero factor is free, and so is a deep underflow if c is 0. */   \
    static inline __attribute__((always_inline)) int name##_fma_stalls(Number a, Number b, Number c,        \
                                                                       int no_ftz) {                        \
        int multiplies = name##_ordinary(a) & name##_ordinary(b) & (magnitude(c.value) < INFINITY);         \
        int shallow = (c.value != 0) | (a.binade * b.binade > DEEP);                                        \
        int reads = name##_tiny(a.value) | name##_tiny(b.value) | name##_tiny(c.value);                     \
        return multiplies & shallow & (reads | (no_ftz & name##_tiny(a.value * b.value + c.value)));        \
    }                                                                                                       \
    static inline int name##_divide_stalls(Number a, Number b, int no_ftz) {                                \
        if (!name##_ordinary(a) || !name##_ordinary(b) || a.binade / b.binade <= 2 * DEEP) return 0;        \
        return name##_tiny(a.value) | name##_tiny(b.value) | (no_ftz & name##_tiny(a.value / b.value));     \
    }                                                                                                       \
    /* Stalls only if normal operands cancel to a subnormal. To subtract, negate b. */                      \
    static inline int name##_add_stalls(Number a, Number b, int no_ftz) {                                   \
        return !name##_tiny(a.value) & !name##_tiny(b.value) & no_ftz & name##_tiny(a.value + b.value);     \
    }                                                                                                       \
    static inline int name##_sqrt_stalls(Number a) { return name##_tiny(a.value); }                         \
    /* AVX-512's a × 2^floor(b), which stalls on every underflow, however deep. */                          \
    static inline int name##_scalef_stalls(Number a, Number b, int no_ftz) {                                \
        if (!name##_ordinary(a) || !(magnitude(b.value) < INFINITY)) return 0;                              \
        long double scaled = ldexpl(a.value, fmaxl(fminl(floorl(b.value), 4096), -4096));                   \
        return name##_tiny(a.value) | (no_ftz & (fabsl(scaled) < LEAST_NORMAL));                            \
    }

/* These values of DEEP mean that the factors' exponent fields add up to at most 94 (float32) or 958 (float64). */
STALL_RULE(single, Single, double, fabs, SINGLE_LEAST_NORMAL, 0x1p-160)
STALL_RULE(double, Double, long double, fabsl, DOUBLE_LEAST_NORMAL, 0x1p-1088L)

/* Builds the value from the bits with no arithmetic on a subnormal. A NaN becomes infinity: the rule treats both
 * alike. */
static inline Single single_from_bits(uint32_t bits) {
    int field = bits >> 23 & 0xff;
    double value = field == 0xff ? INFINITY : ldexp((bits & 0x7fffff) | !!field << 23, (field ? field : 1) - 150);
    return (Single){bits >> 31 ? -value : value, ldexp(1, field - 127)};
}

static inline Double double_from_bits(uint64_t bits) {
    int field = bits >> 52 & 0x7ff;
    uint64_t digits = (bits & ((1ull << 52) - 1)) | (uint64_t)!!field << 52;
    long double value = field == 0x7ff ? INFINITY : ldexpl(digits, (field ? field : 1) - 1075);
    return (Double){bits >> 63 ? -value : value, ldexpl(1, field - 1023)};
}
