/* The preloaded library's shared state: the process id, one lock for its tables, and each thread's MXCSR. */
#pragma once

#include "preload.h"

/* Called at start-up, and in the child after a fork. */
void record_process_id(void);

/* False in the child of a vfork, which shares its parent's memory and so must not change the parent's state. */
bool is_own_process(void);

/* A spin lock. Block every signal before taking it, or a handler on the same thread could deadlock. */
void lock(void);
void unlock(void);

/* MXCSR when the thread was last armed, which means that its denormal and underflow traps were enabled. The handler
 * uses it to undo the underflow flag, which a trap sets even for an exact result. */
extern PER_THREAD unsigned mxcsr_when_armed;

/* Returns `mxcsr` with the denormal and underflow exceptions unmasked, and records it in mxcsr_when_armed. The caller
 * must then load it into the thread's MXCSR. */
unsigned armed(unsigned mxcsr);

/* Arms the calling thread. */
void arm(void);

/* Where a PER_THREAD variable lies from %fs, which is the same in every thread. */
int32_t thread_offset(const void *variable);
