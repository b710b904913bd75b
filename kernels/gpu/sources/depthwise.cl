/* Depthwise convolution on NCHW arrays. A work-item computes PIXELS output pixels, one below the other.
 *
 * The input windows of those pixels overlap, so the work-item loads each input value once, and uses it for every pixel
 * whose window contains it. If the shape is a compile-time constant (see dialect.cl), the loops unroll and the
 * `in_window` test costs nothing at run time.
 */
KERNEL depthwise(GLOBAL const Shape *shape, INPUT input, INPUT weight, INPUT bias, OUTPUT output) {
    const Shape s = READ_SHAPE(shape);
    const int bands = (s.out_height + PIXELS - 1) / PIXELS;
    const int x = ITEM % s.out_width, top = ITEM / s.out_width % bands * PIXELS;
    const int plane = ITEM / s.out_width / bands, channel = plane % s.channels;
    if (plane >= s.batch * s.channels) return;

    float sums[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] = bias[channel];
    const int row = top * s.stride_y - s.pad_top, column = x * s.stride_x - s.pad_left;
    const int window_height = (s.kernel_y - 1) * s.dilation_y + 1;
    input += (plane * s.height + row) * s.width + column;
    weight += channel * s.kernel_y * s.kernel_x;
    WINDOW_UNROLLED for (int down = 0; down < (PIXELS - 1) * s.stride_y + window_height; down++)
        WINDOW_UNROLLED for (int kx = 0; kx < s.kernel_x; kx++) {
            const int right = kx * s.dilation_x;
            const float value = in_plane(s, row + down, column + right) ? input[down * s.width + right] : 0.0f;
            UNROLLED for (int p = 0; p < PIXELS; p++) {
                const int in_window = down - p * s.stride_y;
                if (in_window >= 0 && in_window < window_height && in_window % s.dilation_y == 0)
                    sums[p] += value * weight[in_window / s.dilation_y * s.kernel_x + kx];
            }
        }

    output += (plane * s.out_height + top) * s.out_width + x;
    UNROLLED for (int p = 0; p < PIXELS; p++)
        if (top + p < s.out_height) output[p * s.out_width] = sums[p];
}
