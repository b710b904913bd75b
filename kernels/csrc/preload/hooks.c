/* Overrides the C library functions through which a program could disturb the count of `layerlag run`.
 *
 * That command counts slow subnormal arithmetic by "arming" each thread: it unmasks the exceptions that subnormals
 * raise, so that each such instruction raises SIGFPE (a trap). The overridden functions are those that set signal
 * handlers, masks and stacks, start threads, reset the floating-point environment or unload code.
 */
#include "preload.h"

#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include <xmmintrin.h>

#include "code_cache.h"
#include "counter.h"
#include "mappings.h"
#include "process.h"
#include "shared_counts.h"
#include "signals.h"
#include "trap/handler.h"

static bool is_intercepted(int number) { return ensure_counting() && is_taken(number); }

HOOK int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
    return (is_intercepted(number) ? emulate_sigaction : REAL(sigaction))(number, action, previous);
}

static sighandler_t replace_handler(int number, sighandler_t handler, int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    sigaction(number, &action, &action);
    return action.sa_handler;
}

/* A call of signal() reaches one of these four, depending on the C standard that the program was compiled for. */
#define SIGNAL_HOOK(name, flags)                                                                               \
    HOOK sighandler_t name(int number, sighandler_t handler) {                                                 \
        return is_intercepted(number) ? replace_handler(number, handler, flags) : REAL(name)(number, handler); \
    }
SIGNAL_HOOK(signal, SA_RESTART)
SIGNAL_HOOK(bsd_signal, SA_RESTART)
SIGNAL_HOOK(sysv_signal, SA_RESETHAND | SA_NODEFER)
SIGNAL_HOOK(__sysv_signal, SA_RESETHAND | SA_NODEFER)

HOOK int pthread_sigmask(int how, const sigset_t *set, sigset_t *previous) {
    return (ensure_counting() ? emulate_sigmask : REAL(pthread_sigmask))(how, set, previous);
}

HOOK int sigprocmask(int how, const sigset_t *set, sigset_t *previous) {
    int error = pthread_sigmask(how, set, previous);
    return error ? (errno = error, -1) : 0;
}

HOOK int sigaltstack(const stack_t *stack, stack_t *previous) {
    return (ensure_counting() ? emulate_sigaltstack : REAL(sigaltstack))(stack, previous);
}

typedef struct {
    void *(*function)(void *), *argument;
    uint64_t blocked;
} Start;

static void *run_thread(void *allocated) {
    Start start = *(Start *)allocated;
    free(allocated);
    unblock_taken_signals(start.blocked);
    begin_thread();
    return start.function(start.argument);
}

HOOK int pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*function)(void *), void *argument) {
    if (!ensure_counting()) return REAL(pthread_create)(thread, options, function, argument);
    Start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (Start){function, argument, blocked_by_program()};
    int error = REAL(pthread_create)(thread, options, run_thread, start);
    if (error) free(start);
    return error;
}

/* The C library runs a SIGEV_THREAD timer's function on a thread of its own with every signal blocked, where a trap
 * would end the process. That thread inherits the caller's FP mode, so the caller is disarmed while it is created. */
HOOK int timer_create(clockid_t clock, struct sigevent *event, timer_t *timer) {
    if (!ensure_counting() || !event || event->sigev_notify != SIGEV_THREAD)
        return REAL(timer_create)(clock, event, timer);
    shared->gaps |= GAP_HELPER_THREAD;
    uint64_t mask = change_mask(SIG_BLOCK, 1ull << (TICK_SIGNAL - 1));
    _mm_setcsr(_mm_getcsr() | EXCEPTION_MASKS);
    int result = REAL(timer_create)(clock, event, timer);
    arm();
    change_mask(SIG_SETMASK, mask);
    return result;
}

/* These functions can mask the exceptions, so the thread is armed again after each. */
#define REARMING(name, Argument)               \
    HOOK int name(Argument argument) {         \
        check_thread();                        \
        int result = REAL(name)(argument);     \
        if (shared) arm();                     \
        return result;                         \
    }
REARMING(fesetenv, const fenv_t *)
REARMING(feupdateenv, const fenv_t *)
REARMING(feholdexcept, fenv_t *)
REARMING(fedisableexcept, int)
#ifdef FE_DFL_MODE
REARMING(fesetmode, const femode_t *)
#endif

/* The sampler runs from copies of the program's code (code_cache.c). The copies of an unloaded library must be dropped,
 * since another library may later be loaded at the same addresses. */
HOOK int dlclose(void *library) {
    int result = REAL(dlclose)(library);
    uint64_t mask = change_mask(SIG_BLOCK, ~0ull);
    lock();
    if (refresh_mappings()) forget_copies();
    unlock();
    change_mask(SIG_SETMASK, mask);
    return result;
}
