/* The kernels for SSE2, which has 16 vector registers, or NEON, which has 32. */
#define VARIANT conv_base
#define TARGET
#define LANES 4
#if defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#include "variant.h"
