/* Microbenchmark loops: one kind of instruction on chosen operands, peak FMA rate, and reading memory. */
#include "native.h"

enum { ADD, MULTIPLY, FMA, DIVIDE, SQUARE_ROOT, MAXIMUM, COMPARE };
enum { UNROLL = 8 };

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR_REGISTER "v"
#else
#include <arm_neon.h>
#define VECTOR_REGISTER "w"
#endif

/* Hiding an operand and using the result makes the compiler emit each instruction, every time. */
#define HIDE(value) __asm__ volatile("" : "+" VECTOR_REGISTER(value))
#define USE(value) __asm__ volatile("" : : VECTOR_REGISTER(value))
#define USE_MASK(value) __asm__ volatile("" : : "k"(value))

#define REPEAT(use, expression)                                 \
    for (size_t round = 0; round < rounds; round++) {           \
        _Pragma("GCC unroll 8") for (int i = 0; i < UNROLL; i++) { \
            HIDE(a);                                            \
            use(expression);                                    \
        }                                                       \
    }                                                           \
    break

/* `chains` independent sums hide the FMA's latency, and must fit in the registers. */
#define DEFINE_LOOPS(isa, target, Vector, chains, splat, fma, root, maximum, less, use_mask)       \
    target static void repeat_##isa(int operation, const float *operands, size_t rounds) {         \
        Vector a = splat(operands[0]), b = splat(operands[1]), c = splat(operands[2]);             \
        switch (operation) {                                                                       \
        case ADD: REPEAT(USE, a + b);                                                              \
        case MULTIPLY: REPEAT(USE, a * b);                                                         \
        case FMA: REPEAT(USE, fma(a, b, c));                                                       \
        case DIVIDE: REPEAT(USE, a / b);                                                           \
        case SQUARE_ROOT: REPEAT(USE, root(a));                                                    \
        case MAXIMUM: REPEAT(USE, maximum(a, b));                                                  \
        case COMPARE: REPEAT(use_mask, less(a, b));                                                \
        }                                                                                          \
    }                                                                                              \
    target static uint64_t peak_##isa(size_t rounds) {                                             \
        Vector half = splat(0.5f), one = splat(1.0f), sums[chains];                                \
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
#define LESS_256(a, b) _mm256_cmp_ps(a, b, _CMP_LT_OS)
#define LESS_512(a, b) _mm512_cmp_ps_mask(a, b, _CMP_LT_OS)
DEFINE_LOOPS(base, , __m128, 12, _mm_set1_ps, MULTIPLY_THEN_ADD, _mm_sqrt_ps, _mm_max_ps, _mm_cmplt_ps, USE)
DEFINE_LOOPS(avx2, TARGET_AVX2, __m256, 12, _mm256_set1_ps, _mm256_fmadd_ps, _mm256_sqrt_ps, _mm256_max_ps,
             LESS_256, USE)
DEFINE_LOOPS(avx512, TARGET_AVX512, __m512, 24, _mm512_set1_ps, _mm512_fmadd_ps, _mm512_sqrt_ps,
             _mm512_max_ps, LESS_512, USE_MASK)
#else
#define FUSED(a, b, c) vfmaq_f32(c, a, b)
DEFINE_LOOPS(base, , float32x4_t, 24, vdupq_n_f32, FUSED, vsqrtq_f32, vmaxq_f32, vcltq_f32, USE)
#endif

/* Integer adds keep up with any memory, and no stored value can slow them. */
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

/* repeat_instruction(operation, a, b, c, rounds): the instructions run. Operands are float32 bits. */
static PyObject *repeat_instruction(PyObject *self, PyObject *args) {
    int operation;
    unsigned bits[3];
    Py_ssize_t rounds;
    if (!PyArg_ParseTuple(args, "iIIIn", &operation, &bits[0], &bits[1], &bits[2], &rounds)) return NULL;
    if (operation < ADD || operation > COMPARE || rounds < 0)
        return PyErr_Format(PyExc_ValueError, "can't run operation %d for %zd rounds", operation, rounds);
    float operands[3];
    memcpy(operands, bits, sizeof operands);
    DISPATCH(repeat)(operation, operands, rounds);
    return PyLong_FromSsize_t(rounds * UNROLL);
}

/* peak_fma(rounds): the floating-point operations done. */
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

PyMethodDef machine_methods[] = {
    {"repeat_instruction", repeat_instruction, METH_VARARGS, NULL},
    {"peak_fma", peak_fma, METH_O, NULL},
    {"read_memory", read_memory, METH_VARARGS, NULL},
    {NULL},
};
