/* Decodes the length and the control flow of any x86-64 instruction, in order to copy it to another address. */
#pragma once

#include "trap/classify.h"

/* Where control goes after an instruction. A PLAIN one goes on to the next, and a BRANCH is a conditional jump. An
 * IN_PLACE one must run at its own address and can't be copied. Examples are system calls, far jumps, loads
 * and stores of the FP mode (MXCSR), and unknown instructions. */
typedef enum { IN_PLACE, PLAIN, BRANCH, JUMP, CALL, RETURN, JUMP_INDIRECT, CALL_INDIRECT } Flow;

enum { IF_RCX_IS_ZERO = 16 }; /* the `condition` of jrcxz; 0 to 15 are x86's codes for testing the flags */

typedef struct {
    Flow flow;
    const uint8_t *modrm, *end, *target; /* `end` is NULL if the instruction is unknown */
    int rex, condition, segment, second; /* `second` is the vvvv register, if there is a VEX or EVEX prefix */
    /* `may_stall`: subnormals can slow it. `silent`: they can, and it raises no exception. `loads_mode`: ldmxcsr. */
    bool rip_relative, may_stall, silent, loads_mode;
} InstructionInfo;

/* These tables have one letter for each opcode, which says what follows the opcode or what the instruction does:
 *
 *   .        nothing follows
 *   m        a ModRM byte follows
 *   b z v    an immediate follows, of 8 bits (b), up to 32 bits (z) or up to 64 bits (v)
 *   M Z      a ModRM byte follows, and then an immediate as for b (M) or for z (Z)
 *   j J      a short (j) or near (J) conditional branch
 *   e E      a short (e) or near (E) jump
 *   c r k    a call (c), a return (r) or jrcxz (k)
 *   g f s    a group of instructions that the ModRM byte tells apart
 *   p P      IN_PLACE, followed by nothing (p) or by a ModRM byte (P)
 *   1 2 3 8  IN_PLACE, followed by that many bytes
 *   x        unknown
 */
static const char ONE_BYTE[] = "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx" "mmmmbzxxmmmmbzxx"
                               "xxxxxxxxxxxxxxxx" "................" "xxxmxxxxzZbMxxxx" "jjjjjjjjjjjjjjjj"
                               "MZxMmmmmmmmmmmPP" "..........x..p.." "8888....bz......" "bbbbbbbbvvvvvvvv"
                               "MM2rxxMZ3.xxp1xx" "mmmmxxx.mmmmmmmm" "111kxxxxcExexxxx" "xxxxp.gg..xx..mf";
static const char AFTER_0F[] = "xPxxxpxxxxxpxmxx" "mmmmmmmmmmmmmmmm" "xxxxxxxxmmmmmmmm" "x.xxxxxxxxxxxxxx"
                               "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm.xxmmmmmm"
                               "JJJJJJJJJJJJJJJJ" "mmmmmmmmmmmmmmmm" "xx.mMmxxxxxmMmsm" "mmmmmmmmmxMmmmmm"
                               "mmMmMMMx........" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmx";
_Static_assert(sizeof ONE_BYTE == 257 && sizeof AFTER_0F == 257, "a letter for each opcode");

static const uint8_t *past_modrm(const uint8_t *modrm) { return end_of(&(Instruction){.modrm = modrm}); }

static InstructionInfo inspect_instruction(const uint8_t *code) {
    InstructionInfo s = {.flow = PLAIN, .second = -1};
    bool narrow = false, short_address = false;
    const uint8_t *at = code;
    for (; *at >> 4 == 4 || IS_LEGACY_PREFIX[*at]; at++) {
        s.rex = *at >> 4 == 4 ? *at : 0;
        narrow |= *at == 0x66, short_address |= *at == SHORT_ADDRESS;
        if (*at == SEGMENT_FS || *at == SEGMENT_GS) s.segment = *at;
    }
    int opcode = *at, form = ONE_BYTE[opcode], word = narrow && !(s.rex & 8) ? 2 : 4;
    bool high_base = s.rex & 1, escaped = opcode == 0x0f || opcode == 0x62 || opcode == 0xc4 || opcode == 0xc5;
    if (escaped) {
        Instruction i = decode(code);
        form = i.map == MAP_0F ? AFTER_0F[i.opcode] : i.map == MAP_0F38 ? 'm' : i.map == MAP_0F3A ? 'M' : 'x';
        if (i.evex && i.map && form == 'x') form = 'P';
        /* Group `s` (0F AE) has ldmxcsr, xsave and the memory fences. Only the fences can be copied. */
        s.loads_mode = form == 's' && reads_memory(&i) && !i.prefix && (*i.modrm >> 3 & 7) == 2;
        if (form == 's') form = reads_memory(&i) || i.prefix ? 'P' : 'm';
        s.may_stall = may_stall(&i), s.silent = is_silent(&i), s.second = i.second;
        at = i.modrm, opcode = i.opcode, high_base = i.base_high;
    } else {
        at++;
    }
    if (form == 'x' || (form == '8' && short_address)) return (InstructionInfo){IN_PLACE};
    bool in_place = form == 'p' || form == 'P' || (form >= '1' && form <= '8') || (form == 'k' && short_address);
    if (form == 'm' || form == 'M' || form == 'Z' || form == 'g' || form == 'f' || form == 'P') {
        int group = *at >> 3 & 7;
        s.modrm = at, s.rip_relative = (*at & 0xc7) == 5, at = past_modrm(at);
        if (form == 'g' && group < 2) form = opcode & 1 ? 'Z' : 'M';
        if (form == 'f') s.flow = group == 2 ? CALL_INDIRECT : group == 4 ? JUMP_INDIRECT : PLAIN;
        bool far = form == 'f' && (group == 3 || group == 5 || narrow || short_address) && group > 1;
        bool transaction = !escaped && (opcode | 1) == 0xc7 && group;
        in_place |= far || transaction || (s.rip_relative && (high_base || short_address));
    }
    int32_t distance = 0;
    switch (form) {
    case 'b': case 'M': at += 1; break;
    case 'z': case 'Z': at += word; break;
    case 'v': at += s.rex & 8 ? 8 : word; break;
    case '1': case '2': case '3': case '8': at += form - '0'; break;
    case 'j': case 'k': case 'e': distance = (int8_t)*at++; break;
    case 'J': case 'E': case 'c': memcpy(&distance, at, 4), at += 4; break;
    }
    switch (form) {
    case 'j': case 'J': s.flow = BRANCH, s.condition = opcode & 15; break;
    case 'k': s.flow = BRANCH, s.condition = IF_RCX_IS_ZERO; break;
    case 'e': case 'E': s.flow = JUMP; break;
    case 'c': s.flow = CALL; break;
    case 'r': s.flow = RETURN; break;
    }
    if (in_place) s.flow = IN_PLACE;
    s.end = at, s.target = at + distance;
    return s;
}
