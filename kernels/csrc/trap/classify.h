/* Decides whether a trapped instruction would stall (take an Intel core's slow path on a subnormal), by applying
 * stall_rule.h to each lane of its operands. A trapped instruction is one that has raised SIGFPE for a subnormal
 * operand or an underflow, so its operands are in the registers that the signal saved. */
#pragma once

#include "stall_rule.h"
#include "trap/decode.h"

/* STALLS: the instruction would stall. FREE_SUBNORMAL: it would not, although it is a multiply, FMA, divide or square
 * root that reads a subnormal, or any arithmetic that writes one. HARMLESS: anything else that traps, such as a
 * compare, a conversion, an underflow far below the subnormal range, or an add that reads a subnormal and gives a
 * normal result. */
typedef enum { HARMLESS, FREE_SUBNORMAL, STALLS } Outcome;

typedef struct {
    Outcome outcome;
    int bytes;  /* the width of the instruction's vectors, or of its scalar */
    int halves; /* how many halves of the vector (0 to 2) hold a lane that stalls */
} Event;

/* For DOT (dpps, dppd), only the multiplies are examined. PAIRWISE (hadd, hsub) and ALTERNATING (addsub) have not been
 * timed on Intel, so they never count as stalls. */
typedef enum { OTHER, FMA, MULTIPLY, DIVIDE, ROOT, ADD, SCALE, DOT, PAIRWISE, ALTERNATING } Operation;

enum { MXCSR_DAZ = 0x40, MXCSR_FTZ = 0x8000 };

#define DEFINE_LANE_OUTCOME(name, Number, Real, magnitude, LEAST_NORMAL, DIGITS)                            \
    static Outcome name##_outcome(Operation operation, const uint64_t bits[3], int no_ftz) {                \
        Number a = name##_from_bits(bits[0]), b = name##_from_bits(bits[1]), c = name##_from_bits(bits[2]); \
        int stalls, reads = name##_tiny(a.value) | name##_tiny(b.value) | name##_tiny(c.value);             \
        Real result = 0;                                                                                    \
        if (operation == FMA || operation == MULTIPLY || operation == DOT) {                                \
            stalls = name##_fma_stalls(a, b, c, no_ftz), result = a.value * b.value + c.value;              \
        } else if (operation == DIVIDE) {                                                                   \
            stalls = name##_divide_stalls(a, b, no_ftz), result = a.value / b.value;                        \
        } else if (operation == ROOT) {                                                                     \
            stalls = name##_sqrt_stalls(a);                                                                 \
        } else if (operation == SCALE) {                                                                    \
            stalls = name##_scalef_stalls(a, b, no_ftz), reads = 0;                                         \
        } else {                                                                                            \
            stalls = operation == ADD && name##_add_stalls(a, b, no_ftz), reads = 0;                        \
            result = a.value + b.value;                                                                     \
        }                                                                                                   \
        int writes = no_ftz && name##_tiny(result) && magnitude(result) > LEAST_NORMAL / (1ull << DIGITS);  \
        return stalls ? STALLS : reads || writes ? FREE_SUBNORMAL : HARMLESS;                               \
    }

DEFINE_LANE_OUTCOME(single, Single, double, fabs, SINGLE_LEAST_NORMAL, 24)
DEFINE_LANE_OUTCOME(double, Double, long double, fabsl, DOUBLE_LEAST_NORMAL, 53)

static inline bool converts_precision(const Instruction *i) { return i->map == MAP_0F && i->opcode == 0x5a; }
static bool is_rsqrt14(const Instruction *i) { return i->evex && i->map == MAP_0F38 && (i->opcode | 1) == 0x4f; }

static Operation operation_of(const Instruction *i) {
    /* An operand in the GS segment is hard to locate, and Linux programs don't use that segment. */
    if (i->segment == SEGMENT_GS) return OTHER;
    if (is_rsqrt14(i)) return ROOT;
    if (i->map == MAP_0F3A) return !i->evex && (i->opcode | 1) == 0x41 ? DOT : OTHER;
    if (i->map == MAP_0F38) {
        if (i->opcode >= 0x96 && i->opcode <= 0xbf && (i->opcode & 15) >= 6) return FMA;
        return i->evex && (i->opcode | 1) == 0x2d ? SCALE : OTHER;
    }
    switch (i->map == MAP_0F ? i->opcode : 0) {
    case 0x51: return ROOT;
    case 0x58: case 0x5c: return ADD;
    case 0x59: return MULTIPLY;
    case 0x5e: return DIVIDE;
    case 0x7c: case 0x7d: return PAIRWISE;
    case 0xd0: return ALTERNATING;
    default: return OTHER;
    }
}

/* Whether the instruction is of a kind that can count as a stall. That includes conversions between float32 and
 * float64, which classify_trap in handler.h counts in MKL. */
static inline bool may_stall(const Instruction *i) { return operation_of(i) != OTHER || converts_precision(i); }

/* Whether the instruction is "silent": it can stall, but never raises an exception and so never traps. */
static inline bool is_silent(const Instruction *i) {
    return (i->embedded_rounding || is_rsqrt14(i)) && operation_of(i) != OTHER;
}

