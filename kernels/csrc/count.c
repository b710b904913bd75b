/* Finds which instructions would stall (take an Intel CPU's slow path on a subnormal), without running them.
 *
 * mark_stalls applies stall_rule.h to each element of some arrays. count_fmas counts the vector FMAs (fused
 * multiply-adds) that would stall in a float32 matrix product, by simulating the sums that an inference engine's kernel
 * accumulates. kernels/counting.py calls both.
 *
 * The simulated kernel multiplies one value of a row by `lanes` columns at once. It adds up a "segment" of `restart`
 * consecutive terms, and then starts its sums from zero again. One term is a "step".
 *
 * The simulation is in float64, where no product of two float32 values is subnormal, so it never stalls itself. Its own
 * loops are vectorised over a "tile" of TILE rows, so `lanes` need not match this CPU's vectors.
 */
#include "native.h"

#include <stdlib.h>

#include "stall_rule.h"

enum { TILE = 16, MOST_LANES = 64, STEPS_PER_TEST = 8 };

/* A product above this is assumed not to stall, since only a rare cancellation could make a sum of such products
 * subnormal. */
#define SAFE_PRODUCT 0x1p-116
/* A sum is "large" above LARGE_SUM × SAFE_PRODUCT (more, if `scale` is below 1). It is then assumed to stay normal for
 * the rest of its segment, unless a product can cancel it exactly (see may_cancel). */
#define LARGE_SUM 0x1p30
#define LEAST_NORMAL_BITS 0x00800000u
#define FRACTION_BITS 0x007fffffu
#define INFINITY_BITS 0x7f800000u

/* A set of the rows of a tile, with one bit for each row. */
typedef uint32_t Rows;

typedef struct {
    const float *rows, *columns; /* [row_count][depth] and [column_count][depth] */
    const float *addends;        /* the results' starting values, [row_count][column_count]; NULL for zeros */
    Py_ssize_t row_count, column_count, depth, restart;
    int lanes;
    /* An FMA multiplies each segment's sum by this and adds it to the result. 0 means that there is no such FMA. */
    double scale;
    double *tile;                     /* the rows as [tiles][depth][TILE] */
    /* The least_magnitude of each segment: in each tile of rows, and in the "panel" (the current `lanes` columns). */
    double *tile_least, *panel_least;
    /* For each tile and step: which rows have an "ordinary" (nonzero and finite) value, and which a subnormal one. */
    Rows *ordinary, *subnormal;
    /* For each tile and step: 2 to the power of the most trailing zero bits in any normal value's significand. */
    uint32_t *roundness;
    Rows *stalled;                    /* for each step of one segment, the rows that stall in any lane */
    int64_t count;
} Product;

typedef double Block[MOST_LANES][TILE];

/* Converts a float32 value, which is held in a double, to the stall rule's operand type. */
ALWAYS_INLINE Single single(double value) {
    union { double value; uint64_t bits; } binade = {value};
    binade.bits &= 0x7ffull << 52;
    return (Single){value, binade.value < SINGLE_LEAST_NORMAL ? SINGLE_LEAST_NORMAL / 2 : binade.value};
}

ALWAYS_INLINE uint32_t magnitude_bits(float value) {
    union { float value; uint32_t bits; } given = {value};
    return given.bits & 0x7fffffffu;
}

/* In both tests, subtracting 1 wraps zero round to the largest integer, so that zero fails the comparison. */
ALWAYS_INLINE bool is_ordinary(float value) { return magnitude_bits(value) - 1 < INFINITY_BITS - 1; }
ALWAYS_INLINE bool is_subnormal(float value) { return magnitude_bits(value) - 1 < LEAST_NORMAL_BITS - 1; }

ALWAYS_INLINE Py_ssize_t at_most(Py_ssize_t value, Py_ssize_t limit) { return value < limit ? value : limit; }

/* The least nonzero magnitude in the segment at `source`, over `count` rows or columns. It is infinite if all the
 * values are zero, and 0 if any is not finite. */
