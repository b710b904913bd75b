/* Which instructions stall an Intel core on a subnormal: the rule as timed on Skylake, for one lane.
 *
 * An instruction stalls once if any active lane does. Compares, max, rounding and conversions never do.
 * The sticky flags and the trap fire in the free cases too, so neither is proof of a stall.
 *
 * Each format is held in a wider type, in which its subnormals and their products are ordinary numbers.
 * So asking never pays the penalty, and the answer doesn't depend on the caller's flush mode.
 */
#pragma once

#include <math.h>
#include <stdint.h>

/* A value, and 2 to the power of its exponent field less the bias. For a subnormal that is half the least normal. */
typedef struct { double value, binade; } Single;
typedef struct { long double value, binade; } Double;

#define SINGLE_LEAST_NORMAL 0x1p-126
#define DOUBLE_LEAST_NORMAL 0x1p-1022L

/* `keeps` is 0 under flush-to-zero, which makes a result free. Under denormals-are-zero, pass such operands as 0.
 * There are no branches, so that the float32 rule vectorises. */
#define STALL_RULE(name, Number, Real, magnitude, LEAST_NORMAL, DEEP)                                        \
    static inline __attribute__((always_inline)) int name##_tiny(Real x) {                                   \
        return (x != 0) & (magnitude(x) < LEAST_NORMAL);                                                     \
    }                                                                                                        \
    static inline __attribute__((always_inline)) int name##_ordinary(Number x) {                             \
        return (x.value != 0) & (magnitude(x.value) < INFINITY);                                             \
    }                                                                                                        \
    /* a × b + c, and a × b with c = 0. A zero factor is free whatever c is, and so is a deep underflow. */  \
    static inline __attribute__((always_inline)) int name##_fma_stalls(Number a, Number b, Number c,         \
                                                                       int keeps) {                          \
        int multiplies = name##_ordinary(a) & name##_ordinary(b) & (magnitude(c.value) < INFINITY);          \
        int shallow = (c.value != 0) | (a.binade * b.binade > DEEP);                                         \
        int reads = name##_tiny(a.value) | name##_tiny(b.value) | name##_tiny(c.value);                      \
        return multiplies & shallow & (reads | (keeps & name##_tiny(a.value * b.value + c.value)));          \
    }                                                                                                        \
    static inline int name##_divide_stalls(Number a, Number b, int keeps) {                                  \
        if (!name##_ordinary(a) || !name##_ordinary(b) || a.binade / b.binade <= 2 * DEEP) return 0;         \
        return name##_tiny(a.value) | name##_tiny(b.value) | (keeps & name##_tiny(a.value / b.value));       \
    }                                                                                                        \
    /* Only normal operands that cancel to a subnormal. For a subtraction, negate b. */                      \
    static inline int name##_add_stalls(Number a, Number b, int keeps) {                                     \
        return !name##_tiny(a.value) & !name##_tiny(b.value) & keeps & name##_tiny(a.value + b.value);       \
    }                                                                                                        \
    static inline int name##_sqrt_stalls(Number a) { return name##_tiny(a.value); }                          \
    /* AVX-512's a × 2^floor(b), which has no free underflow. */                                             \
    static inline int name##_scalef_stalls(Number a, Number b, int keeps) {                                  \
        if (!name##_ordinary(a) || !(magnitude(b.value) < INFINITY)) return 0;                               \
        long double scaled = ldexpl(a.value, fmaxl(fminl(floorl(b.value), 4096), -4096));                    \
        return name##_tiny(a.value) | (keeps & (fabsl(scaled) < LEAST_NORMAL));                              \
    }

/* Deep: the exponent fields sum to 94 or less, or to 958 or less. */
STALL_RULE(single, Single, double, fabs, SINGLE_LEAST_NORMAL, 0x1p-160)
STALL_RULE(double, Double, long double, fabsl, DOUBLE_LEAST_NORMAL, 0x1p-1088L)

/* From a float's bits, by integer steps alone. A NaN becomes an infinity, which the rule treats alike. */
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
