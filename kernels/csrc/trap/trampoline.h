/* Runs a trapped instruction from a trampoline: a copy of the instruction, followed by code that unmasks the denormal
 * and underflow exceptions again and jumps back.
 *
 * An instruction is "trapped" when it has raised SIGFPE for one of those exceptions, and a thread is "armed" when they
 * are unmasked. The signal handler masks them so that the instruction can finish, and the trampoline arms the thread
 * again.
 *
 * Single-stepping would have the same effect, but costs a second signal and a debug exception, which a hypervisor
 * intercepts. A trampoline never changes once it is written, so any thread may run it.
 */
#pragma once

#include <stdatomic.h>
#include <sys/mman.h>

#include "trap/decode.h"
#include "trap/patches.h"

enum { DENORMAL_MASK = 0x100, UNDERFLOW_MASK = 0x800, EXCEPTION_MASKS = DENORMAL_MASK | UNDERFLOW_MASK }; /* in MXCSR */
enum { TRAMPOLINES = 1 << 14, TRAMPOLINE_BYTES = 80, TRAMPOLINE_TRIES = 16 };

/* Machine code that unmasks the exceptions and jumps to the address stored after it. It preserves every register, the
 * flags and the red zone. */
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
static const uint8_t RECORD_MXCSR[] = {SEGMENT_FS, 0x0f, 0xae, 0x1c, 0x25}; /* stmxcsr %fs:offset */
enum { LONGEST_REARM = sizeof RECORD_MXCSR + 4 + sizeof REARM + sizeof(void *) };
_Static_assert(LONGEST_INSTRUCTION + LONGEST_REARM <= TRAMPOLINE_BYTES, "a trampoline must fit");

/* Writes code that arms the thread and jumps to `target`. Returns its size. */
static size_t write_rearm(uint8_t *code, const uint8_t *target) {
    uint8_t *at = code;
    if (stub_settings.mxcsr) at = mempcpy(mempcpy(at, RECORD_MXCSR, sizeof RECORD_MXCSR), &stub_settings.mxcsr, 4);
    return (uint8_t *)mempcpy(mempcpy(at, REARM, sizeof REARM), &target, sizeof target) - code;
}

enum { TRAMPOLINE_FREE, TRAMPOLINE_CLAIMED, TRAMPOLINE_READY };
static uint8_t (*trampolines)[TRAMPOLINE_BYTES];
static atomic_uchar trampoline_states[TRAMPOLINES];

/* Allocates the trampolines. If the system refuses executable memory, every trap is single-stepped instead. */
static void map_trampolines(void) {
    int access = PROT_READ | PROT_WRITE | PROT_EXEC;
    void *memory = mmap(NULL, TRAMPOLINES * TRAMPOLINE_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) trampolines = memory;
}

static bool in_trampoline(uintptr_t address) {
    return trampolines && address - (uintptr_t)trampolines < TRAMPOLINES * TRAMPOLINE_BYTES;
}

/* The original address of the instruction at the start of a trampoline. */
static inline const uint8_t *trampoline_origin(const uint8_t *trampoline) {
    Instruction copy = decode(trampoline);
    uint8_t rearm[LONGEST_REARM];
    const uint8_t *end;
    memcpy(&end, end_of(&copy) + write_rearm(rearm, NULL) - sizeof end, sizeof end);
    return end - (end_of(&copy) - trampoline);
}

/* Writes to `code` a trampoline that will run at `place`. Returns false if the instruction's rip-relative operand is
 * out of reach from there, or if the instruction has been replaced by a jump. */
static bool write_trampoline(uint8_t code[TRAMPOLINE_BYTES], const uint8_t *place, const uint8_t *start,
                             const Instruction *i) {
    const uint8_t *end = end_of(i);
    memcpy(code, start, end - start);
    if (code[0] == 0xeb || code[0] == 0xe9) return false; /* another thread has just patched it with a jump */
    write_rearm(code + (end - start), end);
    if (!is_rip_relative(i)) return true;
    int32_t displacement;
    memcpy(&displacement, i->modrm + 1, 4);
    bool reaches = !__builtin_add_overflow(displacement, (intptr_t)start - (intptr_t)place, &displacement);
    memcpy(code + (i->modrm + 1 - start), &displacement, 4);
    return reaches;
}

/* Finds or makes the trampoline for an instruction, or returns NULL if it can't have one. The bytes are compared each
 * time, since a JIT compiler may put new code at an old address. */
static const uint8_t *trampoline_for(const uint8_t *start, const Instruction *i) {
    if (!trampolines || !i->map || in_trampoline((uintptr_t)start)) return NULL;
    for (unsigned try = 0; try < TRAMPOLINE_TRIES; try++) {
        unsigned slot = (((uintptr_t)start * 0x9e3779b97f4a7c15 >> 32) + try) % TRAMPOLINES;
        uint8_t code[TRAMPOLINE_BYTES] = {0}, state = TRAMPOLINE_FREE;
        if (!write_trampoline(code, trampolines[slot], start, i)) break;
        if (atomic_compare_exchange_strong(&trampoline_states[slot], &state, TRAMPOLINE_CLAIMED)) {
            memcpy(trampolines[slot], code, TRAMPOLINE_BYTES);
            trampoline_states[slot] = state = TRAMPOLINE_READY;
        }
        if (state == TRAMPOLINE_READY && !memcmp(trampolines[slot], code, TRAMPOLINE_BYTES)) return trampolines[slot];
    }
    return NULL;
}
