/* Estimates the stalls (instructions slowed by subnormals) of a program that traps too often, from a random sample.
 *
 * A "trap" is the SIGFPE that an instruction raises when it meets a subnormal with the exceptions unmasked. Once the
 * program has taken `shared->budget` traps, a thread that traps continues in a copy of its code (code_cache.c), with
 * the exceptions masked. In the copy, each instruction that could stall decrements a countdown. The instruction at
 * which it reaches zero runs with the exceptions unmasked, and is a sample that stands for all those skipped since the
 * last sample. When the samples stop trapping, the thread goes back to its original code with the exceptions unmasked.
 *
 * Some AVX-512 instructions never trap. Each is patched to jump to a "stub", which runs a "check": the same operation
 * in a form that does trap (trap/patches.h). The stubs' runs are sampled too, with a countdown of their own.
 *
 * Turning the traps on for a fraction of the time would not work. A trap takes ten thousand times as long as its
 * instruction, so that fraction would not tell what share of the instructions was observed.
 */
#include "sampler.h"

#include "process.h"
#include "shared_counts.h"
#include "trap/handler.h"

/* The mean gap between samples grows by one instruction for every STALLS_FOR_A_LONGER_GAP stalls found, which keeps the
 * estimate's error near 1%. It also grows by one for every TRAPS_FOR_A_LONGER_GAP samples that trap. So the number of
 * traps grows only with the square root of the number of instructions that would trap without stalling. */
enum { STALLS_FOR_A_LONGER_GAP = 4096, TRAPS_FOR_A_LONGER_GAP = 1024 };
/* HANDLER_COST is the cost of one sample and TRAP_COST that of one trap, both in instructions. A thread leaves the copy
 * once the sampling since its last trap has cost as much as the trap that would bring it back. It stays one TRAP_COST
 * longer for every TRAPS_FOR_A_LONGER_STAY traps that the program has taken beyond its budget. */
enum { HANDLER_COST = 32, TRAP_COST = 4096, TRAPS_FOR_A_LONGER_STAY = 4096 };

/* A stub's checks cost a fraction of a microsecond if none traps. So every run of a stub is checked, until there have
 * been RUNS_FOR_A_TRAP * budget runs, or `budget` checks have trapped. After that, the mean gap between checked runs
 * grows with both counts. */
enum { RUNS_FOR_A_TRAP = 4, RUNS_FOR_A_LONGER_GAP = 256, CHECK_TRAPS_FOR_A_LONGER_GAP = 256 };

PER_THREAD Sampling sampling;
/* `runs_left` counts down the runs of stubs until the next checked one. A checked run stands for itself and the runs
 * skipped before it. That number is `next_run_weight` for the next checked run, and `run_weight` for the latest. */
static PER_THREAD uint64_t runs_left = 1, next_run_weight = 1, run_weight;

/* This code runs between two of the program's instructions, so it must not touch the vector registers. It has a section
 * of its own, so that in_countdown_handler can recognise it. The assembly saves the other registers. */
#define IN_HANDLER __attribute__((section("layerlag_countdown"), target("general-regs-only")))
extern const uint8_t __start_layerlag_countdown[], __stop_layerlag_countdown[], checked_run_handler[];
__asm__(".pushsection layerlag_countdown, \"ax\", @progbits\n"
        ".globl countdown_handler, checked_run_handler\n"
        ".hidden countdown_handler, checked_run_handler, __start_layerlag_countdown, __stop_layerlag_countdown\n"
        "checked_run_handler: lea on_checked_run(%rip), %rcx; jmp 1f\n"
        "countdown_handler: lea on_countdown(%rip), %rcx\n"
        "1: pushf; .irp r, rax, rdx, rsi, rdi, r8, r9, r10, r11, rbp; push %\\r; .endr\n"
        "mov %rsp, %rbp; and $-16, %rsp; call *%rcx; mov %rbp, %rsp; movzbl %al, %ecx\n"
        ".irp r, rbp, r11, r10, r9, r8, rdi, rsi, rdx, rax; pop %\\r; .endr; popf; ret\n"
        ".popsection");

