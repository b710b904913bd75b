/* Decodes an SSE, AVX or AVX-512 instruction, and reads its operands from the registers that a signal has saved. */
#pragma once

#include <cpuid.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { PREFIX_NONE, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { MAP_0F = 1, MAP_0F38 = 2, MAP_0F3A = 3 };
enum { SEGMENT_FS = 0x64, SEGMENT_GS = 0x65, SHORT_ADDRESS = 0x67, EVEX_PREFIX = 0x62, LONGEST_INSTRUCTION = 15 };
static const bool IS_LEGACY_PREFIX[256] = {[0x26] = 1, [0x2e] = 1, [0x36] = 1, [0x3e] = 1, [0x64 ... 0x67] = 1,
                                           [0xf0] = 1, [0xf2] = 1, [0xf3] = 1};

typedef struct {
    /* `map` is the opcode map (MAP_...), or 0 for an encoding that isn't known here, such as XOP or APX. */
    int map, opcode, prefix, segment;
    /* SSE has no VEX.vvvv field, so there `second` equals `first`. */
    int first, second, third;  /* the register numbers in ModRM.reg, VEX.vvvv and (unless it is memory) ModRM.rm */
    int base_high, index_high; /* 8 if the base or index register is one of r8 to r15, and otherwise 0 */
    int bytes, mask;           /* the vectors' width, and the number of the AVX-512 mask register (0 for none) */
    bool evex, w, broadcast, embedded_rounding, short_address;
    const uint8_t *modrm;
} Instruction;

static bool reads_memory(const Instruction *i) { return *i->modrm >> 6 != 3; }
static bool is_rip_relative(const Instruction *i) { return (*i->modrm & 0xc7) == 5; }

/* Decodes the second and third bytes of a VEX or EVEX prefix, which have the same layout in both. They store register
 * numbers with the bits inverted. */
static void read_vex_bytes(Instruction *i, uint8_t registers, uint8_t rest) {
    i->first = ~registers >> 4 & 8, i->index_high = ~registers >> 3 & 8;
    i->third = i->base_high = ~registers >> 2 & 8;
    i->map = registers & 7;
    i->w = rest & 0x80, i->second = ~rest >> 3 & 15, i->bytes = rest & 4 ? 32 : 16, i->prefix = rest & 3;
}

static Instruction decode(const uint8_t *b) {
    Instruction i = {.bytes = 16};
    int rex = 0;
    for (; *b != 0x0f && *b != EVEX_PREFIX && *b != 0xc4 && *b != 0xc5; b++) {
        if (*b == 0x66 && !i.prefix) i.prefix = PREFIX_66;
        if (*b == 0xf3) i.prefix = PREFIX_F3;
        if (*b == 0xf2) i.prefix = PREFIX_F2;
        if (*b == SEGMENT_FS || *b == SEGMENT_GS) i.segment = *b;
        if (*b == SHORT_ADDRESS) i.short_address = true;
        rex = *b >> 4 == 4 ? *b : 0;
        if (!rex && !IS_LEGACY_PREFIX[*b]) return i;
    }
    if (*b == EVEX_PREFIX) {
        read_vex_bytes(&i, b[1], b[2]);
        i.evex = true, i.modrm = b + 5, i.mask = b[3] & 7;
        i.first |= ~b[1] & 16, i.second |= ~b[3] << 1 & 16, i.third |= i.index_high << 1;
        i.broadcast = b[3] & 0x10 && reads_memory(&i);
        /* With register operands, the broadcast bit selects a rounding mode instead, and the vectors are 64 bytes
         * wide. */
        i.embedded_rounding = b[3] & 0x10 && !i.broadcast;
        i.bytes = i.embedded_rounding ? 64 : 16 << (b[3] >> 5 & 3);
        if (b[1] & 8 || !(b[2] & 4)) i.map = 0;
    } else if (*b == 0xc4) {
        read_vex_bytes(&i, b[1], b[2]);
        i.modrm = b + 4;
    } else if (*b == 0xc5) {
        read_vex_bytes(&i, (b[1] & 0x80) | 0x60 | MAP_0F, b[1] & 0x7f);
        i.modrm = b + 3;
    } else {
        i.map = b[1] == 0x38 ? MAP_0F38 : b[1] == 0x3a ? MAP_0F3A : MAP_0F;
        i.modrm = b + (i.map == MAP_0F ? 2 : 3);
        i.first = rex << 1 & 8, i.index_high = rex << 2 & 8, i.third = i.base_high = rex << 3 & 8;
        i.second = i.first | (*i.modrm >> 3 & 7);
    }
    i.opcode = i.modrm[-1];
    i.first |= *i.modrm >> 3 & 7, i.third |= *i.modrm & 7;
    return i;
}

