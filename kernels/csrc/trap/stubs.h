/* Generates the x86-64 code of "stubs", which patched libraries jump to so that their slow subnormal arithmetic raises
 * SIGFPE (see patches.h).
 *
 * A thread is "armed" when its denormal and underflow exceptions are unmasked. A stub arms the thread again after an
 * ldmxcsr. Before a "silent" instruction, which never raises an exception, it runs a "check": the same operation in a
 * form that does, whose result is discarded.
 *
 * A stub preserves the registers, the flags and the red zone, which is the 128 bytes under the stack pointer.
 */
#pragma once

#include "trap/search.h"
#include "trap/trampoline.h"

/* The buffer that code is written to, and the bytes written so far. If `memory` is NULL, the code is only measured. */
typedef struct {
    uint8_t *memory;
    size_t size;
} Writer;

/* An instruction that does nothing, and comes just before each check so that a signal handler can recognise it. */
static const uint8_t CHECK_MARK[] = {0x0f, 0x1f, 0x84, 0x00, 'l', 'l', 'a', 'g'};

static void emit(Writer *w, const void *bytes, size_t size) {
    if (w->memory) memcpy(w->memory + w->size, bytes, size);
    w->size += size;
}
#define EMIT(w, ...) emit(w, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))
static void emit_int(Writer *w, int32_t value) { emit(w, &value, 4); }
static uintptr_t position(const Writer *w) { return (uintptr_t)w->memory + w->size; }
static void emit_jump(Writer *w, const uint8_t *to) { EMIT(w, 0xe9), emit_int(w, (uintptr_t)to - (position(w) + 4)); }
static void emit_stack_move(Writer *w, int bytes) { EMIT(w, 0x48, 0x8d, 0xa4, 0x24), emit_int(w, bytes); } /* lea */

/* Writes a short conditional jump forwards. Call end_skip with the result at the place where the jump should land. */
static size_t begin_skip(Writer *w, uint8_t opcode) { return EMIT(w, opcode, 0), w->size; }
static void end_skip(Writer *w, size_t skip) {
    if (w->memory) w->memory[skip - 1] = w->size - skip;
}

/* Writes an instruction from its ModRM byte to its end. The caller has written what comes before that byte. */
static void emit_operands(Writer *w, const InstructionInfo *s) {
    if (!s->rip_relative) return emit(w, s->modrm, s->end - s->modrm);
    int32_t displacement;
    memcpy(&displacement, s->modrm + 1, 4);
    displacement += (uintptr_t)s->modrm - position(w);
    EMIT(w, *s->modrm), emit_int(w, displacement), emit(w, s->modrm + 5, s->end - s->modrm - 5);
}

static void emit_copy(Writer *w, const uint8_t *start, const InstructionInfo *s) {
    emit(w, start, (s->modrm ?: s->end) - start);
    if (s->modrm) emit_operands(w, s);
}

/* Writes an ldmxcsr, followed by code that arms the thread again if it was armed before. It does not do so if the
 * program has unmasked underflow itself, since that program would then get the signals that the ldmxcsr is meant to
 * turn off. Such a program is recognised by the x87 control word, which feenableexcept changes and arming doesn't. */
static void emit_mode_load(Writer *w, const uint8_t *start, const InstructionInfo *s) {
    uint8_t rearm[LONGEST_REARM];
    emit_stack_move(w, -136);
    EMIT(w, 0x9c, 0x0f, 0xae, 0x5c, 0x24, 0x08);      /* pushf; stmxcsr 8(%rsp) */
    EMIT(w, 0xd9, 0x7c, 0x24, 0x0c, 0xf6, 0x44, 0x24, 0x0c, 0x10); /* fnstcw 12(%rsp); testb $underflow, 12(%rsp) */
    size_t own_traps = begin_skip(w, 0x74);            /* jz */
    EMIT(w, 0xf6, 0x44, 0x24, 0x09, DENORMAL_MASK >> 8); /* testb $mask, 9(%rsp) */
    size_t armed = begin_skip(w, 0x74);                /* jz */
    end_skip(w, own_traps);
    EMIT(w, 0x9d), emit_stack_move(w, 136), emit_copy(w, start, s), emit_jump(w, s->end);
    end_skip(w, armed);
    EMIT(w, 0x9d), emit_stack_move(w, 136), emit_copy(w, start, s), emit(w, rearm, write_rearm(rearm, s->end));
}

/* While a check runs, MXCSR is saved at 0(%rsp), and the instruction's destination register at 8(%rsp). */
enum { CHECK_STACK = 128 + 64 + 8, VECTOR_LOAD = 0x10, VECTOR_STORE = 0x11 };

