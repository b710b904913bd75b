/* What an SSE, AVX or AVX-512 instruction does, and whether it left a subnormal in its destination. */
#pragma once

#include <cpuid.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* MULTIPLY is also FMA, divide and square root. ADD is the other arithmetic. Compares and conversions are 0. */
enum { MULTIPLY = 1, ADD = 2 };

typedef struct {
    int kind, destination, bytes;
    bool is_double;
} Instruction;

/* The fields that the four encodings share. */
typedef struct {
    int map, opcode, prefix, destination, bytes;
    bool wide;
} Encoding;

enum { PREFIX_NONE, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { MAP_0F = 1, MAP_0F38 = 2 };

static int register_field(uint8_t modrm) { return modrm >> 3 & 7; }

static Encoding read_evex(const uint8_t *b) {
    int high = (b[1] & 0x80 ? 0 : 8) | (b[1] & 0x10 ? 0 : 16);
    bool rounds = b[3] & 0x10 && b[5] >> 6 == 3; /* the length bits then hold a rounding mode */
    int bytes = rounds ? 64 : 16 << (b[3] >> 5 & 3);
    return (Encoding){b[1] & 7, b[4], b[2] & 3, register_field(b[5]) | high, bytes, b[2] & 0x80};
}

static Encoding read_vex3(const uint8_t *b) {
    int destination = register_field(b[4]) | (b[1] & 0x80 ? 0 : 8);
    return (Encoding){b[1] & 31, b[3], b[2] & 3, destination, b[2] & 4 ? 32 : 16, b[2] & 0x80};
}

static Encoding read_vex2(const uint8_t *b) {
    int destination = register_field(b[3]) | (b[1] & 0x80 ? 0 : 8);
    return (Encoding){MAP_0F, b[2], b[1] & 3, destination, b[1] & 4 ? 32 : 16, false};
}

static Encoding read_encoding(const uint8_t *b) {
    int prefix = PREFIX_NONE, high = 0;
    for (; *b != 0x0f; b++) {
        if (*b == 0x62) return read_evex(b);
        if (*b == 0xc4) return read_vex3(b);
        if (*b == 0xc5) return read_vex2(b);
        if (*b == 0x66 && !prefix) prefix = PREFIX_66;
        if (*b == 0xf3) prefix = PREFIX_F3;
        if (*b == 0xf2) prefix = PREFIX_F2;
        if ((*b & 0xf4) == 0x44) high = 8; /* REX.R */
    }
    return (Encoding){MAP_0F, b[1], prefix, register_field(b[2]) | high, 16, false};
}

static int kind_in_map_0f(int opcode) {
    switch (opcode) {
    case 0x51: case 0x59: case 0x5e: /* sqrt, mul, div */
        return MULTIPLY;
    case 0x58: case 0x5c: case 0x7c: case 0x7d: case 0xd0: /* add, sub, hadd, hsub, addsub */
        return ADD;
    default:
        return 0;
    }
}

static Instruction decode(const uint8_t *code) {
    Encoding e = read_encoding(code);
    int kind = 0;
    bool scalar = false, is_double = e.wide;
    if (e.map == MAP_0F) {
        bool horizontal = e.opcode >= 0x7c; /* F2 marks their packed float32 form */
        kind = kind_in_map_0f(e.opcode);
        scalar = !horizontal && e.prefix >= PREFIX_F3;
        is_double = e.prefix == PREFIX_66 || (scalar && e.prefix == PREFIX_F2);
    } else if (e.map == MAP_0F38 && e.opcode >= 0x96 && e.opcode <= 0xbf) {
        kind = MULTIPLY;
        scalar = e.opcode & 1 && (e.opcode & 15) >= 9;
    } else if (e.map == MAP_0F38 && (e.opcode == 0x2c || e.opcode == 0x2d)) { /* scalef */
        kind = ADD;
        scalar = e.opcode & 1;
    }
    return (Instruction){kind, e.destination, scalar ? (is_double ? 8 : 4) : e.bytes, is_double};
}

/* Where the XSAVE area keeps each part of the vector registers. */
static unsigned xmm_at = 160, ymm_high_at, zmm_high_at, zmm16_at;

static unsigned xsave_offset(int component) {
    unsigned size, offset, c, d;
    return __get_cpuid_count(13, component, &size, &offset, &c, &d) ? offset : 0;
}

static void read_xsave_layout(void) {
    ymm_high_at = xsave_offset(2), zmm_high_at = xsave_offset(6), zmm16_at = xsave_offset(7);
}

static bool wrote_a_subnormal(const uint8_t *xsave, Instruction i) {
    union { uint8_t bytes[64]; uint32_t singles[16]; uint64_t doubles[8]; } value;
    if (i.destination >= 16) {
        memcpy(value.bytes, xsave + zmm16_at + 64 * (i.destination - 16), 64);
    } else {
        memcpy(value.bytes, xsave + xmm_at + 16 * i.destination, 16);
        if (i.bytes > 16) memcpy(value.bytes + 16, xsave + ymm_high_at + 16 * i.destination, 16);
        if (i.bytes > 32) memcpy(value.bytes + 32, xsave + zmm_high_at + 32 * i.destination, 32);
    }
    for (int lane = 0; lane < i.bytes / (i.is_double ? 8 : 4); lane++) {
        uint64_t magnitude = i.is_double ? value.doubles[lane] & INT64_MAX : value.singles[lane] & INT32_MAX;
        if (magnitude && magnitude >> (i.is_double ? 52 : 23) == 0) return true;
    }
    return false;
}
