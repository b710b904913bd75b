/* Replays a matrix product's accumulators and counts the vector FMAs that would meet a subnormal.
 *
 * The replay is in float64, where no product of two float32 values is subnormal, so counting never
 * pays the penalty. It is vectorised across rows, so the simulated lane count is free to differ from
 * this CPU's.
 */
#include <math.h>
#include <stdlib.h>

#include "native.h"

enum { TILE = 16, MOST_LANES = 64 };

#define SMALLEST_NORMAL 0x1p-126
#define ROUNDS_TO_ZERO 0x1p-150
/* Sums of larger products reach the subnormal range only by a rare cancellation. */
#define SAFE_PRODUCT 0x1p-116

typedef struct {
    const float *rows, *columns; /* [row_count][depth], broadcast; [column_count][depth], across the lanes */
    Py_ssize_t row_count, column_count, depth, restart;
    int lanes, rescales;
    double *tile, *panel;               /* [tiles][depth][TILE]; [depth][lanes] */
    double *tile_least, *panel_least;   /* the least nonzero magnitude of each segment */
    int64_t *panel_subnormal;           /* whether any lane is subnormal, for each step */
    int64_t count;
} Product;

ALWAYS_INLINE int64_t is_subnormal(double value) {
    return (fabs(value) < SMALLEST_NORMAL) & (fabs(value) > ROUNDS_TO_ZERO);
}

/* Interleaves `width` vectors of `source`, the last `width - present` of them made of `filler`. */
ALWAYS_INLINE void pack(const Product *p, const float *source, Py_ssize_t present, int width, double filler,
                        double *packed, double *least) {
    for (Py_ssize_t start = 0; start < p->depth; start += p->restart) {
        Py_ssize_t stop = start + p->restart < p->depth ? start + p->restart : p->depth;
        double smallest = INFINITY;
        for (int i = 0; i < width; i++)
            for (Py_ssize_t k = start; k < stop; k++) {
                double value = i < present ? source[i * p->depth + k] : filler;
                double magnitude = value == 0 ? INFINITY : fabs(value);
                packed[k * width + i] = value;
                smallest = magnitude < smallest ? magnitude : smallest;
            }
        *least++ = smallest;
    }
}

/* One run of the accumulators, from zero. A NaN in `x` is a padding tap that the engine skips. */
ALWAYS_INLINE int64_t count_segment(const double *x, const double *w, const int64_t *w_subnormal,
                                    Py_ssize_t steps, int lanes, int rescales) {
    double sums[MOST_LANES][TILE];
    int64_t before[TILE] = {0}, counts[TILE] = {0}, total = 0;
    memset(sums, 0, sizeof *sums * lanes);
    for (Py_ssize_t k = 0; k < steps; k++, x += TILE, w += lanes) {
        double operands[TILE];
        int64_t after[TILE] = {0};
        for (int r = 0; r < TILE; r++) operands[r] = x[r] == x[r] ? x[r] : 0;
        for (int lane = 0; lane < lanes; lane++)
#pragma GCC unroll 1
            for (int r = 0; r < TILE; r++) {
                double sum = sums[lane][r] + operands[r] * w[lane];
                sums[lane][r] = fabs(sum) > ROUNDS_TO_ZERO ? sum : 0;
                after[r] |= is_subnormal(sum);
            }
        for (int r = 0; r < TILE; r++) {
            counts[r] += (x[r] == x[r]) & (before[r] | after[r] | w_subnormal[k] | is_subnormal(operands[r]));
            before[r] = after[r];
        }
    }
    for (int r = 0; r < TILE; r++) total += counts[r] + (rescales ? before[r] : 0);
    return total;
}

ALWAYS_INLINE void count_product(Product *p) {
    const Py_ssize_t depth = p->depth, segments = (depth + p->restart - 1) / p->restart;
    const Py_ssize_t tiles = (p->row_count + TILE - 1) / TILE;
    for (Py_ssize_t t = 0; t < tiles; t++)
        pack(p, p->rows + t * TILE * depth, p->row_count - t * TILE, TILE, NAN, p->tile + t * TILE * depth,
             p->tile_least + t * segments);
    for (Py_ssize_t column = 0; column < p->column_count; column += p->lanes) {
        pack(p, p->columns + column * depth, p->column_count - column, p->lanes, 0, p->panel, p->panel_least);
        for (Py_ssize_t k = 0; k < depth; k++) {
            p->panel_subnormal[k] = 0;
            for (int lane = 0; lane < p->lanes; lane++)
                p->panel_subnormal[k] |= is_subnormal(p->panel[k * p->lanes + lane]);
        }
        for (Py_ssize_t t = 0; t < tiles; t++)
            for (Py_ssize_t s = 0; s < segments; s++) {
                double x = p->tile_least[t * segments + s], w = p->panel_least[s];
                if (x >= SMALLEST_NORMAL && w >= SMALLEST_NORMAL && x * w >= SAFE_PRODUCT) continue;
                Py_ssize_t k = s * p->restart, steps = depth - k < p->restart ? depth - k : p->restart;
                p->count += count_segment(p->tile + (t * depth + k) * TILE, p->panel + k * p->lanes,
                                          p->panel_subnormal + k, steps, p->lanes, p->rescales);
            }
    }
}

VARIANTS(count_product, (Product * p), (p))

static bool run(Product *p) {
    size_t depth = p->depth, segments = (p->depth + p->restart - 1) / p->restart;
    size_t tiles = (p->row_count + TILE - 1) / TILE;
    p->tile = malloc(sizeof(double) * (tiles * (TILE * depth + segments) + p->lanes * depth + segments));
    p->panel_subnormal = malloc(sizeof(int64_t) * depth);
    bool allocated = p->tile && p->panel_subnormal;
    if (allocated) {
        p->tile_least = p->tile + tiles * TILE * depth;
        p->panel = p->tile_least + tiles * segments;
        p->panel_least = p->panel + p->lanes * depth;
        int mode = get_flush_mode(), flags = get_fp_flags();
        set_flush_mode(0);
        DISPATCH(count_product)(p);
        set_flush_mode(mode);
        set_fp_flags(flags);
    }
    free(p->tile);
    free(p->panel_subnormal);
    return allocated;
}

/* count_fmas(rows, columns, depth, lanes, restart, rescales) */
static PyObject *count_fmas(PyObject *self, PyObject *args) {
    Py_buffer rows, columns;
    Product p = {0};
    if (!PyArg_ParseTuple(args, "y*y*ninp", &rows, &columns, &p.depth, &p.lanes, &p.restart, &p.rescales))
        return NULL;
    bool valid = p.depth > 0 && p.restart > 0 && p.lanes > 0 && p.lanes <= MOST_LANES, counted = false;
    if (valid) {
        p.rows = rows.buf, p.row_count = rows.len / sizeof(float) / p.depth;
        p.columns = columns.buf, p.column_count = columns.len / sizeof(float) / p.depth;
        Py_BEGIN_ALLOW_THREADS
        counted = run(&p);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&columns);
    if (!valid) return PyErr_Format(PyExc_ValueError, "depth, restart or lanes is out of range");
    return counted ? PyLong_FromLongLong(p.count) : PyErr_NoMemory();
}

PyMethodDef count_methods[] = {{"count_fmas", count_fmas, METH_VARARGS, NULL}, {NULL}};
