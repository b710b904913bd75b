/* Direct convolution on NCHW arrays. A work-item computes one block of FILTERS output channels, four to a float4, at
 * PIXELS output pixels. Those pixels lie far apart, so that neighbouring work-items touch neighbouring addresses.
 *
 * weight is [group][block][kernel_y][kernel_x][channel][FILTERS] and bias is [group][block][FILTERS].
 */
#define FOURS (FILTERS / 4)

KERNEL direct(GLOBAL const Shape *shape, INPUT input, INPUT4 weight, INPUT4 bias, OUTPUT output) {
    const Shape s = READ_SHAPE(shape);
    const int plane = s.height * s.width, pixels = s.out_height * s.out_width;
    const int channels = s.channels / s.groups, filters = s.filters / s.groups;
    const int tiles = (pixels + PIXELS - 1) / PIXELS, blocks = (filters + FILTERS - 1) / FILTERS;
    const int tile = ITEM % tiles, block = ITEM / tiles % (s.groups * blocks);
    const int image = ITEM / tiles / (s.groups * blocks), group = block / blocks;
    if (image >= s.batch) return;

    float4 sums[PIXELS][FOURS];
    int y[PIXELS], x[PIXELS];
    UNROLLED for (int p = 0; p < PIXELS; p++) {
        y[p] = (tile + p * tiles) / s.out_width, x[p] = (tile + p * tiles) % s.out_width;
        UNROLLED for (int f = 0; f < FOURS; f++) sums[p][f] = bias[block * FOURS + f];
    }

    input += (image * s.channels + group * channels) * plane;
    weight += block * s.kernel_y * s.kernel_x * channels * FOURS;
    for (int ky = 0; ky < s.kernel_y; ky++)
        for (int kx = 0; kx < s.kernel_x; kx++) {
            int offsets[PIXELS];
            UNROLLED for (int p = 0; p < PIXELS; p++) offsets[p] = tap_offset(s, y[p], x[p], ky, kx);
            for (int c = 0; c < channels; c++, weight += FOURS)
                UNROLLED for (int p = 0; p < PIXELS; p++) {
                    float value = offsets[p] < 0 ? 0.0f : input[c * plane + offsets[p]];
                    UNROLLED for (int f = 0; f < FOURS; f++) sums[p][f] = MULTIPLY_ADD4(value, weight[f], sums[p][f]);
                }
        }

    const int first = block % blocks * FILTERS;
    output += (image * s.filters + group * filters + first) * pixels + tile;
    UNROLLED for (int p = 0; p < PIXELS; p++)
        UNROLLED for (int f = 0; f < FILTERS; f++) {
            const float4 four = sums[p][f / 4];
            const float sum = f % 4 == 0 ? four.x : f % 4 == 1 ? four.y : f % 4 == 2 ? four.z : four.w;
            if (first + f < filters && tile + p * tiles < pixels) output[f * pixels + p * tiles] = sum;
        }
}