typedef struct {
    int size, lanes;
    uint64_t active;
    uint8_t vectors[3][64]; /* the operands `first`, `second` and `third` of the Instruction */
} Operands;

static void read_operands(Operands *o, const Instruction *i, Operation operation, const mcontext_t *context) {
    const uint8_t *xsave = (const uint8_t *)context->fpregs;
    bool scalar, is_double;
    if (i->map == MAP_0F38) scalar = i->opcode & 1 && (i->opcode & 15) >= 9, is_double = i->w;
    else if (operation == DOT) scalar = false, is_double = i->opcode & 1;
    else if (operation >= PAIRWISE) scalar = false, is_double = i->prefix == PREFIX_66;
    else scalar = i->prefix >= PREFIX_F3, is_double = i->prefix & 1;
    o->size = is_double ? 8 : 4, o->lanes = scalar ? 1 : i->bytes / o->size, o->active = active_lanes(i, xsave);
    /* In a dot product, the high four bits of the immediate select the lanes to multiply, in each 16 bytes alike. */
    if (operation == DOT) o->active = (end_of(i)[-1] >> 4) * 0x11;
    int bytes = o->size * o->lanes;
    read_vector(o->vectors[0], xsave, i->first, bytes);
    read_vector(o->vectors[1], xsave, i->second, bytes);
    if (!reads_memory(i)) {
        read_vector(o->vectors[2], xsave, i->third, bytes);
        return;
    }
    const uint8_t *memory = memory_operand(i, context->gregs, i->broadcast ? o->size : bytes);
    /* A lane that is masked off may lie in a page that isn't mapped. */
    for (int lane = 0; lane < o->lanes; lane++)
        if (o->active >> lane & 1)
            memcpy(o->vectors[2] + lane * o->size, memory + (i->broadcast ? 0 : lane * o->size), o->size);
}

static uint64_t element(const Operands *o, int vector, int lane) {
    const uint8_t *at = o->vectors[vector] + lane * o->size;
    uint64_t wide;
    uint32_t narrow;
    return o->size == 8 ? (memcpy(&wide, at, 8), wide) : (memcpy(&narrow, at, 4), narrow);
}

/* Puts one lane's operands in the order, and with the signs, of the stall rule: a × b + c, a ÷ b, a + b or sqrt(a). */
static void arrange(uint64_t abc[3], const Operands *o, int opcode, Operation operation, int lane) {
    uint64_t sign = 1ull << (8 * o->size - 1);
    uint64_t x = element(o, 0, lane), y = element(o, 1, lane), z = element(o, 2, lane);
    abc[0] = y, abc[1] = z, abc[2] = 0;
    if (operation == FMA) {
        /* `form` 9, 10 and 11 are the operand orders 132, 213 and 231. `variant` says which terms are negated. */
        int form = opcode >> 4, variant = opcode & 15;
        abc[0] = form == 11 ? y : x, abc[1] = form == 10 ? y : z, abc[2] = form == 9 ? y : form == 10 ? z : x;
        if (variant >= 12) abc[0] ^= sign;
        if (variant < 8 ? (variant + lane) % 2 == 0 : variant & 2) abc[2] ^= sign;
    } else if (operation == ROOT) {
        abc[0] = z, abc[1] = 0;
    } else if (operation == PAIRWISE) {
        /* In each 16 bytes of the result, the low half comes from pairs of vectors[1], and the high half from pairs of
         * vectors[2]. */
        int pairs = 8 / o->size, within = lane % (2 * pairs), from = lane - within + within % pairs * 2;
        abc[0] = element(o, 1 + within / pairs, from), abc[1] = element(o, 1 + within / pairs, from + 1);
    }
    if (opcode == 0x5c || opcode == 0x7d || (operation == ALTERNATING && lane % 2 == 0)) abc[1] ^= sign;
}

static Event classify(const Instruction *i, const mcontext_t *context) {
    Operation operation = operation_of(i);
    if (operation == OTHER) return (Event){HARMLESS};
    Operands o;
    read_operands(&o, i, operation, context);
    unsigned mode = context->fpregs->mxcsr;
    uint64_t exponent = o.size == 8 ? 0x7ffull << 52 : 0xffu << 23;
    Event event = {HARMLESS, o.size * o.lanes};
    for (int lane = 0; lane < o.lanes; lane++) {
        if (!(o.active >> lane & 1)) continue;
        uint64_t abc[3];
        arrange(abc, &o, i->opcode, operation, lane);
        for (int k = 0; k < 3; k++)
            if (mode & MXCSR_DAZ && !(abc[k] & exponent)) abc[k] = 0;
        Outcome outcome = (o.size == 8 ? double_outcome : single_outcome)(operation, abc, !(mode & MXCSR_FTZ));
        if (outcome > event.outcome) event.outcome = outcome;
        if (outcome == STALLS) event.halves++, lane |= (o.lanes - 1) / 2; /* skip to the next half of the vector */
    }
    return event;
}