ALWAYS_INLINE double least_magnitude(const Product *p, const float *source, Py_ssize_t count, Py_ssize_t steps) {
    uint32_t least = INFINITY_BITS - 1, most = 0;
    for (Py_ssize_t i = 0; i < count; i++)
        for (Py_ssize_t k = 0; k < steps; k++) {
            uint32_t bits = magnitude_bits(source[i * p->depth + k]);
            least = bits - 1 < least ? bits - 1 : least;
            most = bits > most ? bits : most;
        }
    union { uint32_t bits; float value; } found = {least + 1};
    return most < INFINITY_BITS ? found.value : 0;
}

ALWAYS_INLINE void find_least(const Product *p, const float *source, Py_ssize_t count, double *least) {
    for (Py_ssize_t k = 0; k < p->depth; k += p->restart)
        *least++ = least_magnitude(p, source + k, count, at_most(p->depth - k, p->restart));
}

/* Copies `count` rows into tile `t`, which must start as zeros, and fills in its `ordinary`, `subnormal` and
 * `roundness`. */
ALWAYS_INLINE void pack(const Product *p, Py_ssize_t t, Py_ssize_t count) {
    const Py_ssize_t depth = p->depth;
    Rows *restrict ordinary = p->ordinary + t * depth, *restrict subnormal = p->subnormal + t * depth;
    uint32_t *restrict roundness = p->roundness + t * depth;
    for (int r = 0; r < count; r++) {
        const float *row = p->rows + (t * TILE + r) * depth;
        for (Py_ssize_t k = 0; k < depth; k++) p->tile[(t * depth + k) * TILE + r] = row[k];
        for (Py_ssize_t k = 0; k < depth; k++) {
            ordinary[k] |= (Rows)is_ordinary(row[k]) << r;
            subnormal[k] |= (Rows)is_subnormal(row[k]) << r;
            uint32_t bits = magnitude_bits(row[k]);
            uint32_t significand = bits < LEAST_NORMAL_BITS ? 1 : bits | LEAST_NORMAL_BITS;
            uint32_t lowest_bit = significand & -significand;
            roundness[k] = lowest_bit > roundness[k] ? lowest_bit : roundness[k];
        }
    }
}

/* ROW[r] is the set that holds only row r. It has 64 bits, like a double, so that the loops below vectorise. */
static const uint64_t ROW[TILE] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

/* The rows of a tile in which `sums` + `x` × `w` stalls. */
ALWAYS_INLINE Rows stalling_rows(const double *restrict x, double w, const double *restrict sums) {
    uint64_t rows = 0;
#pragma GCC unroll 1
    for (int r = 0; r < TILE; r++)
        rows |= ROW[r] & -(uint64_t)single_fma_stalls(single(x[r]), single(w), single(sums[r]), 1);
    return rows;
}

/* Each sum is rounded to float32, because its rounding error decides whether a later product cancels it to zero. */
ALWAYS_INLINE void multiply_add(const double *restrict x, double w, double *restrict sums) {
#pragma GCC unroll 1
    for (int r = 0; r < TILE; r++) sums[r] = (float)(x[r] * w + sums[r]);
}

ALWAYS_INLINE Rows rows_below(const double *sums, double limit) {
    uint64_t rows = 0;
#pragma GCC unroll 1
    for (int r = 0; r < TILE; r++) rows |= ROW[r] & -(uint64_t)(fabs(sums[r]) < limit);
    return rows;
}

/* The rows in which `w` times the row's value has a subnormal factor, and no factor that is zero or not finite. */
ALWAYS_INLINE Rows with_subnormal_factor(Rows ordinary, Rows subnormal, float w) {
    return (subnormal & -(Rows)is_ordinary(w)) | (ordinary & -(Rows)is_subnormal(w));
}

/* Whether a product of the column `w` and a tile's rows could cancel a large sum to zero, as the weights 0.3 and -0.3
 * do on an input of ones. An FMA doesn't round its product, so the product would have to fit in a float32 exactly. That
 * needs 23 trailing zero bits in the two significands together. */
