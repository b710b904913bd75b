/* Counts how many floats of an array or a file are zero, subnormal, tiny (below a bound that the caller gives) or
 * finite. It compares their bits as integers, so flush-to-zero can't hide a subnormal. kernels/census.py calls it. */
#include "native.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Each class includes those before it: a zero counts in all four. */
enum { ZERO, BELOW_NORMAL, BELOW_TINY, FINITE, CLASSES };

/* The array is cut into STREAMS parts that are read side by side. That keeps more cache lines in flight than reading it
 * from start to end. */
enum { STREAMS = 4, LINE = 64, PAGE = 4096 };

/* Each vector lane has a counter as narrow as the values, which may be 16 bits. So the counters are added to the totals
 * after every BLOCK bytes, before they can overflow. */
enum { BLOCK = 65536 };

/* Returns the length in bytes of each stream. Streams that start a whole number of pages apart would compete for the
 * same cache sets and run at half the speed, so the length is a quarter of a page more than such a number. */
static size_t stream_length(size_t size) {
    size_t share = size / STREAMS, stagger = PAGE / STREAMS;
    return share < stagger ? 0 : (share - stagger) / PAGE * PAGE + stagger;
}

#define DEFINE_CENSUS(bits, isa, target, width)                                                              \
    /* Counts `length` bytes, a multiple of LINE, from each of `streams` places that lie end to end. */      \
    target ALWAYS_INLINE void count##bits##_##isa(const char *data, size_t length, int streams,              \
                                                  const uint64_t *bounds, uint64_t *below) {                 \
        typedef int##bits##_t Vector __attribute__((vector_size(width)));                                    \
        const int##bits##_t normal = bounds[0], tiny = bounds[1], infinite = bounds[2];                      \
        for (size_t start = 0; start < length; start += BLOCK) {                                             \
            size_t stop = length - start < BLOCK ? length : start + BLOCK;                                   \
            Vector counts[CLASSES] = {{0}};                                                                  \
            for (size_t at = start; at < stop; at += width)                                                  \
                for (int stream = 0; stream < streams; stream++) {                                           \
                    Vector magnitudes;                                                                       \
                    memcpy(&magnitudes, data + stream * length + at, width);                                 \
                    magnitudes &= INT##bits##_MAX;                                                           \
                    /* A comparison that holds gives -1. */                                                  \
                    counts[ZERO] -= magnitudes == 0;                                                         \
                    counts[BELOW_NORMAL] -= magnitudes < normal;                                             \
                    counts[BELOW_TINY] -= magnitudes < tiny;                                                 \
                    counts[FINITE] -= magnitudes < infinite;                                                 \
                }                                                                                            \
            for (int kind = 0; kind < CLASSES; kind++)                                                       \
                for (int lane = 0; lane < width * 8 / bits; lane++) below[kind] += counts[kind][lane];       \
        }                                                                                                    \
    }                                                                                                        \
    target static void census##bits##_##isa(const char *data, size_t size, const uint64_t *bounds,           \
                                            uint64_t *below) {                                               \
        size_t length = stream_length(size), done = STREAMS * length, lines = (size - done) / LINE * LINE;   \
        count##bits##_##isa(data, length, STREAMS, bounds, below);                                           \
        count##bits##_##isa(data + done, lines, 1, bounds, below);                                           \
        /* The padding is NaN, which is in no class. */                                                      \
        char last[LINE];                                                                                     \
        memset(last, 0xff, LINE);                                                                            \
        if (size % LINE) memcpy(last, data + done + lines, size % LINE);                                     \
        count##bits##_##isa(last, LINE, 1, bounds, below);                                                   \
    }

#define DEFINE_CENSUSES(isa, target, width)                                                                  \
    DEFINE_CENSUS(16, isa, target, width)                                                                    \
    DEFINE_CENSUS(32, isa, target, width)                                                                    \
    DEFINE_CENSUS(64, isa, target, width)

