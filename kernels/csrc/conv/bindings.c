/* Python bindings of the convolution kernels. They don't check the arrays' sizes or layouts, so the callers in
 * kernels/conv/ must get them right. */
#include "conv.h"

static const Variant *variant_for(Isa isa) {
#if defined(__x86_64__)
    if (isa == ISA_AVX512) return &conv_avx512;
    if (isa == ISA_AVX2) return &conv_avx2;
#endif
    return &conv_base;
}

static Kernel *kernel_named(const Variant *variant, const char *name) {
    if (!strcmp(name, "direct")) return variant->direct;
    if (!strcmp(name, "depthwise")) return variant->depthwise;
    if (!strcmp(name, "backward_filter")) return variant->backward_filter;
    if (!strcmp(name, "sparse")) return variant->sparse;
    return NULL;
}

/* conv_blocking(): returns the active instruction set, and the sizes that its kernels need arrays packed in: the floats
 * in a vector, the filters in a block of weights, and the channels in a plane of an image. */
static PyObject *conv_blocking(PyObject *self, PyObject *unused) {
    const Variant *variant = variant_for(active_isa);
    return Py_BuildValue("iiii", active_isa, variant->lanes, variant->lanes * variant->vectors, DEPTH);
}

/* convolve(kernel, isa, flush, threads, shape, input, weight, bias, index, output): returns (seconds, FP flags). */
static PyObject *convolve(PyObject *self, PyObject *args) {
    enum { SHAPE, INPUT, WEIGHT, BIAS, INDEX, OUTPUT, ARRAYS };
    Py_buffer arrays[ARRAYS];
    const char *name;
    int isa, flush, threads;
    if (!PyArg_ParseTuple(args, "siiiy*y*y*y*y*w*", &name, &isa, &flush, &threads, &arrays[SHAPE],
                          &arrays[INPUT], &arrays[WEIGHT], &arrays[BIAS], &arrays[INDEX], &arrays[OUTPUT]))
        return NULL;
    Kernel *kernel = kernel_named(variant_for(isa), name);
    Outcome outcome = {0};
    if (kernel) {
        Job job = {*(const Shape *)arrays[SHAPE].buf, arrays[INPUT].buf, arrays[WEIGHT].buf,
                   arrays[BIAS].buf,                  arrays[INDEX].buf, arrays[OUTPUT].buf};
        Py_BEGIN_ALLOW_THREADS
        outcome = run_job(kernel, &job, flush, threads);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(&arrays[i]);
    if (!kernel) return PyErr_Format(PyExc_ValueError, "no kernel named %s", name);
    return outcome.finished ? Py_BuildValue("di", outcome.seconds, outcome.flags) : PyErr_NoMemory();
}

/* im2col(shape, image, columns, first_row, stop_row) */
static PyObject *py_im2col(PyObject *self, PyObject *args) {
    Py_buffer shape, image, columns;
    Py_ssize_t first_row, stop_row;
    if (!PyArg_ParseTuple(args, "y*y*w*nn", &shape, &image, &columns, &first_row, &stop_row)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    im2col(shape.buf, image.buf, columns.buf, first_row, stop_row);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&shape);
    PyBuffer_Release(&image);
    PyBuffer_Release(&columns);
    Py_RETURN_NONE;
}

PyMethodDef conv_methods[] = {
    {"conv_blocking", conv_blocking, METH_NOARGS, NULL},
    {"convolve", convolve, METH_VARARGS, NULL},
    {"im2col", py_im2col, METH_VARARGS, NULL},
    {NULL},
};
