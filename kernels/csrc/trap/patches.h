/* Patches the loaded libraries in memory, so that hidden stalls raise SIGFPE too. A stall is an instruction that takes
 * an Intel CPU's slow path on a subnormal. The Python probes and `layerlag run` both use this.
 *
 * A stall is hidden if it raises no exception although the thread is "armed", which means that its denormal and
 * underflow exceptions are unmasked. That happens in two ways:
 *
 * - The code loads an FP mode of its own with ldmxcsr, as MKL does. That masks the exceptions.
 * - The instruction is "silent": it never raises an exception, like AVX-512 arithmetic with embedded rounding.
 *
 * A patch replaces one instruction with a jump to a stub (stubs.h), which does the same work. After an ldmxcsr, the
 * stub arms the thread again. Before a silent instruction, it runs a "check": the same operation in a form that does
 * raise exceptions, whose result is discarded. A stub raises no signal on a thread that is not armed.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Settings for the generated code. `mxcsr` and `countdown` are the offsets from %fs of thread-local variables, or 0 to
 * turn the feature off. */
typedef struct {
    int32_t mxcsr; /* generated code stores MXCSR here each time it arms the thread */
    /* Lets stubs run their checks only some of the time. Each run of a stub decrements this variable. When it reaches
     * 0, the stub calls `on_sample` and runs its checks. That function must reset the variable, and must preserve the
     * flags and every register but rcx. */
    int32_t countdown;
    const void *on_sample;
} StubSettings;
extern StubSettings stub_settings;

/* Patches every library that is loaded now, or removes all patches. Other threads may be running the code meanwhile. */
void set_patched(bool wanted);
extern atomic_bool patches_are_on;

/* The functions below are safe to call in a signal handler. */

bool in_stub(uintptr_t address);

/* For an address in a stub, the address of the instruction that the stub replaces. Any other address is unchanged. */
uintptr_t original_address(uintptr_t address);

/* Whether the instruction at `address` is a check. The thread's FP mode is then saved at the top of its stack. */
bool is_a_check(uintptr_t address);

/* Whether the patches are on, and `address` is in one of MKL's vector math functions, such as exp. */
bool in_vector_math(uintptr_t address);

/* Whether the instruction at `address` is in a stub, or has a copy in one. */
bool is_covered_by_a_stub(uintptr_t address);