ALWAYS_INLINE bool may_cancel(const uint32_t *roundness, const float *w, Py_ssize_t steps) {
    int found = 0;
    for (Py_ssize_t k = 0; k < steps; k++) {
        uint32_t bits = magnitude_bits(w[k]);
        found |= (bits >= LEAST_NORMAL_BITS) & !(bits * roundness[k] & FRACTION_BITS);
    }
    return found;
}

/* Counts the stalls of one segment, for one tile of rows and the `lanes` columns at `w`. `at` is the index of its first
 * step in the [tiles][depth] arrays.
 *
 * A sum is simulated only until it is above `large`, since from there on only a subnormal factor can make its FMA
 * stall. `sums` receives the final sums, of which those that were above `large` are incomplete.
 */
ALWAYS_INLINE int64_t count_segment(const Product *p, Py_ssize_t at, const float *w, Py_ssize_t steps, int lanes,
                                    double large, Block sums) {
    const Rows *restrict ordinary = p->ordinary + at, *restrict subnormal = p->subnormal + at;
    Rows *restrict stalled = p->stalled, nonzero = 0;
    for (Py_ssize_t k = 0; k < steps; k++) stalled[k] = 0, nonzero |= ordinary[k];
    memset(sums, 0, sizeof *sums * lanes);
    Py_ssize_t end = steps; /* in the steps from here on, every row that can stall already does */
    for (int lane = 0; lane < lanes; lane++, w += p->depth) {
        while (!p->scale && end && stalled[end - 1] == ordinary[end - 1]) end--;
        const bool stops_early = large < INFINITY && !may_cancel(p->roundness + at, w, end);
        Rows small = nonzero; /* the rows whose sums have not been seen above `large` */
        Py_ssize_t k = 0;
        for (int simulated = 0; k < end && small; k++) {
            if (stops_early && !(ordinary[k] & small)) {
                stalled[k] |= with_subnormal_factor(ordinary[k], subnormal[k], w[k]);
            } else if (w[k] != 0) {
                const double *x = p->tile + (at + k) * TILE;
                stalled[k] |= ~small & with_subnormal_factor(ordinary[k], subnormal[k], w[k]);
                if (small & ordinary[k] & ~stalled[k]) stalled[k] |= small & stalling_rows(x, w[k], sums[lane]);
                multiply_add(x, w[k], sums[lane]);
                bool is_due = ++simulated < STEPS_PER_TEST || simulated % STEPS_PER_TEST == 0;
                if (is_due && stops_early) small &= rows_below(sums[lane], large);
            }
        }
        for (; k < end; k++) stalled[k] |= with_subnormal_factor(ordinary[k], subnormal[k], w[k]);
    }
    int64_t count = 0;
    for (Py_ssize_t k = 0; k < steps; k++) count += __builtin_popcount(stalled[k]);
    return count;
}

ALWAYS_INLINE bool holds_tiny(Block results, int lanes) {
    int found = 0;
    for (int lane = 0; lane < lanes; lane++)
        for (int r = 0; r < TILE; r++) found |= single_tiny(results[lane][r]);
    return found;
}

/* Counts the stalls for tile `t` and the `lanes` columns from `column` on. It skips each segment whose values are all
 * too large to stall. */
