/* Keeps the trap's signals, while the program sees the handlers and the mask that it set. */
#include "preload.h"

#include <pthread.h>
#include <sys/syscall.h>

static uint64_t ours; /* as the kernel's mask: bit n - 1 is signal n */
static struct sigaction programs[32];
static PER_THREAD uint64_t believed_blocked;

static uint64_t bit_of(int number) { return number > 0 && number < 32 ? 1ull << (number - 1) : 0; }
static uint64_t *bits_of(const sigset_t *set) { return (uint64_t *)set; }
static bool is_ours(int number) { return watching() && ours & bit_of(number); }

uint64_t change_mask(int how, uint64_t bits) {
    uint64_t before;
    syscall(SYS_rt_sigprocmask, how, &bits, &before, sizeof bits);
    return before;
}

void take_signal(int number, Handler *handler) {
    struct sigaction action = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK, .sa_sigaction = handler};
    sigfillset(&action.sa_mask);
    REAL(sigaction)(number, &action, &programs[number]);
    ours |= bit_of(number);
}

bool still_handles(int number, Handler *handler) {
    struct sigaction current;
    return REAL(sigaction)(number, NULL, &current) == 0 && current.sa_sigaction == handler;
}

uint64_t blocked_by_program(void) { return believed_blocked; }

void unblock_ours(uint64_t blocked) { believed_blocked = blocked | (change_mask(SIG_UNBLOCK, ours) & ours); }

/* Does what the kernel would have done with a signal that the trap did not cause. */
void pass_on(int number, siginfo_t *info, ucontext_t *context) {
    struct sigaction action = programs[number];
    bool is_a_fault = info->si_code > 0;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        if (number == SIGURG || (action.sa_handler == SIG_IGN && !is_a_fault)) return;
        REAL(sigaction)(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
        return;
    }
    if (action.sa_flags & SA_RESETHAND) programs[number].sa_handler = SIG_DFL;
    change_mask(SIG_SETMASK, (*bits_of(&context->uc_sigmask) | *bits_of(&action.sa_mask)) & ~ours);
    arm(); /* it may leave by longjmp, and keep this mode */
    if (action.sa_flags & SA_SIGINFO) action.sa_sigaction(number, info, context);
    else action.sa_handler(number);
}

HOOK int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    if (!is_ours(number)) return REAL(sigaction)(number, action, previous);
    struct sigaction before = programs[number];
    if (action && is_own_process()) programs[number] = *action;
    if (previous) *previous = before;
    return 0;
}

static sighandler_t replace_handler(int number, sighandler_t handler, int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    sigaction(number, &action, &action);
    return action.sa_handler;
}

/* Which of these a call of signal() reaches depends on the C standard that it was compiled for. */
#define SIGNAL_HOOK(name, flags)                                                                      \
    HOOK sighandler_t name(int number, sighandler_t handler) {                                        \
        return is_ours(number) ? replace_handler(number, handler, flags) : REAL(name)(number, handler); \
    }
SIGNAL_HOOK(signal, SA_RESTART)
SIGNAL_HOOK(bsd_signal, SA_RESTART)
SIGNAL_HOOK(sysv_signal, SA_RESETHAND | SA_NODEFER)
SIGNAL_HOOK(__sysv_signal, SA_RESETHAND | SA_NODEFER)

/* A trap in a thread that blocks its signal would end the process. */
HOOK int pthread_sigmask(int how, const sigset_t *set, sigset_t *previous) {
    if (!watching()) return REAL(pthread_sigmask)(how, set, previous);
    uint64_t before = believed_blocked, named = set ? *bits_of(set) & ours : 0;
    sigset_t allowed;
    if (set) allowed = *set, *bits_of(&allowed) &= how == SIG_UNBLOCK ? ~0ull : ~ours;
    int error = REAL(pthread_sigmask)(how, set ? &allowed : NULL, previous);
    if (error) return error;
    uint64_t after = how == SIG_BLOCK ? before | named : how == SIG_UNBLOCK ? before & ~named : named;
    if (set && after != before && is_own_process()) believed_blocked = after;
    if (previous) *bits_of(previous) |= before;
    return 0;
}

HOOK int sigprocmask(int how, const sigset_t *set, sigset_t *previous) {
    int error = pthread_sigmask(how, set, previous);
    return error ? (errno = error, -1) : 0;
}
