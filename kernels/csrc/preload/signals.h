/* Takes over signals for the counter (counter.c), which counts slow subnormal instructions by making each raise SIGFPE.
 * The program still sees the handlers and mask that it set. A signal is "taken" once take_signal is called for it.
 *
 * A signal mask is a uint64_t in the kernel's layout: bit n - 1 stands for signal n.
 */
#pragma once

#include "preload.h"

typedef void Handler(int, siginfo_t *, void *);

/* Installs `handler`, and keeps the handler that it replaces as the program's. */
void take_signal(int number, Handler *handler);
bool is_taken(int number);
bool still_handles(int number, Handler *handler);

/* Handles a taken signal that the counter did not cause, as the kernel would have with the program's handler. */
void forward_signal(int number, siginfo_t *info, ucontext_t *context);

/* Changes the thread's real mask, bypassing this library's override of pthread_sigmask. Returns the previous mask. */
uint64_t change_mask(int how, uint64_t bits);

/* Unblocks the taken signals. Any of them that was blocked, or is in `blocked`, still looks blocked to the program. */
void unblock_taken_signals(uint64_t blocked);
uint64_t blocked_by_program(void);

/* sigaction for a taken signal: records the program's handler, and leaves the counter's installed. */
int emulate_sigaction(int number, const struct sigaction *action, struct sigaction *previous);

/* pthread_sigmask that only pretends to block the taken signals. If SIGFPE were really blocked, the next instruction to
 * raise it would end the process. */
int emulate_sigmask(int how, const sigset_t *set, sigset_t *previous);

/* sigaltstack that puts a larger stack in the place of a small one, since the counter's handlers run on it too. The
 * program still sees the stack that it set. free_signal_stack frees the larger stack when its thread ends. */
int emulate_sigaltstack(const stack_t *stack, stack_t *previous);
void free_signal_stack(void);
