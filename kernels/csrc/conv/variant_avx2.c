/* The kernels for AVX2: 12 accumulators in 16 registers. */
#if defined(__x86_64__)
#define VARIANT conv_avx2
#define TARGET TARGET_AVX2
#define LANES 8
#define VECTORS 2
#include "variant.h"
#endif
