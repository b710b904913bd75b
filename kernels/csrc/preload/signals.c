/* Keeps the signal handlers of `layerlag run` (the counter, counter.c) installed and unblocked, while the program still
 * sees the handlers, mask and signal stack that it set. The `believed_` variables hold what the program set. signals.h
 * describes each function. */
#include "signals.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "process.h"
#include "trap/handler.h"

/* The counter's handler may interrupt the program's, and each signal frame takes up to 12 KB. So a signal stack under
 * SMALL_STACK_BYTES is replaced by one of LARGER_STACK_BYTES. */
enum { SMALL_STACK_BYTES = 1 << 15, LARGER_STACK_BYTES = 1 << 17 };

static uint64_t taken; /* the mask of the signals that take_signal has taken */
static struct sigaction program_actions[32];
static PER_THREAD uint64_t believed_blocked;
static PER_THREAD stack_t believed_stack;
static PER_THREAD void *larger_stack;

static uint64_t bit_of(int number) { return number > 0 && number < 32 ? 1ull << (number - 1) : 0; }
static uint64_t *bits_of(const sigset_t *set) { return (uint64_t *)set; }

bool is_taken(int number) { return taken & bit_of(number); }

uint64_t change_mask(int how, uint64_t bits) {
    uint64_t before;
    syscall(SYS_rt_sigprocmask, how, &bits, &before, sizeof bits);
    return before;
}

void take_signal(int number, Handler *handler) {
    struct sigaction action = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK, .sa_sigaction = handler};
    sigfillset(&action.sa_mask);
    REAL(sigaction)(number, &action, &program_actions[number]);
    taken |= bit_of(number);
}

bool still_handles(int number, Handler *handler) {
    struct sigaction current;
    return REAL(sigaction)(number, NULL, &current) == 0 && current.sa_sigaction == handler;
}

uint64_t blocked_by_program(void) { return believed_blocked; }

void unblock_taken_signals(uint64_t blocked) { believed_blocked = blocked | (change_mask(SIG_UNBLOCK, taken) & taken); }

void forward_signal(int number, siginfo_t *info, ucontext_t *context) {
    struct sigaction action = program_actions[number];
    bool is_a_fault = info->si_code > 0;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        if (number == SIGURG || (action.sa_handler == SIG_IGN && !is_a_fault)) return;
        REAL(sigaction)(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
        return;
    }
    if (action.sa_flags & SA_RESETHAND) program_actions[number].sa_handler = SIG_DFL;
    change_mask(SIG_SETMASK, (*bits_of(&context->uc_sigmask) | *bits_of(&action.sa_mask)) & ~taken);
    /* Turn the subnormal exceptions on. The kernel masks them for a signal handler, and they would stay masked if the
     * program's handler left by longjmp. */
    arm();
    if (action.sa_flags & SA_SIGINFO) action.sa_sigaction(number, info, context);
    else action.sa_handler(number);
}

int emulate_sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    struct sigaction before = program_actions[number];
    if (action && is_own_process()) program_actions[number] = *action;
    if (previous) *previous = before;
    return 0;
}

int emulate_sigmask(int how, const sigset_t *set, sigset_t *previous) {
    uint64_t before = believed_blocked, named = set ? *bits_of(set) & taken : 0;
    sigset_t allowed;
    if (set) allowed = *set, *bits_of(&allowed) &= how == SIG_UNBLOCK ? ~0ull : ~taken;
    int error = REAL(pthread_sigmask)(how, set ? &allowed : NULL, previous);
    if (error) return error;
    uint64_t after = how == SIG_BLOCK ? before | named : how == SIG_UNBLOCK ? before & ~named : named;
    if (set && after != before && is_own_process()) believed_blocked = after;
    if (previous) *bits_of(previous) |= before;
    return 0;
}

int emulate_sigaltstack(const stack_t *stack, stack_t *previous) {
    stack_t wanted = stack ? *stack : (stack_t){.ss_flags = SS_DISABLE};
    /* The program's own stack is set first, so that the kernel refuses whatever it would have refused. */
    uint64_t mask = change_mask(SIG_BLOCK, taken);
    int result = REAL(sigaltstack)(stack, previous);
    if (!result && previous && larger_stack && previous->ss_sp == larger_stack)
        previous->ss_sp = believed_stack.ss_sp, previous->ss_size = believed_stack.ss_size;
    if (!result && !(wanted.ss_flags & SS_DISABLE) && wanted.ss_size < SMALL_STACK_BYTES && is_own_process()) {
        int access = PROT_READ | PROT_WRITE;
        void *memory = larger_stack ?: mmap(NULL, LARGER_STACK_BYTES, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory != MAP_FAILED) {
            larger_stack = memory, believed_stack = wanted;
            REAL(sigaltstack)(&(stack_t){larger_stack, wanted.ss_flags, LARGER_STACK_BYTES}, NULL);
        }
    }
    change_mask(SIG_SETMASK, mask);
    return result;
}

void free_signal_stack(void) {
    stack_t current;
    if (!larger_stack || REAL(sigaltstack)(NULL, &current)) return;
    if (current.ss_sp == larger_stack && REAL(sigaltstack)(&(stack_t){.ss_flags = SS_DISABLE}, NULL)) return;
    munmap(larger_stack, LARGER_STACK_BYTES);
    larger_stack = NULL;
}
