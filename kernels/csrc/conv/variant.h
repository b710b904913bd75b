/* Compiles every kernel for one instruction set. The includer defines:
 *
 * VARIANT, TARGET      the name of the result, and the attribute of its functions
 * LANES, REGISTERS     the floats in a vector, and the number of vector registers
 * VECTORS              the width of the direct kernel's register tile
 * L1_BYTES, L2_BYTES   the data caches of a typical core that has this instruction set
 * FMA3                 if it has x86's fused multiply-add
 */
#include "conv.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

#define AT(address) (*(Vector *)(address))

/* A tile's loops must unroll fully for its sums to live in registers. WITH_CONSTANT serves that: if `value` is from 1
 * to `most` (at most 8), it runs `statement` with `name` as a compile-time constant of that value. */
#if defined(__clang__)
/* Given a count, Clang unrolls each nested loop by it before the bounds are known, and compiles for minutes. And it
 * would unroll a loop over the constants too late to keep the sums in registers. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#define WITH_CONSTANT(...)                                                                                  \
    do {                                                                                                    \
        IF_EQUAL(1, __VA_ARGS__) IF_EQUAL(2, __VA_ARGS__) IF_EQUAL(3, __VA_ARGS__) IF_EQUAL(4, __VA_ARGS__) \
        IF_EQUAL(5, __VA_ARGS__) IF_EQUAL(6, __VA_ARGS__) IF_EQUAL(7, __VA_ARGS__) IF_EQUAL(8, __VA_ARGS__) \
    } while (0)
#define IF_EQUAL(constant, name, value, most, statement) \
    if (constant <= (most) && (value) == constant) {     \
        const int name = constant;                       \
        statement;                                       \
    }
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define WITH_CONSTANT(name, value, most, statement)     \
    UNROLLED for (int name = 1; name <= (most); name++) \
        if ((value) == name) statement
#endif

/* sum += a * b. Left to itself, GCC copies sums between registers, or reorders a tile's products and spills them. */
#if defined(FMA3)
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__x86_64__) && LANES == 4
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("addps %1, %0" : "+x"(sum) : "x"((a) * (b)))
#elif defined(__aarch64__) && LANES == 4
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b))
#else
#define MULTIPLY_ADD(sum, a, b) ((sum) += (a) * (b))
#endif

#include "backward_filter.h"
#include "depthwise.h"
#include "direct.h"
#include "sparse.h"

const Variant VARIANT = {LANES, VECTORS, direct, depthwise, backward_filter, sparse};
