/* Compiles the convolution kernels for AVX-512. The direct kernel computes 6 pixels of 64 filters at once. */
#if defined(__x86_64__)
#define VARIANT conv_avx512
#define TARGET TARGET_AVX512
#define FMA3
#define LANES 16
#define VECTORS 4
#define REGISTERS 32
#define L1_BYTES (48 << 10)
#define L2_BYTES (1 << 20)
#include "variant.h"
#endif
