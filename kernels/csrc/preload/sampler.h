/* What the sampler shares with the copies of code that it runs. */
#pragma once

#include "preload.h"

typedef struct {
    uint64_t saved[8], target;  /* registers that a copy borrows, and where an indirect jump is going */
    uint64_t countdown, origin; /* the instructions until the next turn, and the last that took one */
    uint64_t weight, random, wasted;
    bool skipping;
} Sampling;
extern PER_THREAD Sampling thread;

/* Keeps every register but rcx, which is 0 if the thread should go back to its own code. */
extern const uint8_t turn_safely[];

/* NULL where the instruction at `origin` can't run from a copy. */
const uint8_t *copy_starting_at(const uint8_t *origin);
bool in_a_copy(uintptr_t address);