static void emit_vector_move(Writer *w, int direction, int number) {
    EMIT(w, 0x62, 0x61 | (~number & 8) << 4 | (~number & 16), 0x7c, 0x48, direction); /* vmovups */
    EMIT(w, 0x84 | (number & 7) << 3, 0x24), emit_int(w, 8);
}

/* Writes the form of a silent instruction that raises exceptions: the same arithmetic with no embedded rounding, or
 * vsqrt for vrsqrt14. */
static void emit_trapping_form(Writer *w, const uint8_t *start, const InstructionInfo *s, const Instruction *i) {
    const uint8_t *evex = i->modrm - 5;
    bool scalar = i->opcode & 1;
    emit(w, start, evex - start);
    if (!is_rsqrt14(i)) return EMIT(w, 0x62, evex[1], evex[2], (evex[3] & 0x8f) | 0x40, i->opcode, *i->modrm);
    EMIT(w, 0x62, (evex[1] & ~7) | MAP_0F, (evex[2] & ~3) | scalar << 1 | i->w, evex[3], 0x51);
    bool on_stack = reads_memory(i) && (i->modrm[0] & 7) == 4 && (i->modrm[1] & 7) == 4 && !i->base_high;
    if (!on_stack) return emit_operands(w, s);
    int32_t displacement = 0, size = scalar || i->broadcast ? 4 << i->w : i->bytes;
    if (*i->modrm >> 6 == 1) displacement = (int8_t)i->modrm[2] * size;
    if (*i->modrm >> 6 == 2) memcpy(&displacement, i->modrm + 2, 4);
    EMIT(w, 0x80 | (*i->modrm & 0x3f), i->modrm[1]), emit_int(w, displacement + CHECK_STACK);
}

static void emit_check(Writer *w, const uint8_t *start, const InstructionInfo *s) {
    Instruction i = decode(start);
    emit_stack_move(w, -CHECK_STACK);
    EMIT(w, 0x0f, 0xae, 0x1c, 0x24), emit_vector_move(w, VECTOR_STORE, i.first); /* stmxcsr (%rsp) */
    emit(w, CHECK_MARK, sizeof CHECK_MARK), emit_trapping_form(w, start, s, &i);
    emit_vector_move(w, VECTOR_LOAD, i.first), EMIT(w, 0x0f, 0xae, 0x14, 0x24); /* ldmxcsr (%rsp) */
    emit_stack_move(w, CHECK_STACK);
}

/* Writes code that lets only a sample of a stub's runs be checked. It decrements the thread's countdown. At zero, it
 * calls `on_sample` and goes on to the checks. Otherwise it runs the patch's first instruction, which is the only one
 * that the jump to the stub overwrote, and resumes in the library just after that instruction. */
static void emit_countdown(Writer *w, const uint8_t *start) {
    InstructionInfo s = inspect_instruction(start);
    emit_stack_move(w, -128), EMIT(w, 0x51);                                                /* push %rcx */
    EMIT(w, SEGMENT_FS, 0x48, 0x8b, 0x0c, 0x25), emit_int(w, stub_settings.countdown);      /* mov countdown, %rcx */
    EMIT(w, 0x48, 0x8d, 0x49, 0xff);                                                        /* lea -1(%rcx), %rcx */
    EMIT(w, SEGMENT_FS, 0x48, 0x89, 0x0c, 0x25), emit_int(w, stub_settings.countdown);      /* mov %rcx, countdown */
    size_t at_zero = begin_skip(w, 0xe3);                                                   /* jrcxz */
    EMIT(w, 0x59), emit_stack_move(w, 128), emit_copy(w, start, &s), emit_jump(w, s.end);   /* pop %rcx */
    end_skip(w, at_zero);
    EMIT(w, 0x48, 0xb9), emit(w, &stub_settings.on_sample, 8), EMIT(w, 0xff, 0xd1);         /* call on_sample */
    EMIT(w, 0x59), emit_stack_move(w, 128);
}

static void emit_stub(Writer *w, const Patch *patch) {
    bool has_silent = false;
    for (const uint8_t *at = patch->start; at < patch->end; at = inspect_instruction(at).end)
        has_silent |= inspect_instruction(at).silent;
    if (has_silent && stub_settings.countdown) emit_countdown(w, patch->start);
    for (const uint8_t *at = patch->start; at < patch->end;) {
        InstructionInfo s = inspect_instruction(at);
        if (s.loads_mode) return emit_mode_load(w, at, &s);
        if (s.silent) emit_check(w, at, &s);
        emit_copy(w, at, &s);
        at = s.end;
    }
    emit_jump(w, patch->end);
}
