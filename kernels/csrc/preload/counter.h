/* Starts counting the instructions that subnormals slow down, in a process under `layerlag run` and in each of its
 * threads. They are counted by "traps": each instruction that meets a subnormal raises SIGFPE. */
#pragma once

#include "preload.h"

/* Whether this process is being counted. The first call starts the count, because another library's constructor may
 * reach one of this library's overrides of C library functions before this library's constructor has run. */
bool ensure_counting(void);

/* Turns on the calling thread's subnormal traps, and starts the timer that checks that they stay on. */
void begin_thread(void);

/* Marks the count as incomplete if the calling thread has been computing with those traps off. */
void check_thread(void);
