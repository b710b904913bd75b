/* The shared state of the preloaded library: the process id, one lock, and each thread's floating-point mode.
 * To "arm" a thread is to unmask its denormal and underflow exceptions. process.h describes each function. */
#include "process.h"

#include <sched.h>
#include <xmmintrin.h>

#include "trap/trampoline.h"

static pid_t process;
static atomic_flag locked;
PER_THREAD unsigned mxcsr_when_armed;

void record_process_id(void) { process = getpid(); }

bool is_own_process(void) { return getpid() == process; }

void lock(void) {
    while (atomic_flag_test_and_set(&locked)) sched_yield();
}

void unlock(void) { atomic_flag_clear(&locked); }

unsigned armed(unsigned mxcsr) { return mxcsr_when_armed = mxcsr & ~EXCEPTION_MASKS; }

void arm(void) { _mm_setcsr(armed(_mm_getcsr())); }

int32_t thread_offset(const void *variable) {
    uintptr_t start;
    __asm__("mov %%fs:0, %0" : "=r"(start));
    return (uintptr_t)variable - start;
}
