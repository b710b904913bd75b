/* Past the budget, a trap sends its thread into a copy of its code (copies.c), where only some instructions trap.
 *
 * Sampling by the clock can't work: a trap takes ten thousand times as long as its instruction, so nothing says
 * how much of the run a trapped stretch stands for. The copy counts instead. It runs masked, and each instruction
 * that could stall counts down. The one that reaches zero runs armed, and stands for all since the last that did.
 * When the samples come up clean, the thread is armed and goes back to its own code, until the next trap.
 */
#include "sampler.h"

#include "trap_signals.h"

/* The mean gap grows with the stalls found, which keeps the error near 1%, and with the traps spent, so that
 * instructions that trap for free cost only as the square root of their number. */
enum { STALLS_FOR_A_LONGER_GAP = 4096, TRAPS_FOR_A_LONGER_GAP = 1024 };
/* In instructions of a copy. A clean stretch is worth leaving once it has cost as much as coming back would,
 * and the more often threads have had to come back, the longer they stay. */
enum { TURN_COST = 32, TRAP_COST = 4096, TRAPS_FOR_A_LONGER_STAY = 4096 };

PER_THREAD Sampling thread;

/* A copy calls this between two of the program's instructions, so it must leave the vector registers alone. */
#define IN_A_TURN __attribute__((section("layerlag_turn"), target("general-regs-only")))
extern const uint8_t __start_layerlag_turn[], __stop_layerlag_turn[];
__asm__(".pushsection layerlag_turn, \"ax\", @progbits\n"
        ".globl turn_safely; .hidden turn_safely, __start_layerlag_turn, __stop_layerlag_turn\n"
        "turn_safely: pushf; .irp r, rax, rdx, rsi, rdi, r8, r9, r10, r11, rbp; push %\\r; .endr\n"
        "mov %rsp, %rbp; and $-16, %rsp; call turn; mov %rbp, %rsp; movzbl %al, %ecx\n"
        ".irp r, rbp, r11, r10, r9, r8, rdi, rsi, rdx, rax; pop %\\r; .endr; popf; ret\n"
        ".popsection");

/* The gaps are random, so that no loop can keep in step with them. */
IN_A_TURN static void begin_gap(void) {
    uint64_t mean = 1 + ledger->stalls / STALLS_FOR_A_LONGER_GAP + ledger->sampled_traps / TRAPS_FOR_A_LONGER_GAP;
    thread.random = thread.random * 6364136223846793005 + 1442695040888963407;
    thread.countdown = 1 + (thread.random >> 16) % (2 * mean);
    thread.weight = thread.countdown + 1;
    thread.skipping = true;
}

/* Starts a sample, or ends one. Whether to stay never depends on the instruction at hand, which would bias it. */
IN_A_TURN __attribute__((used)) static bool turn(void) {
    unsigned mxcsr;
    __asm__ volatile("stmxcsr %0" : "=m"(mxcsr));
    if (thread.skipping) {
        thread.countdown = 1, thread.skipping = false;
        thread.wasted += thread.weight + TURN_COST;
        mxcsr &= ~EXCEPTION_MASKS;
    } else if (thread.wasted / TRAP_COST > (ledger->traps - ledger->budget) / TRAPS_FOR_A_LONGER_STAY) {
        return false;
    } else {
        begin_gap();
        mxcsr |= EXCEPTION_MASKS;
    }
    __asm__ volatile("ldmxcsr %0" : : "m"(mxcsr));
    return true;
}

void add_sampled_trap(bool stalls) {
    ledger->sampled_traps++;
    thread.wasted = 0;
    if (!stalls) return;
    ledger->variance += thread.weight * (thread.weight - 1);
    add_stalls(thread.origin, thread.weight);
}

bool in_the_sampler(uintptr_t address) {
    const uint8_t *at = (const uint8_t *)address;
    return in_a_copy(address) || (at >= __start_layerlag_turn && at < __stop_layerlag_turn);
}

bool enter_sampler(mcontext_t *registers, bool could_stall) {
    const uint8_t *copy = copy_starting_at((const uint8_t *)registers->gregs[REG_RIP]);
    if (!copy) return false;
    if (!thread.random) thread.random = __builtin_ia32_rdtsc();
    if (!thread.skipping) begin_gap();
    thread.countdown += could_stall; /* the instruction that trapped is counted already */
    thread.wasted = 0;
    /* A flushed thread can't stall, and leaves the copy to change its mode, so its 0 is exact. */
    if (!flushes(registers->fpregs->mxcsr)) ledger->sampled = true;
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
    registers->gregs[REG_RIP] = (greg_t)copy;
    return true;
}
