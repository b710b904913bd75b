/* The signal handler with which `layerlag run` counts stalls, and the code that starts and ends the count in each
 * process and thread.
 *
 * A stall is an instruction that takes an Intel CPU's slow path on a subnormal. Every thread is "armed", which means
 * that an instruction that meets a subnormal raises SIGFPE (a "trap"). The first `shared->budget` traps are counted one
 * by one. After those, a thread that traps moves, if it can, to the sampler (sampler.c), which estimates the rest.
 *
 * Each thread also gets a periodic timer signal (a "tick"), whose handler arms it again if need be. `shared->gaps`
 * collects the reasons why the count may be incomplete.
 */
#include "counter.h"

#include <pthread.h>
#include <sys/auxv.h>
#include <xmmintrin.h>

#include "code_cache.h"
#include "process.h"
#include "sampler.h"
#include "shared_counts.h"
#include "signals.h"
#include "trap/handler.h"

enum { TICK_NS = 4000000, X87_UNDERFLOW_MASK = 0x10, UNDERFLOW_FLAG = 0x10 };
/* Code that can't be sampled keeps trapping after the budget is spent, so there is a second limit. The program may take
 * BUDGETS_UNSAMPLED times its budget of traps, plus one for every NS_FOR_A_TRAP nanoseconds that it has run. Beyond
 * that, a thread is disarmed until its next tick. */
enum { BUDGETS_UNSAMPLED = 20, NS_FOR_A_TRAP = 20000 };

static pthread_key_t thread_ending;
static PER_THREAD bool stepping, throttled; /* `throttled`: disarmed until the next tick, for trapping too often */
static PER_THREAD int ticks = -1;

/* Whether the program has asked for underflow traps itself. feenableexcept unmasks them in the x87 unit too, which this
 * library never does. */
static bool program_traps_underflow(unsigned x87_control) { return !(x87_control & X87_UNDERFLOW_MASK); }

static bool within_trap_limit(uint64_t traps) {
    if (traps / BUDGETS_UNSAMPLED <= shared->budget) return true;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t elapsed = now.tv_sec * 1000000000ull + now.tv_nsec - shared->started_ns;
    return traps <= BUDGETS_UNSAMPLED * shared->budget + elapsed / NS_FOR_A_TRAP;
}

static void check_mode(unsigned mxcsr) {
    if (computed_while_masked(mxcsr)) shared->gaps |= throttled ? GAP_COSTLY : GAP_MASKED;
}

static void on_check_trap(mcontext_t *registers) {
    Instruction check = decode((const uint8_t *)registers->gregs[REG_RIP]);
    add_check_trap(registers->gregs[REG_RIP], classify(&check, registers).outcome == STALLS);
    skip_check(registers, &check, true);
}

static void on_trap(mcontext_t *registers) {
    /* Undo the underflow flag, which a trap can raise even where the instruction would not. The instruction is about to
     * run again with underflow masked, and raises the flag then if it should. */
    registers->fpregs->mxcsr &= mxcsr_when_armed | ~UNDERFLOW_FLAG;
    uintptr_t address = registers->gregs[REG_RIP];
    bool is_a_sample = in_the_sampler(address);
    uint64_t traps = is_a_sample ? 0 : ++shared->traps;
    Instruction instruction = decode((const uint8_t *)address);
    bool stalls = classify_trap(&instruction, registers, is_a_sample ? sampling.origin : address).outcome == STALLS;
    if (is_a_sample) add_sampled_trap(stalls);
    else if (stalls) add_stalls(address, 1);
    if (traps > shared->budget && enter_sampler(registers, may_stall(&instruction))) return;
    if (within_trap_limit(traps)) {
        stepping = run_once_masked(registers, &instruction);
        return;
    }
    if (!flushes(registers->fpregs->mxcsr)) shared->gaps |= GAP_COSTLY;
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
    throttled = true;
}

/* The branches handle, in order: an exception in a test that patched code runs (a "check" in trap/patches.h); an
 * ordinary trap; a trap in a program that traps underflow itself; the end of a single step; a breakpoint in the code
 * cache; a signal that is meant for the program; and a tick of the timer, which arms the thread again. */
