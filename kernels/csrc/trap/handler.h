/* Signal-handling steps that the Python probes (trap/counters.c) and `layerlag run` (preload/) share.
 *
 * A thread is "armed" when the denormal and underflow exceptions are unmasked in its MXCSR, so that an instruction that
 * meets a subnormal raises SIGFPE. That signal is a "trap". A "tick" is a signal from a periodic timer, whose handler
 * checks that the thread is still armed. A "stall" is an instruction that takes an Intel CPU's slow path on a
 * subnormal.
 *
 * A "trampoline" is a copy of a trapped instruction that arms the thread again after it (trampoline.h). A "silent"
 * instruction can stall but never traps. patches.h replaces one with a jump to a "stub", which first runs a "check":
 * the same operation in a form that does trap.
 */
#pragma once

#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "trap/trampoline.h"
#include "trap/classify.h"

enum { SINGLE_STEP = 0x100, SIMD_EXCEPTION = 19, STICKY_FLAGS = 0x3f, FLAG_TO_MASK = 7 };
/* SIGURG is ignored by default, so a tick that arrives after its handler has been removed does no harm. */
enum { TICK_SIGNAL = SIGURG, TICK_MARK = 0x6c6c6167 };

static inline bool flushes(unsigned mxcsr) { return mxcsr & MXCSR_DAZ && mxcsr & MXCSR_FTZ; }

static inline bool is_a_simd_exception(const siginfo_t *info, const mcontext_t *registers) {
    return info->si_code > 0 && registers->gregs[REG_TRAPNO] == SIMD_EXCEPTION;
}

/* Whether a SIGFPE may be a trap, that is, may come from the denormal or the underflow exception. si_code can't tell,
 * since the kernel derives it from status flags that earlier instructions may have raised. Wrongly saying yes is
 * harmless: the instruction runs again with those two exceptions masked, and an exception that the program itself has
 * unmasked then raises SIGFPE a second time. */
static inline bool is_a_trap(const siginfo_t *info, const mcontext_t *registers) {
    unsigned mxcsr = registers->fpregs->mxcsr;
    return is_a_simd_exception(info, registers) && mxcsr << FLAG_TO_MASK & ~mxcsr & EXCEPTION_MASKS;
}

/* Applies stall_rule.h to the trapped instruction. If it ran from a copy, `origin` is the original's address.
 *
 * MKL's vector math functions, such as exp, pick their code by the CPU's maker. On Intel CPUs a subnormal input or
 * result makes them 15 to 42 times slower. On other CPUs they compute in float64, in which such a value is normal, so
 * nothing stalls. To estimate what Intel would do, each conversion of a subnormal in them counts as one stall.
 */
static inline Event classify_trap(const Instruction *instruction, const mcontext_t *registers, uintptr_t origin) {
    bool is_estimated = converts_precision(instruction) && !flushes(registers->fpregs->mxcsr) && in_vector_math(origin);
    return is_estimated ? (Event){STALLS} : classify(instruction, registers);
}

/* Moves a thread past the check at which it has trapped. The stub goes on to reload MXCSR from the top of the stack, so
 * to disarm the thread this changes that saved copy. */
static inline void skip_check(mcontext_t *registers, const Instruction *check, bool stay_armed) {
    registers->gregs[REG_RIP] = (greg_t)end_of(check);
    if (!stay_armed) *(unsigned *)registers->gregs[REG_RSP] |= EXCEPTION_MASKS;
}

/* Lets the trapped instruction run once with the exceptions masked, through a trampoline if possible. Returns true if
 * it is single-stepped instead, in which case the SIGTRAP handler must unmask them again. */
static inline bool run_once_masked(mcontext_t *registers, const Instruction *instruction) {
    const uint8_t *trampoline = trampoline_for((const uint8_t *)registers->gregs[REG_RIP], instruction);
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
    if (trampoline) registers->gregs[REG_RIP] = (greg_t)trampoline;
    else registers->gregs[REG_EFL] |= SINGLE_STEP;
    return !trampoline;
}

