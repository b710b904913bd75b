/* Classifies floats by their integer bits, so that the FP mode cannot hide a subnormal. */
#include "native.h"

enum { ZERO, BELOW_NORMAL, BELOW_TINY, FINITE, CLASSES };

/* Counters as narrow as the values keep every lane busy; a block is too short to overflow them. */
enum { BLOCK = 16384 };

#define DEFINE_CENSUS(bits)                                                                             \
    ALWAYS_INLINE void census##bits(const char *data, size_t size, const uint64_t *bounds,              \
                                    uint64_t *below) {                                                  \
        const int##bits##_t normal = bounds[0], tiny = bounds[1], infinite = bounds[2];                 \
        for (size_t start = 0; start < size; start += BLOCK) {                                          \
            size_t stop = size - start < BLOCK ? size : start + BLOCK;                                  \
            uint##bits##_t zeros = 0, subnormals = 0, tinies = 0, finites = 0;                          \
            for (size_t i = start; i < stop; i++) {                                                     \
                int##bits##_t magnitude;                                                                \
                memcpy(&magnitude, data + i * sizeof magnitude, sizeof magnitude);                      \
                magnitude &= INT##bits##_MAX;                                                           \
                zeros += magnitude == 0;                                                                \
                subnormals += magnitude < normal;                                                       \
                tinies += magnitude < tiny;                                                             \
                finites += magnitude < infinite;                                                        \
            }                                                                                           \
            below[ZERO] += zeros, below[BELOW_NORMAL] += subnormals;                                    \
            below[BELOW_TINY] += tinies, below[FINITE] += finites;                                      \
        }                                                                                               \
    }                                                                                                   \
    VARIANTS(census##bits, (const char *data, size_t size, const uint64_t *bounds, uint64_t *below),    \
             (data, size, bounds, below))

DEFINE_CENSUS(16)
DEFINE_CENSUS(32)
DEFINE_CENSUS(64)

/* census(buffer, itemsize, normal, tiny, infinite): how many magnitudes are 0, and below each bound. */
static PyObject *census(PyObject *self, PyObject *args) {
    Py_buffer buffer;
    int itemsize;
    unsigned long long normal, tiny, infinite;
    if (!PyArg_ParseTuple(args, "y*iKKK", &buffer, &itemsize, &normal, &tiny, &infinite)) return NULL;
    uint64_t bounds[] = {normal, tiny, infinite}, below[CLASSES] = {0};
    Py_BEGIN_ALLOW_THREADS
    if (itemsize == 2) DISPATCH(census16)(buffer.buf, buffer.len / 2, bounds, below);
    if (itemsize == 4) DISPATCH(census32)(buffer.buf, buffer.len / 4, bounds, below);
    if (itemsize == 8) DISPATCH(census64)(buffer.buf, buffer.len / 8, bounds, below);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("KKKK", below[ZERO], below[BELOW_NORMAL], below[BELOW_TINY], below[FINITE]);
}

PyMethodDef census_methods[] = {{"census", census, METH_VARARGS, NULL}, {NULL}};
