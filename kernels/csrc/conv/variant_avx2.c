/* Compiles the convolution kernels for AVX2. The direct kernel computes 3 pixels of 32 filters at once. */
#if defined(__x86_64__)
#define VARIANT conv_avx2
#define TARGET TARGET_AVX2
#define FMA3
#define LANES 8
#define VECTORS 4
#define REGISTERS 16
#define L1_BYTES (32 << 10)
#define L2_BYTES (512 << 10)
#include "variant.h"
#endif
