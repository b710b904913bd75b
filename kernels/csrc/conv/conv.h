/* The types and inline functions that the convolution kernels, their threads and their bindings have in common. */
#pragma once

#include "native.h"

#include <stdlib.h>

/* A convolution's geometry. Python passes these fields in this order, from ConvShape.fields(). */
typedef struct {
    int64_t batch, channels, height, width, filters, groups, out_height, out_width;
    int64_t kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
} Shape;

/* The direct and depthwise kernels split an image's channels into planes of this many. One pixel of a plane is then
 * one cache line. */
enum { DEPTH = 16 };

/* One convolution to compute. Each kernel's header gives the layout of these arrays. */
typedef struct {
    Shape shape;
    const float *input, *weight, *bias;
    const int64_t *index;
    float *output;
} Job;

/* Computes piece number `part` of a job that is split into `parts` pieces. Returns false when out of memory. */
typedef bool Kernel(const Job *job, int part, int parts);

/* The kernels, compiled for one instruction set. A vector has `lanes` floats, and the direct kernel computes
 * `vectors` * `lanes` filters at once. */
typedef struct {
    int lanes, vectors;
    Kernel *direct, *depthwise, *backward_filter, *sparse;
} Variant;

extern const Variant conv_base, conv_avx2, conv_avx512;

typedef struct {
    double seconds;
    int flags;
    bool finished;
} Outcome;

/* Runs a job on `threads` threads, each in the flush-to-zero mode `flush`. The outcome's flags are the floating-point
 * exception flags that any thread raised. `finished` is false if memory or a thread could not be allocated. */
Outcome run_job(Kernel *kernel, const Job *job, int flush, int threads);

void im2col(const Shape *shape, const float *image, float *columns, int64_t first_row, int64_t stop_row);

typedef struct {
    int64_t start, stop;
} Range;

ALWAYS_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

ALWAYS_INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

ALWAYS_INLINE int64_t length(Range range) { return range.stop - range.start; }

ALWAYS_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Splits [0, size) into `parts` nearly equal ranges, and returns range number `part`. */
ALWAYS_INLINE Range share(int64_t size, int64_t part, int64_t parts) {
    return (Range){size * part / parts, size * (part + 1) / parts};
}

/* The range of i in [0, count) for which origin + i * step is in [0, size), and so not in the padding. */
ALWAYS_INLINE Range unpadded(int64_t origin, int64_t step, int64_t count, int64_t size) {
    int64_t start = origin >= 0 ? 0 : least(ceil_div(-origin, step), count);
    if (origin + (count - 1) * step < size) return (Range){start, count};
    return (Range){start, origin >= size ? start : ceil_div(size - origin, step)};
}
