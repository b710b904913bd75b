/* Direct convolution. A tile is up to ROWS pixels by BLOCK filters, whose sums stay in registers. Each lane of a vector
 * holds a different filter. A plane is DEPTH (16) channels of an image, and a tap is one position in the window.
 *
 * input   [batch][group][plane][height][width][DEPTH]
 * weight  [group][block][plane][kernel_y][kernel_x][channels of the plane][BLOCK]
 * bias    [group][block][BLOCK]
 * output  [batch][group][plane][out_height][out_width][DEPTH]
 *
 * If a group has fewer than DEPTH channels, the input's last axis has only that many. If it has fewer than DEPTH
 * filters, the output's last axis has that many, rounded up to whole vectors.
 *
 * The loops, from the outside in:
 *
 * chunk   a box of output pixels whose input stays in the L2 cache
 * block   BLOCK filters
 * slab    a few input planes, so few that the block's weights for them stay in the L1 cache
 * region  the chunk's pixels whose windows overlap the padding in the same way, so that all skip the same taps
 * tile    a few pixels of the region. They may come from several rows or images, so small maps fill tiles too
 * run     contiguous inputs: one plane's channels at one tap. If the group has fewer than DEPTH channels and there is
 *         no horizontal dilation, a run covers a whole row of the window
 */
enum { ROWS = 6, BLOCK = VECTORS * LANES };

/* The pixels of a full tile. Its sums take at most 3/4 of the registers, which leaves some for inputs and weights. */
#define TILE_ROWS(vectors) (REGISTERS * 3 / 4 / (vectors) < ROWS ? REGISTERS * 3 / 4 / (vectors) : ROWS)

/* Two multiply-add units with a latency of four cycles need this many independent sums to stay busy. */
enum { FEWEST_SUMS = 8, MOST_SETS = 4 };

/* The bounds on a chunk's target size. Each chunk fetches all the weights again, so very small chunks are slow. */
enum { FEWEST_PIXELS = 96, MOST_PIXELS = 768 };

/* A tile issues one prefetch of the next slab's weights for every PREFETCH_PERIOD weights that it multiplies. At one
 * cache line (DEPTH floats) for each prefetch, the whole next slab has been fetched after 48 / TILE_ROWS tiles, which
 * is 48 pixels. */
enum { PREFETCH_PERIOD = DEPTH * 48 / TILE_ROWS(VECTORS), CACHE_LINE = 64 };
#define PREFETCH_TO_L1(address) __builtin_prefetch((const void *)(address), 0, 3)
#define PREFETCH_TO_L2(address) __builtin_prefetch((const void *)(address), 0, 2)

/* An output pixel, as two offsets in floats. `input` locates its window's top left corner, which may lie in the
 * padding, and `output` locates its result. */
typedef struct {
    int64_t input, output;
} Pixel;

typedef struct {
    Range taps_y, taps_x;
    const Pixel *pixels;
    int64_t count;
} Region;

typedef struct {
    int64_t input;
    const float *weight;
} Run;

/* The sizes that follow from a layer's shape. `channels` and `filters` are those of one group. */
typedef struct {
    int64_t channels, filters, taps, blocks;
    int64_t depth, planes, plane_size, slab_planes;
    int64_t out_depth, out_planes, out_plane_size;
    int64_t images, bands, columns; /* how many chunks lie along the batch, the height and the width */
} Plan;

/* One slab of one block, and its runs in the current region. */
typedef struct {
    const float *input, *bias; /* bias is NULL for later slabs, which add to the sums already in the output */
    float *output;
    int64_t vectors, out_plane_size;
    int64_t next_tile; /* the offset from a tile's input to that of the next tile in the row */
    Run *runs, *narrow_runs, *runs_end; /* the runs of DEPTH floats, then those of a plane with fewer channels */
    int64_t narrow_length;
    uintptr_t next_weights, prefetch_step; /* the address last prefetched, and the bytes between prefetches */
} Slab;