ALWAYS_INLINE void count_block(Product *p, Py_ssize_t t, Py_ssize_t column, Py_ssize_t segments) {
    const double safe = p->scale && fabs(p->scale) < 1 ? SAFE_PRODUCT / fabs(p->scale) : SAFE_PRODUCT;
    const int lanes = at_most(p->column_count - column, p->lanes);
    Block sums, results;
    memset(results, 0, sizeof *results * lanes);
    for (int lane = 0; p->addends && lane < lanes; lane++)
        for (int r = 0; r < TILE && t * TILE + r < p->row_count; r++)
            results[lane][r] = p->addends[(t * TILE + r) * p->column_count + column + lane];
    /* Whether `scale` or a result is subnormal. The FMA that applies `scale` can then stall even after a segment of
     * large values, so that segment is not skipped. */
    bool scaling_may_stall = p->scale && (single_tiny(p->scale) || holds_tiny(results, lanes));
    bool results_are_large = false; /* set once a skipped segment has made the results too large to be subnormal */
    for (Py_ssize_t s = 0; s < segments; s++) {
        double x = p->tile_least[t * segments + s], w = p->panel_least[s];
        if (x == INFINITY || w == INFINITY) continue;
        if (!scaling_may_stall && x >= SINGLE_LEAST_NORMAL && w >= SINGLE_LEAST_NORMAL && x * w >= safe) {
            results_are_large = true;
            continue;
        }
        Py_ssize_t k = s * p->restart, steps = at_most(p->depth - k, p->restart);
        /* x or w is 0 if the segment holds an infinity or a NaN. Every step is then simulated, since an FMA onto an
         * infinite sum doesn't stall even with a subnormal factor. */
        double large = x && w ? LARGE_SUM * safe : INFINITY;
        p->count += count_segment(p, t * p->depth + k, p->columns + column * p->depth + k, steps, lanes, large, sums);
        if (!p->scale) continue;
        Rows stalled = 0;
        for (int lane = 0; lane < lanes; lane++) {
            for (int r = 0; results_are_large && r < TILE; r++) results[lane][r] = 1;
            stalled |= stalling_rows(sums[lane], p->scale, results[lane]);
            multiply_add(sums[lane], p->scale, results[lane]);
        }
        p->count += __builtin_popcount(stalled);
        scaling_may_stall = single_tiny(p->scale) || holds_tiny(results, lanes);
    }
}

ALWAYS_INLINE void count_product(Product *p) {
    const Py_ssize_t depth = p->depth, segments = (depth + p->restart - 1) / p->restart;
    const Py_ssize_t tiles = (p->row_count + TILE - 1) / TILE;
    for (Py_ssize_t t = 0; t < tiles; t++) {
        Py_ssize_t count = at_most(p->row_count - t * TILE, TILE);
        pack(p, t, count);
        find_least(p, p->rows + t * TILE * depth, count, p->tile_least + t * segments);
    }
    for (Py_ssize_t column = 0; column < p->column_count; column += p->lanes) {
        find_least(p, p->columns + column * depth, at_most(p->column_count - column, p->lanes), p->panel_least);
        for (Py_ssize_t t = 0; t < tiles; t++) count_block(p, t, column, segments);
    }
}

VARIANTS(count_product, (Product * p), (p))

static bool run(Product *p) {
    size_t depth = p->depth, segments = (p->depth + p->restart - 1) / p->restart;
    size_t tiles = (p->row_count + TILE - 1) / TILE;
    size_t doubles = tiles * (TILE * depth + segments) + segments, sets = (3 * tiles + 1) * depth;
    p->tile = calloc(doubles * sizeof(double) + sets * sizeof(Rows), 1);
    if (!p->tile) return false;
    p->tile_least = p->tile + tiles * TILE * depth;
    p->panel_least = p->tile_least + tiles * segments;
    p->ordinary = (Rows *)(p->tile + doubles);
    p->subnormal = p->ordinary + tiles * depth;
    p->roundness = p->subnormal + tiles * depth;
    p->stalled = p->roundness + tiles * depth;
    int mode = get_flush_mode(), flags = get_fp_flags();
    set_flush_mode(0);
    DISPATCH(count_product)(p);
    set_flush_mode(mode);
    set_fp_flags(flags);
    free(p->tile);
    return true;
}

