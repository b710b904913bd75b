/* Runs a trapped instruction from a copy, which unmasks the exceptions again and jumps back.
 *
 * A single step does the same with a second signal and a debug exception, which a hypervisor intercepts.
 * A copy is never changed once it is made, so any thread may run it.
 */
#pragma once

#include <stdatomic.h>
#include <sys/mman.h>

#include "trap_decode.h"

enum { EXCEPTION_MASKS = 0x900, DETOURS = 1 << 14, DETOUR_BYTES = 64, DETOUR_TRIES = 16, LONGEST_INSTRUCTION = 15 };

/* It keeps every register, the flags and the red zone. The address to go back to follows it. */
static const uint8_t REARM[] = {
    0x48, 0x8d, 0xa4, 0x24, 0x78, 0xff, 0xff, 0xff, /* lea -136(%rsp), %rsp */
    0x9c,                                           /* pushf */
    0x0f, 0xae, 0x5c, 0x24, 0x08,                   /* stmxcsr 8(%rsp) */
    0x80, 0x64, 0x24, 0x09, 0xff & ~(EXCEPTION_MASKS >> 8), /* andb $~masks, 9(%rsp) */
    0x0f, 0xae, 0x54, 0x24, 0x08,                   /* ldmxcsr 8(%rsp) */
    0x9d,                                           /* popf */
    0x48, 0x8d, 0xa4, 0x24, 0x88, 0x00, 0x00, 0x00, /* lea 136(%rsp), %rsp */
    0xff, 0x25, 0x00, 0x00, 0x00, 0x00,             /* jmp *0(%rip) */
};
_Static_assert(LONGEST_INSTRUCTION + sizeof REARM + sizeof(void *) <= DETOUR_BYTES, "a detour must fit");

enum { DETOUR_FREE, DETOUR_CLAIMED, DETOUR_READY };
static uint8_t (*detours)[DETOUR_BYTES];
static atomic_uchar detour_states[DETOURS];

/* A system may refuse executable memory. Every trap is then single-stepped. */
static void map_detours(void) {
    int access = PROT_READ | PROT_WRITE | PROT_EXEC;
    void *memory = mmap(NULL, DETOURS * DETOUR_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) detours = memory;
}

static bool in_a_detour(uintptr_t address) { return detours && address - (uintptr_t)detours < DETOURS * DETOUR_BYTES; }

/* False where the instruction's memory operand is out of reach from `place`. */
static bool write_detour(uint8_t code[DETOUR_BYTES], const uint8_t *place, const uint8_t *start, const Instruction *i) {
    const uint8_t *end = end_of(i);
    memcpy(code, start, end - start);
    memcpy(code + (end - start), REARM, sizeof REARM);
    memcpy(code + (end - start) + sizeof REARM, &end, sizeof end);
    if (!is_rip_relative(i)) return true;
    int32_t displacement;
    memcpy(&displacement, i->modrm + 1, 4);
    bool reaches = !__builtin_add_overflow(displacement, (intptr_t)start - (intptr_t)place, &displacement);
    memcpy(code + (i->modrm + 1 - start), &displacement, 4);
    return reaches;
}

/* NULL where there is none. The bytes are compared each time, since a JIT compiler reuses its addresses. */
static const uint8_t *detour_for(const uint8_t *start, const Instruction *i) {
    if (!detours || !i->map || in_a_detour((uintptr_t)start)) return NULL;
    for (unsigned try = 0; try < DETOUR_TRIES; try++) {
        unsigned slot = (((uintptr_t)start * 0x9e3779b97f4a7c15 >> 32) + try) % DETOURS;
        uint8_t code[DETOUR_BYTES] = {0}, state = DETOUR_FREE;
        if (!write_detour(code, detours[slot], start, i)) break;
        if (atomic_compare_exchange_strong(&detour_states[slot], &state, DETOUR_CLAIMED)) {
            memcpy(detours[slot], code, DETOUR_BYTES);
            detour_states[slot] = state = DETOUR_READY;
        }
        if (state == DETOUR_READY && !memcmp(detours[slot], code, DETOUR_BYTES)) return detours[slot];
    }
    return NULL;
}