/* The address just after the instruction. This is right only for floating-point instructions that can raise an
 * exception. Among those, only compares and the opcodes of map 0F3A end in an immediate byte. */
static inline const uint8_t *end_of(const Instruction *i) {
    int mod = *i->modrm >> 6;
    bool indexed = reads_memory(i) && (*i->modrm & 7) == 4;
    bool has_base = mod || (i->modrm[indexed] & 7) != 5;
    bool immediate = i->map == MAP_0F3A || (i->map == MAP_0F && i->opcode == 0xc2);
    return i->modrm + 1 + indexed + (mod == 1 ? 1 : mod == 2 || !has_base ? 4 : 0) + immediate;
}

/* The address of the memory operand. `size` is the operand's size in bytes, by which EVEX scales an 8-bit
 * displacement. */
static const uint8_t *memory_operand(const Instruction *i, const greg_t *registers, int size) {
    static const int order[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const uint8_t *next = i->modrm + 1;
    int mod = *i->modrm >> 6, base = *i->modrm & 7;
    uintptr_t at = 0;
    if (base == 4) {
        int index = (*next >> 3 & 7) | i->index_high;
        if (index != 4) at = (uintptr_t)registers[order[index]] << (*next >> 6);
        base = *next++ & 7;
    }
    bool has_base = mod || base != 5;
    if (has_base) at += registers[order[base | i->base_high]];
    if (mod == 1) at += (int8_t)*next * (i->evex ? size : 1);
    if (mod == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, next, 4);
        at += displacement + (is_rip_relative(i) ? (uintptr_t)end_of(i) : 0);
    }
    if (i->short_address) at = (uint32_t)at;
    if (i->segment == SEGMENT_FS) { /* a thread-local variable; the segment's first word is its own address */
        uintptr_t start;
        __asm__("mov %%fs:0, %0" : "=r"(start));
        at += start;
    }
    return (const uint8_t *)at;
}

/* The XSAVE area is where the kernel saves the vector registers during a signal. These number its components. */
enum { XMM = 1, YMM_HIGH = 2, MASKS = 5, ZMM_HIGH = 6, ZMM_16_UP = 7, COMPONENTS };
enum { XSAVE_MAGIC_AT = 464, XSAVE_MAGIC = 0x46505853, IN_USE_AT = 512 };
static unsigned component_at[COMPONENTS] = {[XMM] = 160};

static inline void read_xsave_layout(void) {
    unsigned size, offset, c, d;
    for (int component = YMM_HIGH; component < COMPONENTS; component++)
        if (__get_cpuid_count(13, component, &size, &offset, &c, &d)) component_at[component] = offset;
}

/* Reads the part of register `index` that lies in one component of the XSAVE area. If a component is all zeros, the CPU
 * may only mark it so and leave stale bytes in its place, so the mark is tested first. */
static void read_component(void *to, const uint8_t *xsave, int component, int index, int size) {
    uint32_t magic;
    memcpy(&magic, xsave + XSAVE_MAGIC_AT, 4);
    bool written = magic == XSAVE_MAGIC ? xsave[IN_USE_AT] >> component & 1 : component == XMM;
    if (written) memcpy(to, xsave + component_at[component] + index * size, size);
    else memset(to, 0, size);
}

static void read_vector(uint8_t to[64], const uint8_t *xsave, int number, int bytes) {
    if (number >= 16) {
        read_component(to, xsave, ZMM_16_UP, number - 16, 64);
        return;
    }
    read_component(to, xsave, XMM, number, 16);
    if (bytes > 16) read_component(to + 16, xsave, YMM_HIGH, number, 16);
    if (bytes > 32) read_component(to + 32, xsave, ZMM_HIGH, number, 32);
}

static uint64_t active_lanes(const Instruction *i, const uint8_t *xsave) {
    uint64_t active = -1;
    if (i->mask) read_component(&active, xsave, MASKS, i->mask, 8);
    return active;
}