TARGET ALWAYS_INLINE void multiply_add(Vector sums[][VECTORS], const float *const *inputs, int64_t i,
                                       const float *weight, int rows, int vectors) {
    Vector held[ROWS];
    /* Hold either the inputs or the weights in registers, whichever are fewer. `x - (Vector){0}` broadcasts x. */
    if (rows < vectors) {
        UNROLLED for (int r = 0; r < rows; r++) held[r] = inputs[r][i] - (Vector){0};
        UNROLLED for (int v = 0; v < vectors; v++) {
            Vector weights = AT(weight + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) MULTIPLY_ADD(sums[r][v], held[r], weights);
        }
        return;
    }
    UNROLLED for (int v = 0; v < vectors; v++) held[v] = AT(weight + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
        Vector input = inputs[r][i] - (Vector){0};
        UNROLLED for (int v = 0; v < vectors; v++) MULTIPLY_ADD(sums[r][v], input, held[v]);
    }
}

TARGET ALWAYS_INLINE void multiply_tile(Slab *slab, const Pixel *pixels, int rows, int vectors) {
    /* To reach FEWEST_SUMS, a small tile spreads the channels over several sets of sums, and adds them at the end. */
    const int sets = least(ceil_div(FEWEST_SUMS, rows * vectors), MOST_SETS);
    Vector sums[MOST_SETS][ROWS][VECTORS];
    const float *inputs[ROWS];
    float *planes[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++)
        planes[v] = slab->output + v * LANES / DEPTH * slab->out_plane_size + v * LANES % DEPTH;
    UNROLLED for (int r = 0; r < rows; r++) {
        inputs[r] = slab->input + pixels[r].input;
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[0][r][v] = slab->bias ? AT(slab->bias + v * LANES) : AT(planes[v] + pixels[r].output);
            UNROLLED for (int set = 1; set < sets; set++) sums[set][r][v] = (Vector){0};
        }
    }

    const Run *run = slab->runs;
    uintptr_t next_weights = slab->next_weights;
    for (; run < slab->narrow_runs; run++) {
        const int64_t i = run->input, next_run = run[1].input, next_tile = i + slab->next_tile;
        UNROLLED for (int c = 0; c < DEPTH; c++) {
            /* The prefetches are spread over the run, since several at once delay the loads behind them. */
            if (c / 2 < rows && c % 2 == 0) PREFETCH_TO_L1(inputs[c / 2] + next_run);
            if (c / 2 < rows && c % 2 == 1) PREFETCH_TO_L2(inputs[c / 2] + next_tile);
            if (c * BLOCK % PREFETCH_PERIOD == 0) PREFETCH_TO_L2(next_weights += slab->prefetch_step);
            multiply_add(sums[c % sets], inputs, i + c, run->weight + c * BLOCK, rows, vectors);
        }
    }
    slab->next_weights = next_weights;
    for (; run < slab->runs_end; run++) {
        const float *weight = run->weight;
        for (int64_t i = run->input, stop = i + slab->narrow_length; i < stop; i++, weight += BLOCK)
            multiply_add(sums[0], inputs, i, weight, rows, vectors);
    }

    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            UNROLLED for (int set = 1; set < sets; set++) sums[0][r][v] += sums[set][r][v];
            AT(planes[v] + pixels[r].output) = sums[0][r][v];
        }
}

/* These two functions call multiply_tile with compile-time constants for the tile's size, so that its loops unroll. */
TARGET ALWAYS_INLINE void multiply_tiles(Slab *slab, const Region *region, int vectors) {
    const Pixel *pixels = region->pixels, *stop = pixels + region->count;
    const int full = TILE_ROWS(vectors);
    for (; stop - pixels >= full; pixels += full) multiply_tile(slab, pixels, full, vectors);
    WITH_CONSTANT(rows, stop - pixels, full - 1, multiply_tile(slab, pixels, rows, vectors));
}

TARGET static __attribute__((noinline)) void multiply_region(Slab *slab, const Region *region) {
    WITH_CONSTANT(vectors, slab->vectors, VECTORS, multiply_tiles(slab, region, vectors));
}