DEFINE_CENSUSES(base, , 16)
#if defined(__x86_64__)
DEFINE_CENSUSES(avx2, TARGET_AVX2, 32)
DEFINE_CENSUSES(avx512, TARGET_AVX512, 64)
#endif

static void census_of(const char *data, size_t size, int itemsize, const uint64_t *bounds, uint64_t *below) {
    if (itemsize == 2) DISPATCH(census16)(data, size, bounds, below);
    if (itemsize == 4) DISPATCH(census32)(data, size, bounds, below);
    if (itemsize == 8) DISPATCH(census64)(data, size, bounds, below);
}

/* census(buffer, itemsize, normal, tiny, infinite): returns how many magnitudes are 0, and how many are below each of
 * the three bounds. The bounds are given as bit patterns. */
static PyObject *census(PyObject *self, PyObject *args) {
    Py_buffer buffer;
    int itemsize;
    unsigned long long normal, tiny, infinite;
    if (!PyArg_ParseTuple(args, "y*iKKK", &buffer, &itemsize, &normal, &tiny, &infinite)) return NULL;
    uint64_t bounds[] = {normal, tiny, infinite}, below[CLASSES] = {0};
    Py_BEGIN_ALLOW_THREADS
    census_of(buffer.buf, buffer.len, itemsize, bounds, below);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return Py_BuildValue("KKKK", below[ZERO], below[BELOW_NORMAL], below[BELOW_TINY], below[FINITE]);
}

/* A file is read READ bytes at a time, which is little enough to stay in the core's own cache until it is counted. */
enum { READ = 256 << 10 };

/* Counts `size` bytes of a file. Returns 0, an errno, or -1 if the file ends too soon. */
static int census_read(int file, int64_t offset, int64_t size, int itemsize, const uint64_t *bounds,
                       uint64_t *below) {
    void *memory;
    if (posix_memalign(&memory, PAGE, READ + PAGE)) return ENOMEM;
    int error = 0;
    while (size && !error) {
        /* Linux copies fastest when source and destination have the same offset in a page. The first read is shortened
         * so that the later ones start on a page. */
        size_t lead = offset % PAGE, wanted = READ - lead / itemsize * itemsize, done = 0;
        char *data = (char *)memory + lead;
        if ((int64_t)wanted > size) wanted = size;
        while (done < wanted && !error) {
            ssize_t received = pread(file, data + done, wanted - done, offset + done);
            if (received > 0) done += received;
            else if (!received) error = -1;
            else if (errno != EINTR) error = errno;
        }
        if (!error) census_of(data, wanted, itemsize, bounds, below);
        offset += wanted, size -= wanted;
    }
    free(memory);
    return error;
}

/* census_file(descriptor, offset, size, itemsize, normal, tiny, infinite): like census(), for `size` bytes of a
 * file. */
static PyObject *census_file(PyObject *self, PyObject *args) {
    int file, itemsize, error;
    long long offset, size;
    unsigned long long normal, tiny, infinite;
    if (!PyArg_ParseTuple(args, "iLLiKKK", &file, &offset, &size, &itemsize, &normal, &tiny, &infinite))
        return NULL;
    if (offset < 0 || size < 0 || itemsize < 1)
        return PyErr_Format(PyExc_ValueError, "the offset, size or itemsize is out of range");
    uint64_t bounds[] = {normal, tiny, infinite}, below[CLASSES] = {0};
    Py_BEGIN_ALLOW_THREADS
    error = census_read(file, offset, size, itemsize, bounds, below);
    Py_END_ALLOW_THREADS
    if (error < 0) return PyErr_Format(PyExc_EOFError, "the file ends too soon");
    if ((errno = error)) return PyErr_SetFromErrno(PyExc_OSError);
    return Py_BuildValue("KKKK", below[ZERO], below[BELOW_NORMAL], below[BELOW_TINY], below[FINITE]);
}

PyMethodDef census_methods[] = {
    {"census", census, METH_VARARGS, NULL}, {"census_file", census_file, METH_VARARGS, NULL}, {NULL}};
