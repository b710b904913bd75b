/* The loops that probes/microbenchmarks.py times: one instruction repeated on chosen operands, fused multiply-adds
 * (FMAs) at the peak rate, and reading memory. */
#include "native.h"

/* In the order of Operation in probes/microbenchmarks.py. */
enum {
    ADD, SUBTRACT, MULTIPLY, FMA, DIVIDE, SQUARE_ROOT, SCALE, MAXIMUM, COMPARE, ROUND, CONVERT, RECIPROCAL,
    MULTIPLY_64, DIVIDE_64,
};
enum { UNROLL = 8 };

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR_REGISTER "v"
#else
#include <arm_neon.h>
#define VECTOR_REGISTER "w"
#endif

/* HIDE makes a value unknown to the optimiser and USE consumes one, so that no instruction is hoisted or removed. */
#define HIDE(value) __asm__ volatile("" : "+" VECTOR_REGISTER(value))
#define USE(value) __asm__ volatile("" : : VECTOR_REGISTER(value))
#define USE_MASK(value) __asm__ volatile("" : : "k"(value))

#define REPEAT(use, expression)                                    \
    for (size_t round = 0; round < rounds; round++) {              \
        _Pragma("GCC unroll 8") for (int i = 0; i < UNROLL; i++) { \
            HIDE(a);                                               \
            use(expression);                                       \
        }                                                          \
    }                                                              \
    break

/* Defines repeat_ISA, which repeats one instruction, and peak_ISA, which runs FMAs at the peak rate.
 *
 * `chains` is the number of independent sums in the peak loop: enough to hide an FMA's latency, and few enough to fit
 * in the registers. `splat` fills a vector with one 64-bit operand, which holds one double or the same float twice.
 * `own_cases` are the switch cases that differ between instruction sets.
 */
#define DEFINE_LOOPS(isa, target, Vector, Doubles, chains, splat, fma, own_cases)                  \
    target static bool repeat_##isa(int operation, const double *operands, size_t rounds) {        \
        Vector a = (Vector)splat(operands[0]), b = (Vector)splat(operands[1]);                     \
        Vector c __attribute__((unused)) = (Vector)splat(operands[2]);                             \
        switch (operation) {                                                                       \
        case ADD: REPEAT(USE, a + b);                                                              \
        case SUBTRACT: REPEAT(USE, a - b);                                                         \
        case MULTIPLY: REPEAT(USE, a * b);                                                         \
        case DIVIDE: REPEAT(USE, a / b);                                                           \
        case MULTIPLY_64: REPEAT(USE, (Doubles)a * (Doubles)b);                                    \
        case DIVIDE_64: REPEAT(USE, (Doubles)a / (Doubles)b);                                      \
        own_cases                                                                                  \
        default: return false;                                                                     \
        }                                                                                          \
        return true;                                                                               \
    }                                                                                              \
    target static uint64_t peak_##isa(size_t rounds) {                                             \
        Vector half = (Vector){0} + 0.5f, one = (Vector){0} + 1.0f, sums[chains];                  \
        _Pragma("GCC unroll 24") for (int i = 0; i < chains; i++) sums[i] = one;                   \
        for (size_t round = 0; round < rounds; round++) {                                          \
            _Pragma("GCC unroll 24") for (int i = 0; i < chains; i++) {                            \
                HIDE(half);                                                                        \
                sums[i] = fma(half, one, sums[i]);                                                 \
            }                                                                                      \
        }                                                                                          \
        _Pragma("GCC unroll 24") for (int i = 0; i < chains; i++) USE(sums[i]);                    \
        return 2 * (sizeof(Vector) / sizeof(float)) * chains * (uint64_t)rounds;                   \
    }

#if defined(__x86_64__)
#define MULTIPLY_THEN_ADD(a, b, c) ((a) * (b) + (c))
#define SSE2_CASES                                 \
    case SQUARE_ROOT: REPEAT(USE, _mm_sqrt_ps(a)); \
    case MAXIMUM: REPEAT(USE, _mm_max_ps(a, b));   \
    case COMPARE: REPEAT(USE, _mm_cmplt_ps(a, b)); \
    case CONVERT: REPEAT(USE, _mm_cvtps_pd(a));
#define AVX2_CASES                                              \
    case FMA: REPEAT(USE, _mm256_fmadd_ps(a, b, c));            \
    case SQUARE_ROOT: REPEAT(USE, _mm256_sqrt_ps(a));           \
    case MAXIMUM: REPEAT(USE, _mm256_max_ps(a, b));             \
    case COMPARE: REPEAT(USE, _mm256_cmp_ps(a, b, _CMP_LT_OS)); \
    case ROUND: REPEAT(USE, _mm256_floor_ps(a));                \
    case CONVERT: REPEAT(USE, _mm256_cvtps_pd(_mm256_castps256_ps128(a)));
