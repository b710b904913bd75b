/* Declares the sampler (sampler.c), which estimates a program's stalls (instructions slowed by subnormals).
 *
 * A sampled thread runs from a generated copy of its code (code_cache.c), which reads and writes `sampling`. The copy
 * decrements a countdown at each instruction that could stall. Only the one at which it reaches zero, the "sample", can
 * raise SIGFPE (a "trap").
 *
 * A "stub" is patched-in code that runs a "check", an instruction that traps in place of one that can't
 * (trap/patches.h).
 */
#pragma once

#include "preload.h"

typedef struct {
    uint64_t saved[8];  /* the values of registers that the generated code has borrowed, by register number */
    uint64_t target;    /* where an indirect jump, an indirect call or a return is going */
    uint64_t countdown; /* how many instructions that could stall are left before countdown_handler is called */
    uint64_t origin;    /* the original address of the instruction at which the countdown last reached zero */
    uint64_t weight;    /* how many instructions the next sample stands for */
    uint64_t random;    /* the state of the random number generator */
    uint64_t wasted;    /* the cost of sampling since the last trap, in instructions */
    bool skipping;      /* true between samples, while the exceptions are masked */
} Sampling;
extern PER_THREAD Sampling sampling;

/* Called when the countdown reaches zero. Preserves the flags and every register but rcx, which it sets to 0 if the
 * thread should go back to its original code. */
extern const uint8_t countdown_handler[];
bool in_countdown_handler(uintptr_t address);

/* Starts the countdown of a thread that has just trapped, and masks its exceptions. `could_stall` says whether the
 * instruction that trapped is one that decrements the countdown. */
void begin_sampling(mcontext_t *registers, bool could_stall);

/* Records that a sampled instruction trapped. If it stalls, it adds as many stalls as the sample stands for. */
void add_sampled_trap(bool stalls);

/* Makes the stubs of trap/patches.h check only a sample of their runs, once they have checked many. */
void sample_checks(void);

/* Records that a stub's check trapped. If it stalls, this adds as many stalls as the checked run stands for. */
void add_check_trap(uintptr_t address, bool stalls);
