/* Compiles every convolution kernel for one instruction set. A tile is the block of outputs whose sums a kernel keeps
 * in registers. The file that includes this one defines:
 *
 * VARIANT, TARGET      the name of the Variant struct to define, and the target attribute of its functions
 * LANES, REGISTERS     the floats in a vector, and the number of vector registers
 * VECTORS              the vectors of filters in a tile of the direct kernel
 * L1_BYTES, L2_BYTES   the sizes of the data caches of a typical core that has this instruction set
 * FMA3                 only if the instruction set has x86's fused multiply-add
 */
#include "conv.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

#define AT(address) (*(Vector *)(address))

/* A tile's sums stay in registers only if its loops unroll fully, so their bounds must be compile-time constants.
 * WITH_CONSTANT(name, value, most, statement) runs `statement` with `name` as a constant that equals `value`. It does
 * nothing unless `value` is from 1 to `most`, and `most` may not exceed 8. */
#if defined(__clang__)
/* Clang needs its own forms. With "unroll 32", it unrolls every nested loop 32 times before it knows the bounds, and
 * compiles for minutes. With a loop in WITH_CONSTANT, it finds the constants too late to keep the sums in registers. */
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

/* sum += a * b, in assembly. From plain C, GCC copies the sums between registers, or reorders a tile's products and
 * then spills values to the stack. */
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
