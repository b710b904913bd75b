/* Compiles every kernel for one instruction set. The includer defines VARIANT, TARGET, LANES and VECTORS. */
#include "conv.h"

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

#define AT(address) (*(Vector *)(address))
/* A tile's loops must unroll fully for its accumulators to live in registers. */
#define UNROLLED _Pragma("GCC unroll 16")

#include "backward_filter.h"
#include "depthwise.h"
#include "direct.h"
#include "sparse.h"

const Variant VARIANT = {LANES, VECTORS, direct, depthwise, backward_filter, sparse};
