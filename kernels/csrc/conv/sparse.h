/* Convolution that visits only the nonzero weights. Each lane of a vector holds a different pixel.
 *
 * input   [batch][channels][width]     padded and flattened, so that each weight multiplies a contiguous range
 * weight  the nonzero weights, filter by filter
 * index   where each filter's weights start ([filters + 1]), then each weight's offset into an image
 * bias    [filters]
 * output  [batch][filters][out_width]  out_width is a multiple of LANES
 */
enum { STRETCH = 12 }; /* the most vectors of one filter's output that are summed in registers at once */

TARGET ALWAYS_INLINE void sparse_tile(const Job *job, const float *input, float *output, Range filters,
                                      int vectors) {
    const int64_t *starts = job->index, *offsets = starts + job->shape.filters + 1;
    for (int64_t filter = filters.start; filter < filters.stop; filter++) {
        Vector sums[STRETCH];
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] = job->bias[filter] - (Vector){0};
        for (int64_t i = starts[filter]; i < starts[filter + 1]; i++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[v] += job->weight[i] * AT(input + offsets[i] + v * LANES);
        float *plane = output + filter * job->shape.out_width;
        UNROLLED for (int v = 0; v < vectors; v++) AT(plane + v * LANES) = sums[v];
    }
}

TARGET static bool sparse(const Job *job, int part, int parts) {
    const Shape *s = &job->shape;
    Range filters = share(s->filters, part, parts);
    int64_t tiles = ceil_div(s->out_width / LANES, STRETCH);
    for (int64_t image = 0; image < s->batch; image++)
        for (int64_t tile = 0; tile < tiles; tile++) {
            Range span = share(s->out_width / LANES, tile, tiles);
            const float *input = job->input + image * s->channels * s->width + span.start * LANES;
            float *output = job->output + image * s->filters * s->out_width + span.start * LANES;
            UNROLLED for (int vectors = 1; vectors <= STRETCH; vectors++)
                if (span.stop - span.start == vectors) sparse_tile(job, input, output, filters, vectors);
        }
    return true;
}
