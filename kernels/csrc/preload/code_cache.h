/* Moves a thread into instrumented copies of its own code, in which its stalls (instructions slowed by subnormals) are
 * sampled. That is faster than taking a SIGFPE (a trap) for each one. See code_cache.c and sampler.c. */
#pragma once

#include "preload.h"

/* Makes a thread that has just trapped resume in a copy. Returns false if its instruction can't run from one.
 * `could_stall` says whether that instruction is of a kind that can stall, and so is one that the copies sample. */
bool enter_sampler(mcontext_t *registers, bool could_stall);

/* Whether `address` is in a copy, or in the sampler's code that the copies call. */
bool in_the_sampler(uintptr_t address);

/* Handles the breakpoint that a copy reaches when it jumps to code that has not been copied yet. */
void follow_link(mcontext_t *registers);

/* Empties the cache's index. The old copies are not freed, since a thread may be running one. The caller must hold
 * lock(). */
void forget_copies(void);