/* Lists the runs of a slab that has `channels` channels. */
static void list_runs(Slab *slab, const Shape *s, const Plan *plan, const Region *region, const float *weight,
                      int64_t channels) {
    const Range ys = region->taps_y, xs = region->taps_x;
    const int64_t joined = plan->depth < DEPTH && s->dilation_x == 1 ? length(xs) : 1;
    const int64_t step_x = s->dilation_x * plan->depth, step_y = s->dilation_y * s->width * plan->depth;
    Run *run = slab->narrow_runs = slab->runs;
    for (int64_t plane = 0; plane * DEPTH < channels; plane++, weight += plan->taps * DEPTH * BLOCK) {
        int64_t depth = least(channels - plane * DEPTH, DEPTH);
        for (int64_t y = ys.start; y < ys.stop; y++)
            for (int64_t x = xs.start; x < xs.stop; x += joined)
                *run++ = (Run){plane * plan->plane_size + y * step_y + x * step_x,
                               weight + (y * s->kernel_x + x) * depth * BLOCK};
        if (depth == DEPTH) slab->narrow_runs = run;
    }
    /* A sentinel: multiply_tile prefetches run[1].input, so this extra entry holds the next tile's first input. */
    run->input = ys.start * step_y + xs.start * step_x + slab->next_tile;
    slab->runs_end = run, slab->narrow_length = joined * (channels % DEPTH);
}

/* Computes one block of filters in the regions of one chunk. The blocks of all the groups are numbered together. */
static void multiply_block(const Job *job, const Plan *plan, int64_t block, const Region *regions, int64_t count,
                           Run *runs) {
    const Shape *s = &job->shape;
    int64_t group = block / plan->blocks, filter = block % plan->blocks * BLOCK;
    int64_t vectors = least(ceil_div(plan->filters - filter, LANES), VECTORS), rows = TILE_ROWS(vectors);
    /* Choose the step so that prefetching the next slab's weights is spread evenly over all the chunk's tiles. */
    int64_t tile_taps = 0;
    for (const Region *region = regions; region < regions + count; region++)
        tile_taps += ceil_div(region->count, rows) * length(region->taps_y) * length(region->taps_x);
    int64_t prefetch_step = ceil_div(PREFETCH_PERIOD * sizeof(float) * plan->taps, greatest(tile_taps, 1));
    Slab slab = {
        .bias = job->bias + block * BLOCK,
        .output = job->output + (group * plan->out_planes + filter / DEPTH) * plan->out_plane_size + filter % DEPTH,
        .vectors = vectors,
        .out_plane_size = plan->out_plane_size,
        .next_tile = rows * s->stride_x * plan->depth,
        .runs = runs,
        .prefetch_step = least(prefetch_step, CACHE_LINE),
    };
    const float *weight = job->weight + block * plan->taps * plan->channels * BLOCK;
    for (int64_t plane = 0; plane < plan->planes; plane += plan->slab_planes, slab.bias = NULL) {
        int64_t channels = least(plan->channels - plane * DEPTH, plan->slab_planes * DEPTH);
        const float *next_weight = weight + plan->taps * channels * BLOCK;
        slab.input = job->input + (group * plan->planes + plane) * plan->plane_size;
        slab.next_weights = (uintptr_t)next_weight;
        for (const Region *region = regions; region < regions + count; region++) {
            list_runs(&slab, s, plan, region, weight, channels);
            multiply_region(&slab, region);
        }
        weight = next_weight;
    }
}

/* Along one axis, sets `taps` to those taps of the first of `outputs` that are not in the padding. Returns the longest
 * prefix of `outputs` that has these same taps. */
static Range same_taps(Range outputs, Range *taps, int64_t stride, int64_t pad, int64_t dilation, int64_t kernel,
                       int64_t size) {
    *taps = unpadded(outputs.start * stride - pad, dilation, kernel, size);
    for (int64_t i = outputs.start + 1; i < outputs.stop; i++) {
        Range next = unpadded(i * stride - pad, dilation, kernel, size);
        if (next.start != taps->start || next.stop != taps->stop) return (Range){outputs.start, i};
    }
    return outputs;
}

