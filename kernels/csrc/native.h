/* Declarations that the C files of layerlag.kernels._native share: the choice of a function's variant by instruction
 * set, and access to the flush-to-zero mode and the floating-point status flags. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* ISA_BASE is what the compiler targets by default: SSE2 on x86-64, NEON on aarch64. */
typedef enum { ISA_BASE, ISA_AVX2, ISA_AVX512 } Isa;
extern Isa active_isa;

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#if defined(__x86_64__)
#define TARGET_AVX2 __attribute__((target("avx2,fma")))
#define TARGET_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")))
/* The variant of `name` (name_base, name_avx2 or name_avx512) for `active_isa`. */
#define DISPATCH(name) \
    (active_isa == ISA_AVX512 ? name##_avx512 : active_isa == ISA_AVX2 ? name##_avx2 : name##_base)
/* Compiles the ALWAYS_INLINE function `name` once for each instruction set. */
#define VARIANTS(name, parameters, arguments)                              \
    static void name##_base parameters { name arguments; }                 \
    TARGET_AVX2 static void name##_avx2 parameters { name arguments; }     \
    TARGET_AVX512 static void name##_avx512 parameters { name arguments; }
#elif defined(__aarch64__)
#define DISPATCH(name) name##_base
#define VARIANTS(name, parameters, arguments) \
    static void name##_base parameters { name arguments; }
#else
#error "layerlag supports x86-64 and aarch64"
#endif

/* The calling thread's flush-to-zero mode, as a set of these bits: subnormal results become zero (FTZ), and subnormal
 * operands are read as zero (DAZ). aarch64 has one switch for both. */
enum { FLUSH_RESULTS = 1, FLUSH_OPERANDS = 2, FLUSH_BOTH = 3 };
int get_flush_mode(void);
void set_flush_mode(int mode);

/* The calling thread's status flags, as a set of these bits: an operand was subnormal, and a result underflowed. A flag
 * stays raised until it is cleared. */
enum { FLAG_OPERAND = 1, FLAG_UNDERFLOW = 2 };
int get_fp_flags(void);
void set_fp_flags(int flags);
