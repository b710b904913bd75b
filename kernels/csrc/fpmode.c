/* Reads and sets the calling thread's flush-to-zero mode, and its status flags for a subnormal operand and for an
 * underflow. They are in MXCSR on x86-64, and in FPCR and FPSR on aarch64. kernels/fpmode.py calls this. */
#include "native.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { MXCSR_DE = 0x2, MXCSR_UE = 0x10, MXCSR_DAZ = 0x40, MXCSR_FTZ = 0x8000 };

int get_flush_mode(void) {
    unsigned csr = _mm_getcsr();
    return (csr & MXCSR_FTZ ? FLUSH_RESULTS : 0) | (csr & MXCSR_DAZ ? FLUSH_OPERANDS : 0);
}

void set_flush_mode(int mode) {
    unsigned csr = _mm_getcsr() & ~(MXCSR_FTZ | MXCSR_DAZ);
    _mm_setcsr(csr | (mode & FLUSH_RESULTS ? MXCSR_FTZ : 0) | (mode & FLUSH_OPERANDS ? MXCSR_DAZ : 0));
}

int get_fp_flags(void) {
    unsigned csr = _mm_getcsr();
    return (csr & MXCSR_DE ? FLAG_OPERAND : 0) | (csr & MXCSR_UE ? FLAG_UNDERFLOW : 0);
}

void set_fp_flags(int flags) {
    unsigned csr = _mm_getcsr() & ~(MXCSR_DE | MXCSR_UE);
    _mm_setcsr(csr | (flags & FLAG_OPERAND ? MXCSR_DE : 0) | (flags & FLAG_UNDERFLOW ? MXCSR_UE : 0));
}

#else

enum { FPCR_FZ = 1 << 24, FPSR_UFC = 0x8, FPSR_IDC = 0x80 };

#define READ(name, value) __asm__ volatile("mrs %0, " name : "=r"(value) : : "memory")
#define WRITE(name, value) __asm__ volatile("msr " name ", %0" : : "r"(value) : "memory")

int get_flush_mode(void) {
    uint64_t fpcr;
    READ("fpcr", fpcr);
    return fpcr & FPCR_FZ ? FLUSH_BOTH : 0;
}

void set_flush_mode(int mode) {
    uint64_t fpcr;
    READ("fpcr", fpcr);
    fpcr = (fpcr & ~(uint64_t)FPCR_FZ) | (mode ? FPCR_FZ : 0);
    WRITE("fpcr", fpcr);
}

int get_fp_flags(void) {
    uint64_t fpsr;
    READ("fpsr", fpsr);
    return (fpsr & FPSR_IDC ? FLAG_OPERAND : 0) | (fpsr & FPSR_UFC ? FLAG_UNDERFLOW : 0);
}

void set_fp_flags(int flags) {
    uint64_t fpsr;
    READ("fpsr", fpsr);
    fpsr &= ~(uint64_t)(FPSR_IDC | FPSR_UFC);
    fpsr |= (flags & FLAG_OPERAND ? FPSR_IDC : 0) | (flags & FLAG_UNDERFLOW ? FPSR_UFC : 0);
    WRITE("fpsr", fpsr);
}

#endif

static PyObject *py_get_flush_mode(PyObject *self, PyObject *unused) { return PyLong_FromLong(get_flush_mode()); }

static PyObject *py_get_fp_flags(PyObject *self, PyObject *unused) { return PyLong_FromLong(get_fp_flags()); }

static PyObject *apply(void (*setter)(int), PyObject *bits) {
    long value = PyLong_AsLong(bits);
    if (value == -1 && PyErr_Occurred()) return NULL;
    setter((int)value);
    Py_RETURN_NONE;
}

static PyObject *py_set_flush_mode(PyObject *self, PyObject *bits) { return apply(set_flush_mode, bits); }

static PyObject *py_set_fp_flags(PyObject *self, PyObject *bits) { return apply(set_fp_flags, bits); }

PyMethodDef fpmode_methods[] = {
    {"get_flush_mode", py_get_flush_mode, METH_NOARGS, NULL},
    {"set_flush_mode", py_set_flush_mode, METH_O, NULL},
    {"get_fp_flags", py_get_fp_flags, METH_NOARGS, NULL},
    {"set_fp_flags", py_set_fp_flags, METH_O, NULL},
    {NULL},
};