/* Divides a chunk into regions, lists their pixels, and returns the number of regions. */
static int64_t list_regions(const Shape *s, const Plan *plan, int64_t chunk, Region *regions, Pixel *pixel) {
    Range images = share(s->batch, chunk / plan->columns / plan->bands, plan->images);
    Range band = share(s->out_height, chunk / plan->columns % plan->bands, plan->bands);
    Range column = share(s->out_width, chunk % plan->columns, plan->columns);
    Region *region = regions;
    for (Range ys, xs, taps_y, taps_x; length(band); band.start = ys.stop) {
        ys = same_taps(band, &taps_y, s->stride_y, s->pad_top, s->dilation_y, s->kernel_y, s->height);
        for (Range rest = column; length(rest); rest.start = xs.stop) {
            xs = same_taps(rest, &taps_x, s->stride_x, s->pad_left, s->dilation_x, s->kernel_x, s->width);
            *region++ = (Region){taps_y, taps_x, pixel, length(images) * length(ys) * length(xs)};
            int64_t left = xs.start * s->stride_x - s->pad_left;
            for (int64_t image = images.start; image < images.stop; image++)
                for (int64_t y = ys.start; y < ys.stop; y++) {
                    Pixel next = {
                        image * s->groups * plan->planes * plan->plane_size +
                            ((y * s->stride_y - s->pad_top) * s->width + left) * plan->depth,
                        image * s->groups * plan->out_planes * plan->out_plane_size +
                            (y * s->out_width + xs.start) * plan->out_depth,
                    };
                    const Pixel step = {s->stride_x * plan->depth, plan->out_depth};
                    for (int64_t x = xs.start; x < xs.stop; x++, next.input += step.input, next.output += step.output)
                        *pixel++ = next;
                }
        }
    }
    return region - regions;
}

static Plan plan_layer(const Shape *s, int threads) {
    Plan plan = {.channels = s->channels / s->groups, .filters = s->filters / s->groups};
    plan.taps = s->kernel_y * s->kernel_x, plan.blocks = ceil_div(plan.filters, BLOCK);
    plan.depth = least(plan.channels, DEPTH), plan.planes = ceil_div(plan.channels, DEPTH);
    plan.plane_size = s->height * s->width * plan.depth;
    plan.out_depth = least(ceil_div(plan.filters, LANES) * LANES, DEPTH);
    plan.out_planes = ceil_div(plan.filters, DEPTH);
    plan.out_plane_size = s->out_height * s->out_width * plan.out_depth;

    int64_t plane_weights = plan.taps * plan.depth * BLOCK * sizeof(float);
    int64_t slabs = ceil_div(plan.planes, greatest(L1_BYTES * 2 / 3 / plane_weights, 1));
    plan.slab_planes = ceil_div(plan.planes, slabs);

    int64_t inputs = plan.channels * least(s->stride_y, s->kernel_y) * least(s->stride_x, s->kernel_x);
    int64_t pixel_bytes = (inputs + BLOCK) * sizeof(float);
    int64_t pixels = L2_BYTES / 2 / pixel_bytes;
    /* A thread's unit of work is one block in one chunk. About four units for each thread give them similar loads. */
    if (threads > 1)
        pixels = least(pixels, s->batch * s->out_height * s->out_width * s->groups * plan.blocks / 4 / threads);
    pixels = least(greatest(pixels, FEWEST_PIXELS), MOST_PIXELS);
    plan.columns = ceil_div(s->out_width, pixels);
    plan.bands = ceil_div(s->out_height, greatest(pixels / s->out_width, 1));
    plan.images = ceil_div(s->batch, greatest(pixels / (s->out_height * s->out_width), 1));
    return plan;
}

static bool direct(const Job *job, int part, int parts) {
    const Shape *s = &job->shape;
    const Plan plan = plan_layer(s, parts);
    Pixel pixels[MOST_PIXELS];
    Region regions[MOST_PIXELS];
    Run *runs = malloc((plan.slab_planes * plan.taps + 1) * sizeof *runs);
    if (!runs) return false;

    int64_t blocks = s->groups * plan.blocks, count = 0;
    Range mine = share(plan.images * plan.bands * plan.columns * blocks, part, parts);
    for (int64_t item = mine.start; item < mine.stop; item++) {
        if (item == mine.start || item % blocks == 0) count = list_regions(s, &plan, item / blocks, regions, pixels);
        multiply_block(job, &plan, item % blocks, regions, count, runs);
    }
    free(runs);
    return true;
}
