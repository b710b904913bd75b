/* The gradient of a depthwise convolution's filter. Each lane of a vector holds a different channel.
 *
 * input   [batch][height][width][channels]      channels is a multiple of LANES
 * weight  [batch][out_height][out_width][channels], the gradient of the convolution's output
 * output  [kernel_y][kernel_x][channels]
 *
 * Threads take different channels, so no two threads add to the same sum.
 */
enum { CHAINS = 4 };

typedef struct {
    const float *input, *gradient;
    float *total;
    int64_t pixels, input_step, gradient_step;
} RowProduct;

TARGET ALWAYS_INLINE void add_row_product(RowProduct row, int64_t first, int vectors) {
    Vector sums[CHAINS] = {0};
    const float *input = row.input + first * LANES, *gradient = row.gradient + first * LANES;
    for (int64_t x = 0; x < row.pixels; x++, input += row.input_step, gradient += row.gradient_step)
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] += AT(input + v * LANES) * AT(gradient + v * LANES);
    UNROLLED for (int v = 0; v < vectors; v++) AT(row.total + (first + v) * LANES) += sums[v];
}

TARGET static void add_line(const Job *job, int64_t line, Range vectors) {
    const Shape *s = &job->shape;
    int64_t image = line / s->out_height, top = line % s->out_height * s->stride_y - s->pad_top;
    Range rows = unpadded(top, s->dilation_y, s->kernel_y, s->height);
    for (int64_t ky = rows.start; ky < rows.stop; ky++)
        for (int64_t kx = 0; kx < s->kernel_x; kx++) {
            int64_t left = kx * s->dilation_x - s->pad_left;
            int64_t origin = (image * s->height + top + ky * s->dilation_y) * s->width + left;
            Range columns = unpadded(left, s->stride_x, s->out_width, s->width);
            RowProduct row = {
                .input = job->input + (origin + columns.start * s->stride_x) * s->channels,
                .gradient = job->weight + (line * s->out_width + columns.start) * s->channels,
                .total = job->output + (ky * s->kernel_x + kx) * s->channels,
                .pixels = columns.stop - columns.start,
                .input_step = s->stride_x * s->channels,
                .gradient_step = s->channels,
            };
            int64_t v = vectors.start;
            for (; v + CHAINS <= vectors.stop; v += CHAINS) add_row_product(row, v, CHAINS);
            for (; v < vectors.stop; v++) add_row_product(row, v, 1);
        }
}

TARGET static bool backward_filter(const Job *job, int part, int parts) {
    const Shape *s = &job->shape;
    Range vectors = share(s->channels / LANES, part, parts);
    for (int64_t tap = 0; tap < s->kernel_y * s->kernel_x; tap++)
        for (int64_t v = vectors.start; v < vectors.stop; v++)
            AT(job->output + tap * s->channels + v * LANES) = (Vector){0};
    for (int64_t line = 0; line < s->batch * s->out_height; line++) add_line(job, line, vectors);
    return true;
}
