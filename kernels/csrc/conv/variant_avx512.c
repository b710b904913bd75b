/* The kernels for AVX-512: 24 accumulators in 32 registers. */
#if defined(__x86_64__)
#define VARIANT conv_avx512
#define TARGET TARGET_AVX512
#define LANES 16
#define VECTORS 4
#include "variant.h"
#endif