#define AVX512_CASES                                                       \
    case FMA: REPEAT(USE, _mm512_fmadd_ps(a, b, c));                       \
    case SQUARE_ROOT: REPEAT(USE, _mm512_sqrt_ps(a));                      \
    case SCALE: REPEAT(USE, _mm512_scalef_ps(a, b));                       \
    case MAXIMUM: REPEAT(USE, _mm512_max_ps(a, b));                        \
    case COMPARE: REPEAT(USE_MASK, _mm512_cmp_ps_mask(a, b, _CMP_LT_OS));  \
    case ROUND: REPEAT(USE, _mm512_floor_ps(a));                           \
    case CONVERT: REPEAT(USE, _mm512_cvtps_pd(_mm512_castps512_ps256(a))); \
    case RECIPROCAL: REPEAT(USE, _mm512_rcp14_ps(a));
DEFINE_LOOPS(base, , __m128, __m128d, 12, _mm_set1_pd, MULTIPLY_THEN_ADD, SSE2_CASES)
DEFINE_LOOPS(avx2, TARGET_AVX2, __m256, __m256d, 12, _mm256_set1_pd, _mm256_fmadd_ps, AVX2_CASES)
DEFINE_LOOPS(avx512, TARGET_AVX512, __m512, __m512d, 24, _mm512_set1_pd, _mm512_fmadd_ps, AVX512_CASES)
#else
#define FUSED(a, b, c) vfmaq_f32(c, a, b)
#define NEON_CASES                                \
    case FMA: REPEAT(USE, FUSED(a, b, c));        \
    case SQUARE_ROOT: REPEAT(USE, vsqrtq_f32(a)); \
    case MAXIMUM: REPEAT(USE, vmaxq_f32(a, b));   \
    case COMPARE: REPEAT(USE, vcltq_f32(a, b));   \
    case ROUND: REPEAT(USE, vrndmq_f32(a));       \
    case CONVERT: REPEAT(USE, vcvt_high_f64_f32(a));
DEFINE_LOOPS(base, , float32x4_t, float64x2_t, 24, vdupq_n_f64, FUSED, NEON_CASES)
#endif

/* Reads memory at full speed. Integer additions are faster than any memory, and their time doesn't depend on the
 * values. */
ALWAYS_INLINE void sum_words(const char *data, size_t size, uint32_t *total) {
    uint32_t sum = 0;
    for (size_t i = 0; i < size; i++) {
        uint32_t word;
        memcpy(&word, data + i * sizeof word, sizeof word);
        sum += word;
    }
    *total = sum;
}
VARIANTS(sum_words, (const char *data, size_t size, uint32_t *total), (data, size, total))

/* repeat_instruction(operation, a, b, c, rounds): returns the number of instructions that it ran, or 0 if the active
 * instruction set has no such operation. */
static PyObject *repeat_instruction(PyObject *self, PyObject *args) {
    int operation;
    unsigned long long bits[3];
    Py_ssize_t rounds;
    if (!PyArg_ParseTuple(args, "iKKKn", &operation, &bits[0], &bits[1], &bits[2], &rounds)) return NULL;
    if (operation < ADD || operation > DIVIDE_64 || rounds < 0)
        return PyErr_Format(PyExc_ValueError, "can't run operation %d for %zd rounds", operation, rounds);
    double operands[3];
    memcpy(operands, bits, sizeof operands);
    return PyLong_FromSsize_t(DISPATCH(repeat)(operation, operands, rounds) ? rounds * UNROLL : 0);
}

/* peak_fma(rounds): returns the number of floating-point operations that it did. */
static PyObject *peak_fma(PyObject *self, PyObject *rounds) {
    size_t count = PyLong_AsSize_t(rounds);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(DISPATCH(peak)(count));
}

/* read_memory(buffer): the sum of its 32-bit words, modulo 2**32. */
static PyObject *read_memory(PyObject *self, PyObject *args) {
    Py_buffer buffer;
    uint32_t total;
    if (!PyArg_ParseTuple(args, "y*", &buffer)) return NULL;
    DISPATCH(sum_words)(buffer.buf, buffer.len / sizeof total, &total);
    PyBuffer_Release(&buffer);
    return PyLong_FromUnsignedLong(total);
}

PyMethodDef microbenchmark_methods[] = {
    {"repeat_instruction", repeat_instruction, METH_VARARGS, NULL},
    {"peak_fma", peak_fma, METH_O, NULL},
    {"read_memory", read_memory, METH_VARARGS, NULL},
    {NULL},
};
