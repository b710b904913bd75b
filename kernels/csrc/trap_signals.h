/* What every user of the trap does in its handlers: the probes (trap.c) and `layerlag run` (preload/). */
#pragma once

#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "trap_detour.h"
#include "trap_judge.h"

enum { SINGLE_STEP = 0x100, SIMD_EXCEPTION = 19, STICKY_FLAGS = 0x3f };
/* Ignored by default, so a tick that outlives its handler harms no one. */
enum { TICK_SIGNAL = SIGURG, TICK_MARK = 0x6c6c6167 };

static inline bool is_a_trap(const siginfo_t *info, const mcontext_t *registers) {
    return info->si_code == FPE_FLTUND && registers->gregs[REG_TRAPNO] == SIMD_EXCEPTION;
}

/* Lets a trapped instruction run once with the exceptions masked. True if that takes a step, which SIGTRAP ends. */
static inline bool let_it_run(mcontext_t *registers, const Instruction *instruction) {
    const uint8_t *detour = detour_for((const uint8_t *)registers->gregs[REG_RIP], instruction);
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
    if (detour) registers->gregs[REG_RIP] = (greg_t)detour;
    else registers->gregs[REG_EFL] |= SINGLE_STEP;
    return !detour;
}

/* In the middle of a step or a detour the masks must stay. */
static inline bool is_letting_one_run(const mcontext_t *registers) {
    return registers->gregs[REG_EFL] & SINGLE_STEP || in_a_detour(registers->gregs[REG_RIP]);
}

/* For a tick. A trap in a thread that blocks SIGFPE, as another signal's handler may, would end the process. */
static inline bool can_arm(const ucontext_t *context) {
    return !is_letting_one_run(&context->uc_mcontext) && !sigismember(&context->uc_sigmask, SIGFPE);
}

static inline bool flushes(unsigned mxcsr) { return mxcsr & MXCSR_DAZ && mxcsr & MXCSR_FTZ; }

/* Whether a thread that should be armed may have stalled unseen. With no flag up it has done no work yet,
 * which is also how a signal handler starts. */
static inline bool works_unseen(unsigned mxcsr) {
    return mxcsr & EXCEPTION_MASKS && mxcsr & STICKY_FLAGS && !flushes(mxcsr);
}

/* Code can mask the exceptions with one instruction that nothing intercepts, so a timer looks in on the thread.
 * It runs on the thread's CPU time, and so wakes no sleeper. Returns the timer, or -1. */
static inline int start_ticks(pid_t thread, long nanoseconds) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TICK_SIGNAL};
    event.sigev_value.sival_int = TICK_MARK, event._sigev_un._tid = thread;
    struct itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};
    int timer, cpu_clock = ~(unsigned)thread << 3 | 6; /* how Linux names a thread's CPU clock */
    if (syscall(SYS_timer_create, cpu_clock, &event, &timer)) return -1;
    syscall(SYS_timer_settime, timer, 0, &period, NULL);
    return timer;
}

static inline void stop_ticks(int timer) { syscall(SYS_timer_delete, timer); }

static inline bool is_a_tick(const siginfo_t *info) {
    return info->si_code == SI_TIMER && info->si_value.sival_int == TICK_MARK;
}
