/* Depthwise convolution on NCHW arrays. A work-item computes PIXELS pixels, one below the other. */
KERNEL depthwise(GLOBAL const Shape *shape, INPUT input, INPUT weight, INPUT bias, OUTPUT output) {
    const Shape s = *shape;
    const int bands = (s.out_height + PIXELS - 1) / PIXELS;
    const int x = ITEM % s.out_width, top = ITEM / s.out_width % bands * PIXELS;
    const int plane = ITEM / s.out_width / bands, channel = plane % s.channels;
    if (plane >= s.batch * s.channels) return;

    float sums[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) sums[p] = bias[channel];
    input += plane * s.height * s.width;
    weight += channel * s.kernel_y * s.kernel_x;
    for (int ky = 0; ky < s.kernel_y; ky++)
        for (int kx = 0; kx < s.kernel_x; kx++, weight++)
            UNROLLED for (int p = 0; p < PIXELS; p++) {
                int offset = tap_offset(s, top + p, x, ky, kx);
                if (offset >= 0) sums[p] += input[offset] * *weight;
            }

    output += (plane * s.out_height + top) * s.out_width + x;
    UNROLLED for (int p = 0; p < PIXELS; p++)
        if (top + p < s.out_height) output[p * s.out_width] = sums[p];
}