IN_HANDLER static uint64_t random_below(uint64_t limit) {
    sampling.random = (sampling.random ?: __builtin_ia32_rdtsc()) * 6364136223846793005 + 1442695040888963407;
    return (sampling.random >> 16) % limit;
}

/* Chooses how many instructions to skip before the next sample. The number is random, so that the samples don't keep
 * falling on the same instruction of a loop. */
IN_HANDLER static void begin_skipping(void) {
    uint64_t mean = 1 + shared->stalls / STALLS_FOR_A_LONGER_GAP + shared->sampled_traps / TRAPS_FOR_A_LONGER_GAP;
    sampling.countdown = 1 + random_below(2 * mean);
    sampling.weight = sampling.countdown + 1;
    sampling.skipping = true;
}

/* Starts a sample or ends one, and returns whether the thread should stay in the copy. That decision never depends on
 * the current instruction, which would bias the estimate. */
IN_HANDLER __attribute__((used)) static bool on_countdown(void) {
    unsigned mxcsr;
    __asm__ volatile("stmxcsr %0" : "=m"(mxcsr));
    if (sampling.skipping) {
        sampling.countdown = 1, sampling.skipping = false;
        sampling.wasted += sampling.weight + HANDLER_COST;
        mxcsr_when_armed = mxcsr &= ~EXCEPTION_MASKS;
    } else if (sampling.wasted / TRAP_COST > (shared->traps - shared->budget) / TRAPS_FOR_A_LONGER_STAY) {
        return false;
    } else {
        begin_skipping();
        mxcsr |= EXCEPTION_MASKS;
    }
    __asm__ volatile("ldmxcsr %0" : : "m"(mxcsr));
    return true;
}

IN_HANDLER static uint64_t excess(uint64_t count, uint64_t limit) { return count > limit ? count - limit : 0; }

/* Chooses which run of a stub is checked after the one that is starting. */
IN_HANDLER __attribute__((used)) static void on_checked_run(void) {
    uint64_t mean = 1 + excess(++shared->checked_runs, RUNS_FOR_A_TRAP * shared->budget) / RUNS_FOR_A_LONGER_GAP +
                    excess(shared->check_traps, shared->budget) / CHECK_TRAPS_FOR_A_LONGER_GAP;
    run_weight = next_run_weight;
    runs_left = next_run_weight = 1 + random_below(2 * mean - 1);
    if (runs_left > 1) shared->sampled = true;
}

void sample_checks(void) {
    stub_settings.countdown = thread_offset(&runs_left), stub_settings.on_sample = checked_run_handler;
}

static void add_sample(uintptr_t address, uint64_t weight) {
    shared->variance += weight * (weight - 1);
    add_stalls(address, weight);
}

void add_sampled_trap(bool stalls) {
    shared->sampled_traps++;
    sampling.wasted = 0;
    if (stalls) add_sample(sampling.origin, sampling.weight);
}

void add_check_trap(uintptr_t address, bool stalls) {
    shared->check_traps++;
    if (stalls) add_sample(address, run_weight);
}

bool in_countdown_handler(uintptr_t address) {
    const uint8_t *at = (const uint8_t *)address;
    return at >= __start_layerlag_countdown && at < __stop_layerlag_countdown;
}

void begin_sampling(mcontext_t *registers, bool could_stall) {
    if (!sampling.skipping) begin_skipping();
    sampling.countdown += could_stall; /* the instruction that trapped has been counted already */
    sampling.wasted = 0;
    /* Don't mark the count as an estimate for a thread with flush-to-zero on. It can't stall, and it can't turn that
     * mode off without leaving the copy, so its count of 0 is exact. */
    if (!flushes(registers->fpregs->mxcsr)) shared->sampled = true;
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
}
