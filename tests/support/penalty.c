/* Makes every instruction that reads a subnormal take microseconds, unless DAZ is on (x86-64 Linux). */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum { DENORMAL_MASK = 0x100, SINGLE_STEP = 0x100 };

static struct sigaction previous_fpe, previous_trap;

static void step_over(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    registers->fpregs->mxcsr ^= DENORMAL_MASK;
    registers->gregs[REG_EFL] ^= SINGLE_STEP;
}

void penalty_on(void) {
    struct sigaction action = {.sa_flags = SA_SIGINFO, .sa_sigaction = step_over};
    sigaction(SIGFPE, &action, &previous_fpe);
    sigaction(SIGTRAP, &action, &previous_trap);
    _mm_setcsr(_mm_getcsr() & ~DENORMAL_MASK);
}

void penalty_off(void) {
    _mm_setcsr(_mm_getcsr() | DENORMAL_MASK);
    sigaction(SIGFPE, &previous_fpe, 0);
    sigaction(SIGTRAP, &previous_trap, 0);
}

__attribute__((constructor)) static void on_load(void) {
    if (getenv("SUBNORMAL_PENALTY")) penalty_on();
}