static void on_signal(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    bool program_traps = program_traps_underflow(registers->fpregs->cwd);
    bool is_an_exception = number == SIGFPE && is_a_simd_exception(info, registers);
    bool trapped = number == SIGFPE && is_a_trap(info, registers);
    int saved_errno = errno;
    if (is_an_exception && is_a_check(registers->gregs[REG_RIP])) {
        on_check_trap(registers);
    } else if (trapped && !program_traps) {
        on_trap(registers);
    } else if (trapped && !(*mxcsr & DENORMAL_MASK)) {
        /* Mask only the exception that this library added. If the instruction traps again, the program is signalled. */
        *mxcsr |= DENORMAL_MASK;
        shared->gaps |= GAP_OWN_TRAPS;
    } else if (number == SIGTRAP && info->si_code == TRAP_TRACE && stepping) {
        *mxcsr = armed(*mxcsr);
        registers->gregs[REG_EFL] &= ~SINGLE_STEP;
        stepping = false;
    } else if (number == SIGTRAP && info->si_code == SI_KERNEL && in_the_sampler(registers->gregs[REG_RIP])) {
        follow_link(registers);
    } else if (number != TICK_SIGNAL || !is_a_tick(info)) {
        if (is_an_exception) cancel_masked_run(registers, info, &stepping);
        forward_signal(number, info, context);
    } else if (!program_traps && can_arm(context) && !in_the_sampler(registers->gregs[REG_RIP])) {
        check_mode(*mxcsr);
        if (is_at_an_unwatched_stall(registers)) {
            shared->gaps |= GAP_NO_TRAP;
            add_stalls(registers->gregs[REG_RIP], 1);
        }
        *mxcsr = armed(*mxcsr), throttled = false;
    }
    errno = saved_errno;
}

void check_thread(void) {
    if (shared) check_mode(_mm_getcsr());
}

void begin_thread(void) {
    ticks = start_ticks(syscall(SYS_gettid), TICK_NS);
    pthread_setspecific(thread_ending, &ticks);
    arm();
}

static void end_thread(void *unused) {
    check_thread();
    if (ticks >= 0) stop_ticks(ticks);
    free_signal_stack();
}

static void begin_child(void) {
    record_process_id();
    unlock();
    check_thread();
    begin_thread();
}

bool ensure_counting(void) {
    static atomic_bool tried;
    if (!environ || tried || atomic_exchange(&tried, true)) return shared;
    int saved_errno = errno;
    if (open_shared_counts()) {
        record_process_id();
        read_xsave_layout();
        map_trampolines();
        stub_settings.mxcsr = thread_offset(&mxcsr_when_armed);
        sample_checks();
        take_signal(SIGFPE, on_signal);
        take_signal(SIGTRAP, on_signal);
        take_signal(TICK_SIGNAL, on_signal);
        unblock_taken_signals(0);
        pthread_key_create(&thread_ending, end_thread);
        pthread_atfork(NULL, NULL, begin_child);
        add_launch(LOADED, getpid(), (const char *)getauxval(AT_EXECFN) ?: "");
        begin_thread();
    }
    errno = saved_errno;
    return shared;
}

__attribute__((constructor)) static void patch_new_libraries(void) {
    int saved_errno = errno;
    if (ensure_counting()) set_patched(true);
    errno = saved_errno;
}

/* The start-up code of every library calls this function, if it exists, before the library's constructors. So it is the
 * place to patch a newly loaded library. Overriding dlopen would not work, since dlopen's search path depends on which
 * library calls it. */
HOOK void __gmon_start__(void) { patch_new_libraries(); }

/* AddressSanitizer refuses to start after a preloaded library, which might have replaced malloc. This library doesn't
 * replace it, so that check is turned off. */
HOOK const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

__attribute__((destructor)) static void end_process(void) {
    check_thread();
    if (shared && !still_handles(SIGFPE, on_signal)) shared->gaps |= GAP_SIGNAL_TAKEN;
}

/* _exit runs no destructors, so the final checks are made here. */
HOOK void _exit(int status) {
    if (is_own_process()) end_process();
    for (;;) syscall(SYS_exit_group, status);
}

HOOK void _Exit(int status) { _exit(status); }
