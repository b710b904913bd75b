/* Macros that hide the differences between OpenCL and CUDA. This file is put before each kernel's source. Every launch
 * is one-dimensional. */
#ifdef __OPENCL_VERSION__
#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define RESTRICT restrict
#define SHARED __local
#define SHARED_POINTER __local
#define ITEM ((int)get_global_id(0))
#define GROUP ((int)get_group_id(0))
#define ITEM_IN_GROUP ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define MULTIPLY_ADD4(a, b, c) ((a) * (b) + (c))
#else
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ inline
#define GLOBAL
#define RESTRICT __restrict__
#define SHARED __shared__
#define SHARED_POINTER
#define ITEM ((int)(blockIdx.x * blockDim.x + threadIdx.x))
#define GROUP ((int)blockIdx.x)
#define ITEM_IN_GROUP ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#define MULTIPLY_ADD4(a, b, c) make_float4(a * b.x + c.x, a * b.y + c.y, a * b.z + c.z, a * b.w + c.w)
#endif

#define INPUT GLOBAL const float *RESTRICT
#define INPUT4 GLOBAL const float4 *RESTRICT
#define OUTPUT GLOBAL float *RESTRICT
#define UNROLLED _Pragma("unroll")

/* The fields must stay in the order in which ConvShape.fields() returns them in Python. */
typedef struct {
    int batch, channels, height, width, filters, groups, out_height, out_width;
    int kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
} Shape;

/* If a program is compiled for a single shape, FIXED_SHAPE lists the values of that shape's fields. */
#ifdef FIXED_SHAPE
#define READ_SHAPE(shape) {FIXED_SHAPE}
#else
#define READ_SHAPE(shape) *(shape)
#endif

/* WINDOW_UNROLLED unrolls a loop over the filter's window if the shape is fixed and the loop is short
 * enough to compile quickly. The host defines WINDOW_STEPS as the approximate number of iterations for each
 * output pixel. */
#if defined(FIXED_SHAPE) && WINDOW_STEPS <= 128
#define WINDOW_UNROLLED UNROLLED
#else
#define WINDOW_UNROLLED
#endif

/* Whether a position is in the image and not in its padding. The casts make a negative index fail the test too. */
FUNCTION bool in_plane(const Shape s, int row, int column) {
    return ((unsigned)row < (unsigned)s.height) & ((unsigned)column < (unsigned)s.width);
}

/* The offset within an input channel that filter position (ky, kx) reads for output (y, x), or -1 in the padding. */
FUNCTION int tap_offset(const Shape s, int y, int x, int ky, int kx) {
    int row = y * s.stride_y - s.pad_top + ky * s.dilation_y;
    int column = x * s.stride_x - s.pad_left + kx * s.dilation_x;
    return in_plane(s, row, column) ? row * s.width + column : -1;
}