/* Undoes run_once_masked for an instruction that has raised one of the program's own exceptions, so that the program's
 * handler finds it at its own address. `*stepping` is what run_once_masked returned. */
static inline void cancel_masked_run(mcontext_t *registers, siginfo_t *info, bool *stepping) {
    greg_t *address = &registers->gregs[REG_RIP];
    if (!*stepping && !in_trampoline(*address)) return;
    if (*stepping) registers->gregs[REG_EFL] &= ~SINGLE_STEP;
    else *address = (greg_t)trampoline_origin((const uint8_t *)*address);
    info->si_addr = (void *)*address, *stepping = false;
    registers->fpregs->mxcsr &= ~EXCEPTION_MASKS;
}

/* Whether the thread is in a single step, a trampoline or a stub. Each sets the masks itself, so a handler must not. */
static inline bool is_changing_masks(const mcontext_t *registers) {
    uintptr_t address = registers->gregs[REG_RIP];
    return registers->gregs[REG_EFL] & SINGLE_STEP || in_trampoline(address) || in_stub(address);
}

/* Whether a tick may arm the thread. It may not while SIGFPE is blocked, as it can be inside another signal's handler,
 * since a trap would then end the process. */
static inline bool can_arm(const ucontext_t *context) {
    return !is_changing_masks(&context->uc_mcontext) && !sigismember(&context->uc_sigmask, SIGFPE);
}

/* Whether a thread has computed with the exceptions masked, and so may have stalled without being counted. If none of
 * MXCSR's status flags is set, the thread is assumed to have computed nothing yet, as at the start of a signal
 * handler. */
static inline bool computed_while_masked(unsigned mxcsr) {
    return mxcsr & EXCEPTION_MASKS && mxcsr & STICKY_FLAGS && !flushes(mxcsr);
}

static inline bool holds_an_x87_subnormal(const struct _libc_fpstate *state) {
    for (int k = 0, top = state->swd >> 11; k < 8; k++) {
        uint64_t digits;
        memcpy(&digits, state->_st[k].significand, sizeof digits);
        if (state->ftw >> (top + k) % 8 & 1 && !(state->_st[k].exponent & 0x7fff) && digits) return true;
    }
    return false;
}

/* Whether a tick sees a sign of a stall that neither traps nor has a patch. Either an x87 register holds a subnormal,
 * whatever the next instruction is, or the next instruction is silent, unpatched (as in generated code) and will stall.
 * Ticks can't count such stalls. Always false while patching is off. */
static inline bool is_at_an_unwatched_stall(const mcontext_t *registers) {
    uintptr_t address = registers->gregs[REG_RIP];
    if (!patches_are_on) return false;
    if (holds_an_x87_subnormal(registers->fpregs)) return true;
    if (*(const uint8_t *)address != EVEX_PREFIX) return false;
    Instruction next = decode((const uint8_t *)address);
    return is_silent(&next) && !is_covered_by_a_stub(address) && classify(&next, registers).outcome == STALLS;
}

/* Starts a thread's ticks, and returns the timer or -1. Ticks are needed because any code can mask the exceptions with
 * one instruction. The timer measures the thread's CPU time, so it never wakes a sleeping thread. */
static inline int start_ticks(pid_t thread, long nanoseconds) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TICK_SIGNAL};
    event.sigev_value.sival_int = TICK_MARK, event._sigev_un._tid = thread;
    struct itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};
    int timer, cpu_clock = ~(unsigned)thread << 3 | 6; /* Linux's clock id for a thread's CPU time */
    if (syscall(SYS_timer_create, cpu_clock, &event, &timer)) return -1;
    syscall(SYS_timer_settime, timer, 0, &period, NULL);
    return timer;
}

static inline void stop_ticks(int timer) { syscall(SYS_timer_delete, timer); }

static inline bool is_a_tick(const siginfo_t *info) {
    return info->si_code == SI_TIMER && info->si_value.sival_int == TICK_MARK;
}
