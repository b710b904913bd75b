/* Arms every thread of the program, and counts what traps. */
#include "preload.h"

#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <xmmintrin.h>

#include "trap_signals.h"

enum { TICK_NS = 4000000, X87_UNDERFLOW_MASK = 0x10, DENORMAL_MASK = 0x100 };
/* Where sampling can't take over, this many budgets are trapped, and after that one instruction in this long. */
enum { BUDGETS_UNSAMPLED = 20, NS_FOR_A_TRAP = 20000 };

static pid_t process;
static pthread_key_t thread_ending;
static atomic_flag locked;
static PER_THREAD bool stepping, resting; /* resting: masked by us until the next tick */
static PER_THREAD int ticks = -1;

void lock(void) {
    while (atomic_flag_test_and_set(&locked)) sched_yield();
}

void unlock(void) { atomic_flag_clear(&locked); }

bool is_own_process(void) { return getpid() == process; }

/* feenableexcept unmasks the x87 unit as well, which we never do. */
static bool program_traps_underflow(unsigned x87_control) { return !(x87_control & X87_UNDERFLOW_MASK); }

static bool can_afford(uint64_t traps) {
    if (traps / BUDGETS_UNSAMPLED <= ledger->budget) return true;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t elapsed = now.tv_sec * 1000000000ull + now.tv_nsec - ledger->started_ns;
    return traps <= BUDGETS_UNSAMPLED * ledger->budget + elapsed / NS_FOR_A_TRAP;
}

static void check_mode(unsigned mxcsr) {
    if (works_unseen(mxcsr)) ledger->gaps |= resting ? GAP_COSTLY : GAP_MASKED;
}

static void on_trap(mcontext_t *registers) {
    uintptr_t address = registers->gregs[REG_RIP];
    bool is_a_sample = in_the_sampler(address);
    uint64_t traps = is_a_sample ? 0 : ++ledger->traps;
    Instruction instruction = decode((const uint8_t *)address);
    bool stalls = judge(&instruction, registers).outcome == STALLS;
    if (is_a_sample) add_sampled_trap(stalls);
    else if (stalls) add_stalls(address, 1);
    if (traps > ledger->budget && enter_sampler(registers, operation_of(&instruction) != OTHER)) return;
    if (can_afford(traps)) {
        stepping = let_it_run(registers, &instruction);
        return;
    }
    if (!flushes(registers->fpregs->mxcsr)) ledger->gaps |= GAP_COSTLY;
    registers->fpregs->mxcsr |= EXCEPTION_MASKS;
    resting = true;
}

static void on_signal(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    bool its_own = program_traps_underflow(registers->fpregs->cwd);
    bool trapped = number == SIGFPE && is_a_trap(info, registers);
    int saved_errno = errno;
    if (trapped && !its_own) {
        on_trap(registers);
    } else if (trapped && !(*mxcsr & DENORMAL_MASK)) { /* if it traps again, that is the program's */
        *mxcsr |= DENORMAL_MASK;
        ledger->gaps |= GAP_OWN_TRAPS;
    } else if (number == SIGTRAP && info->si_code == TRAP_TRACE && stepping) {
        *mxcsr &= ~EXCEPTION_MASKS;
        registers->gregs[REG_EFL] &= ~SINGLE_STEP;
        stepping = false;
    } else if (number == SIGTRAP && info->si_code == SI_KERNEL && in_the_sampler(registers->gregs[REG_RIP])) {
        follow_link(registers);
    } else if (number != TICK_SIGNAL || !is_a_tick(info)) {
        pass_on(number, info, context);
    } else if (!its_own && can_arm(context) && !in_the_sampler(registers->gregs[REG_RIP])) {
        check_mode(*mxcsr);
        *mxcsr &= ~EXCEPTION_MASKS, resting = false;
    }
    errno = saved_errno;
}

void arm(void) { _mm_setcsr(_mm_getcsr() & ~EXCEPTION_MASKS); }

void check_thread(void) {
    if (ledger) check_mode(_mm_getcsr());
}

void begin_thread(void) {
    ticks = start_ticks(syscall(SYS_gettid), TICK_NS);
    pthread_setspecific(thread_ending, &ticks);
    arm();
}

static void end_thread(void *unused) {
    check_thread();
    if (ticks >= 0) stop_ticks(ticks);
}

static void begin_child(void) {
    process = getpid();
    unlock();
    check_thread();
    begin_thread();
}

bool watching(void) {
    static atomic_bool tried;
    if (!environ || tried || atomic_exchange(&tried, true)) return ledger;
    int saved_errno = errno;
    if (open_ledger()) {
        process = getpid();
        read_xsave_layout();
        map_detours();
        take_signal(SIGFPE, on_signal);
        take_signal(SIGTRAP, on_signal);
        take_signal(TICK_SIGNAL, on_signal);
        unblock_ours(0);
        pthread_key_create(&thread_ending, end_thread);
        pthread_atfork(NULL, NULL, begin_child);
        add_launch(ARRIVED, process, (const char *)getauxval(AT_EXECFN) ?: "");
        begin_thread();
    }
    errno = saved_errno;
    return ledger;
}

__attribute__((constructor)) static void begin_process(void) { watching(); }

__attribute__((destructor)) static void end_process(void) {
    check_thread();
    if (ledger && !still_handles(SIGFPE, on_signal)) ledger->gaps |= GAP_SIGNAL_TAKEN;
}

HOOK void _exit(int status) {
    if (is_own_process()) end_process();
    for (;;) syscall(SYS_exit_group, status);
}

HOOK void _Exit(int status) { _exit(status); }