/* count_fmas(rows, columns, addends, depth, lanes, restart, scale): see counting.py. `addends` may be empty. */
static PyObject *count_fmas(PyObject *self, PyObject *args) {
    Py_buffer rows, columns, addends;
    Product p = {0};
    if (!PyArg_ParseTuple(args, "y*y*y*nind", &rows, &columns, &addends, &p.depth, &p.lanes, &p.restart, &p.scale))
        return NULL;
    bool valid = p.depth > 0 && p.restart > 0 && p.lanes > 0 && p.lanes <= MOST_LANES, counted = false;
    if (valid) {
        p.rows = rows.buf, p.row_count = rows.len / sizeof(float) / p.depth;
        p.columns = columns.buf, p.column_count = columns.len / sizeof(float) / p.depth;
        p.addends = addends.len ? addends.buf : NULL;
        valid = !addends.len || addends.len == p.row_count * p.column_count * (Py_ssize_t)sizeof(float);
    }
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        counted = run(&p);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&columns);
    PyBuffer_Release(&addends);
    if (!valid) return PyErr_Format(PyExc_ValueError, "depth, restart, lanes or the addends' size is out of range");
    return counted ? PyLong_FromLongLong(p.count) : PyErr_NoMemory();
}

/* In the order of `Operation` in counting.py. */
enum { FMA, DIVIDE, ADD, SQRT, SCALEF };

typedef struct {
    int operation;
    const double *a, *b, *c;
    bool *stalls;
    Py_ssize_t count;
} Lanes;

#define APPLY_RULE(format, number)                                                                      \
    const double *restrict a = l->a, *restrict b = l->b, *restrict c = l->c;                            \
    bool *restrict stalls = l->stalls;                                                                  \
    const Py_ssize_t count = l->count;                                                                  \
    const int operation = l->operation;                                                                 \
    if (operation == FMA)                                                                               \
        for (Py_ssize_t i = 0; i < count; i++)                                                          \
            stalls[i] = format##_fma_stalls(number(a[i]), number(b[i]), number(c[i]), 1);               \
    else                                                                                                \
        for (Py_ssize_t i = 0; i < count; i++)                                                          \
            stalls[i] = operation == DIVIDE ? format##_divide_stalls(number(a[i]), number(b[i]), 1)     \
                        : operation == ADD  ? format##_add_stalls(number(a[i]), number(b[i]), 1)        \
                        : operation == SQRT ? format##_sqrt_stalls(number(a[i]))                        \
                                            : format##_scalef_stalls(number(a[i]), number(b[i]), 1);

static Double to_double(double value) {
    union { double value; uint64_t bits; } given = {value};
    return double_from_bits(given.bits);
}

ALWAYS_INLINE void apply_rule_to_singles(const Lanes *l) { APPLY_RULE(single, single) }
static void apply_rule_to_doubles(const Lanes *l) { APPLY_RULE(double, to_double) }

VARIANTS(apply_rule_to_singles, (const Lanes *l), (l))

/* mark_stalls(operation, is_double, a, b, c, stalls): sets stalls[i] if the operation would stall on a[i], b[i] and
 * c[i]. The arrays are always float64. `is_double` says whether the simulated instruction is float64 or float32. */
static PyObject *mark_stalls(PyObject *self, PyObject *args) {
    Py_buffer a, b, c, stalls;
    int operation, is_double;
    if (!PyArg_ParseTuple(args, "ipy*y*y*w*", &operation, &is_double, &a, &b, &c, &stalls)) return NULL;
    bool valid = a.len == stalls.len * (Py_ssize_t)sizeof(double) && b.len == a.len && c.len == a.len;
    if (valid) {
        Lanes lanes = {operation, a.buf, b.buf, c.buf, stalls.buf, stalls.len};
        (is_double ? apply_rule_to_doubles : DISPATCH(apply_rule_to_singles))(&lanes);
    }
    PyBuffer_Release(&a);
    PyBuffer_Release(&b);
    PyBuffer_Release(&c);
    PyBuffer_Release(&stalls);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays differ in length");
}

PyMethodDef count_methods[] = {
    {"count_fmas", count_fmas, METH_VARARGS, NULL},
    {"mark_stalls", mark_stalls, METH_VARARGS, NULL},
    {NULL},
};
