/* Compiles the convolution kernels for SSE2, which has 16 vector registers, or NEON, which has 32. */
#define VARIANT conv_base
#define TARGET
#define LANES 4
#if defined(__aarch64__)
#define VECTORS 4
#define REGISTERS 32
#else
#define VECTORS 2
#define REGISTERS 16
#endif
#define L1_BYTES (32 << 10)
#define L2_BYTES (512 << 10)
#include "variant.h"
