/* Keeps threads armed: new ones, and those that reset their floating-point environment. */
#include "preload.h"

#include <fenv.h>
#include <pthread.h>
#include <stdlib.h>
#include <xmmintrin.h>

#include "trap_signals.h"

typedef struct {
    void *(*function)(void *), *argument;
    uint64_t blocked;
} Start;

static void *run_thread(void *allocated) {
    Start start = *(Start *)allocated;
    free(allocated);
    unblock_ours(start.blocked);
    begin_thread();
    return start.function(start.argument);
}

HOOK int pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*function)(void *), void *argument) {
    if (!watching()) return REAL(pthread_create)(thread, options, function, argument);
    Start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    *start = (Start){function, argument, blocked_by_program()};
    int error = REAL(pthread_create)(thread, options, run_thread, start);
    if (error) free(start);
    return error;
}

/* The C library runs such a timer's function on a thread of its own, with every signal blocked. */
HOOK int timer_create(clockid_t clock, struct sigevent *event, timer_t *timer) {
    if (!watching() || !event || event->sigev_notify != SIGEV_THREAD) return REAL(timer_create)(clock, event, timer);
    ledger->gaps |= GAP_HELPER_THREAD;
    uint64_t mask = change_mask(SIG_BLOCK, 1ull << (TICK_SIGNAL - 1));
    _mm_setcsr(_mm_getcsr() | EXCEPTION_MASKS);
    int result = REAL(timer_create)(clock, event, timer);
    arm();
    change_mask(SIG_SETMASK, mask);
    return result;
}

#define REARMING(name, Argument)               \
    HOOK int name(Argument argument) {         \
        check_thread();                        \
        int result = REAL(name)(argument);     \
        if (ledger) arm();                     \
        return result;                         \
    }
REARMING(fesetenv, const fenv_t *)
REARMING(feupdateenv, const fenv_t *)
REARMING(feholdexcept, fenv_t *)
REARMING(fedisableexcept, int)
#ifdef FE_DFL_MODE
REARMING(fesetmode, const femode_t *)
#endif
