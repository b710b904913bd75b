/* Depthwise convolution. A tile is up to SPAN pixels of a row, whose sums stay in registers. Each lane of a vector
 * holds a different channel. A plane is DEPTH (16) channels of an image, and a tap is one position in the window.
 *
 * input   [batch][plane][height][width][DEPTH]
 * weight  [plane][multiplier][kernel_y][kernel_x][DEPTH]
 * bias    [plane][multiplier][DEPTH]
 * output  [batch][plane][multiplier][out_height][out_width][DEPTH]
 *
 * The multiplier is the number of filters that each channel has.
 */
enum { SPAN = 8, WIDEST = 7 };

/* One row of an output plane, and the rows of its window that are not padding. */
typedef struct {
    const float *input, *weight, *bias;
    float *output;
    int64_t channels, taps_y, input_pitch, width;
} Line;

/* The window's width, stride and dilation. If `fixed`, they are compile-time constants and the dilation is 1. */
typedef struct {
    int64_t taps, stride, dilation;
    bool fixed;
} Columns;

/* Adds one row of the window, which starts at column `left`. With `edge`, columns in the padding are skipped. */
TARGET ALWAYS_INLINE void add_window_row(Vector *sums, const float *input, const float *weight, Columns columns,
                                         int64_t left, uint64_t width, int pixels, bool edge) {
    if (!columns.fixed) {
        for (int64_t x = 0; x < columns.taps; x++) {
            Vector tap = AT(weight + x * DEPTH);
            UNROLLED for (int p = 0; p < pixels; p++) {
                int64_t column = p * columns.stride + x * columns.dilation;
                if (!edge || (uint64_t)(left + column) < width) sums[p] += tap * AT(input + column * DEPTH);
            }
        }
        return;
    }
    /* Each input is loaded once, for all the windows that contain it. */
    Vector taps[WIDEST];
    UNROLLED for (int x = 0; x < columns.taps; x++) taps[x] = AT(weight + x * DEPTH);
    UNROLLED for (int column = 0; column < (pixels - 1) * columns.stride + columns.taps; column++) {
        if (edge && (uint64_t)(left + column) >= width) continue;
        Vector value = AT(input + column * DEPTH);
        UNROLLED for (int p = 0; p < pixels; p++) {
            int x = column - p * columns.stride;
            if (x >= 0 && x < columns.taps) MULTIPLY_ADD(sums[p], taps[x], value);
        }
    }
}

TARGET ALWAYS_INLINE void depthwise_tile(Line line, Columns columns, int64_t x, int64_t left, int pixels, bool edge) {
    for (int64_t c = 0; c < line.channels; c += LANES) {
        Vector sums[SPAN];
        UNROLLED for (int p = 0; p < pixels; p++) sums[p] = AT(line.bias + c);
        const float *input = line.input + left * DEPTH + c, *weight = line.weight + c;
        for (int64_t y = 0; y < line.taps_y; y++, input += line.input_pitch, weight += columns.taps * DEPTH)
            add_window_row(sums, input, weight, columns, left, line.width, pixels, edge);
        UNROLLED for (int p = 0; p < pixels; p++) AT(line.output + (x + p) * DEPTH + c) = sums[p];
    }
}

TARGET ALWAYS_INLINE void depthwise_line(const Shape *s, Line line, Columns columns) {
    int64_t reach = (SPAN - 1) * columns.stride + (columns.taps - 1) * columns.dilation;
    for (int64_t x = 0; x < s->out_width; x += SPAN) {
        int64_t left = x * columns.stride - s->pad_left, count = least(s->out_width - x, SPAN);
        if (count == SPAN && left >= 0 && left + reach < s->width) depthwise_tile(line, columns, x, left, SPAN, false);
        else WITH_CONSTANT(pixels, count, SPAN, depthwise_tile(line, columns, x, left, pixels, true));
    }
}

/* Computes some rows of one output plane. The planes of the whole batch are numbered together. */
TARGET ALWAYS_INLINE void depthwise_plane(const Job *job, int64_t plane, Range rows, Columns columns) {
    const Shape s = job->shape;
    int64_t multiplier = s.filters / s.channels, filter = plane % (ceil_div(s.channels, DEPTH) * multiplier);
    const float *input = job->input + plane / multiplier * s.height * s.width * DEPTH;
    Line line = {
        .bias = job->bias + filter * DEPTH,
        .channels = least(s.channels - filter / multiplier * DEPTH, DEPTH),
        .input_pitch = s.dilation_y * s.width * DEPTH,
        .width = s.width,
    };
    for (int64_t y = rows.start; y < rows.stop; y++) {
        int64_t top = y * s.stride_y - s.pad_top;
        Range taps = unpadded(top, s.dilation_y, s.kernel_y, s.height);
        line.taps_y = length(taps);
        line.input = input + (top + taps.start * s.dilation_y) * s.width * DEPTH;
        line.weight = job->weight + (filter * s.kernel_y + taps.start) * s.kernel_x * DEPTH;
        line.output = job->output + (plane * s.out_height + y) * s.out_width * DEPTH;
        depthwise_line(&s, line, columns);
    }
}

/* plane_W_by_S handles windows of width W and horizontal stride S. Each is a separate function, because the compiler
 * runs out of registers if they are inlined into one. */
#define DEFINE_PLANE(name, ...)                                                                    \
    TARGET static __attribute__((noinline)) void name(const Job *job, int64_t plane, Range rows) { \
        depthwise_plane(job, plane, rows, (Columns){__VA_ARGS__});                                 \
    }

DEFINE_PLANE(plane_3_by_1, 3, 1, 1, true)
DEFINE_PLANE(plane_3_by_2, 3, 2, 1, true)
DEFINE_PLANE(plane_5_by_1, 5, 1, 1, true)
DEFINE_PLANE(plane_5_by_2, 5, 2, 1, true)
DEFINE_PLANE(plane_7_by_1, 7, 1, 1, true)
DEFINE_PLANE(plane_any, job->shape.kernel_x, job->shape.stride_x, job->shape.dilation_x, false)

static bool depthwise(const Job *job, int part, int parts) {
    const Shape *s = &job->shape;
    int64_t planes = s->batch * ceil_div(s->channels, DEPTH) * (s->filters / s->channels);
    int64_t adjacent_taps = s->dilation_x == 1 ? s->kernel_x : 0;
    Range lines = share(planes * s->out_height, part, parts);
    for (int64_t plane = lines.start / s->out_height; plane * s->out_height < lines.stop; plane++) {
        int64_t first = plane * s->out_height;
        Range rows = {greatest(lines.start - first, 0), least(lines.stop - first, s->out_height)};
        if (adjacent_taps == 3 && s->stride_x == 1) plane_3_by_1(job, plane, rows);
        else if (adjacent_taps == 3 && s->stride_x == 2) plane_3_by_2(job, plane, rows);
        else if (adjacent_taps == 5 && s->stride_x == 1) plane_5_by_1(job, plane, rows);
        else if (adjacent_taps == 5 && s->stride_x == 2) plane_5_by_2(job, plane, rows);
        else if (adjacent_taps == 7 && s->stride_x == 1) plane_7_by_1(job, plane, rows);
        else plane_any(job, plane, rows);
    }
    return true;
}
