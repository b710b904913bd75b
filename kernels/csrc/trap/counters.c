/* Counts this process's stalls: the instructions that would take an Intel core's slow path on a subnormal. This works
 * on x86-64 Linux only, and its Python side is in probes/trap/.
 *
 * A thread is "armed" when its denormal and underflow exceptions are unmasked, so that an instruction that meets a
 * subnormal raises SIGFPE (a "trap"). The handler classifies the instruction by its operands and adds it to the open
 * counters. It then lets that one instruction run with the exceptions masked, so its result is unchanged.
 *
 * Only a thread itself can change its masks, so other threads are sent a signal that asks them to. During a count of
 * all threads, each also gets a periodic timer signal (a "tick"), whose handler checks that it is still armed.
 */
#include "native.h"

#if defined(__x86_64__) && defined(__linux__)
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "trap/handler.h"

enum { TICK_NS = 500000 }; /* the period of the ticks; Linux rounds it up to its scheduler's period */

/* One running count. A signal handler may walk the list of counters at any moment, so a closed counter stays in the
 * list to be reused, and is never freed. */
typedef struct Counter {
    struct Counter *next;
    _Atomic pthread_t owner; /* the thread that opened it, or 0 if it is closed */
    bool alone;              /* whether only the owner's instructions count */
    /* If set, this counter counts nothing, and keeps its owner from adding to the counters opened before it. */
    bool excludes;
    /* `serial` numbers the counters in the order of opening. Counting stops at `cap` stalls or `free_cap` other
     * traps. */
    uint64_t serial, cap, free_cap;
    /* `free` counts the traps that are not stalls, and `met` those of them that computed with a subnormal. `wide`
     * counts the stalls in this CPU's widest vectors. `wide_halves` is how many those would be at half that width. */
    _Atomic uint64_t stalls, free, met, wide, wide_halves;
    atomic_int found_by_ticks; /* a set of the bits below */
    const void *first_address; /* the first instruction that stalled or, if none has, the first counted in `met` */
    PyObject *on_first;        /* a Python function to call after `first_address` is set, or NULL */
} Counter;

/* What a tick can find. RAN_MASKED: a counted thread was computing with the exceptions masked. UNWATCHED_STALL: it was
 * at one of the few instructions that stall without raising SIGFPE, such as x87 arithmetic, and no patch checks it. */
enum { RAN_MASKED = 1, UNWATCHED_STALL = 2 };

static Counter *_Atomic counters;
static struct sigaction previous_fpe, previous_trap, previous_tick;
static atomic_bool prepared, paused;
static atomic_int last_request, last_acknowledged;
static int widest_vector;

/* Whether this thread is single-stepping a trapped instruction. Handlers of asynchronous signals must not touch this,
 * since a thread's first access to a thread-local variable may allocate memory. */
static _Thread_local bool stepping;

static bool is_full(const Counter *counter) {
    return counter->stalls >= counter->cap || counter->free >= counter->free_cap;
}

/* Says which counters a thread adds to: its own if it has opened any, and otherwise other threads' counters that
 * are not `alone`. Counters whose serial is at most `excluded_up_to` are left out. */
typedef struct {
    bool has_its_own;
    uint64_t excluded_up_to;
} View;

static View view_of_thread(void) {
    View view = {0};
    for (Counter *counter = counters; counter; counter = counter->next) {
        if (counter->owner != pthread_self()) continue;
        view.has_its_own = true;
        if (counter->excludes && counter->serial > view.excluded_up_to) view.excluded_up_to = counter->serial;
    }
    return view;
}

static bool adds_to(const Counter *counter, View view) {
    pthread_t owner = counter->owner;
    bool in_view = view.has_its_own ? owner == pthread_self() : owner && !counter->alone;
    return !paused && in_view && counter->serial > view.excluded_up_to && !is_full(counter);
}

static bool should_be_armed(void) {
    View view = view_of_thread();
    for (Counter *counter = counters; counter; counter = counter->next)
        if (adds_to(counter, view)) return true;
    return false;
}

static unsigned with_current_masks(unsigned mxcsr) {
    return should_be_armed() ? mxcsr & ~EXCEPTION_MASKS : mxcsr | EXCEPTION_MASKS;
}

static int call_on_first(void *argument) {
    Counter *counter = argument;
    if (!counter->on_first || !counter->first_address) return 0;
    PyObject *result = PyObject_CallNoArgs(counter->on_first);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void record(Event event, const void *address) {
    View view = view_of_thread();
    for (Counter *counter = counters; counter; counter = counter->next) {
        if (!adds_to(counter, view)) continue;
        bool first;
        if (event.outcome == STALLS) {
            first = counter->stalls++ == 0;
            if (event.bytes == widest_vector) {
                counter->wide++;
                counter->wide_halves += event.halves;
            }
        } else {
            counter->free++;
            first = event.outcome == FREE_SUBNORMAL && counter->met++ == 0 && !counter->stalls;
        }
        if (first) counter->first_address = address;
        /* Py_AddPendingCall takes a lock. That is safe here: no thread holds it at a floating-point instruction. */
        if (first && counter->on_first) Py_AddPendingCall(call_on_first, counter);
    }
}

/* Passes a signal that this file did not cause to the previous handler, such as faulthandler's. */
static void forward(const struct sigaction *previous, int number, siginfo_t *info, void *context) {
    if (previous->sa_handler == SIG_IGN && info->si_code <= 0) return;
    if (previous->sa_handler == SIG_DFL || previous->sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (previous->sa_flags & SA_SIGINFO) {
        previous->sa_sigaction(number, info, context);
    } else {
        previous->sa_handler(number);
    }
}

static void on_trap(mcontext_t *registers) {
    uintptr_t address = registers->gregs[REG_RIP];
    Instruction instruction = decode((const uint8_t *)address);
    record(classify_trap(&instruction, registers, address), (const void *)original_address(address));
    if (is_a_check(address)) skip_check(registers, &instruction, should_be_armed());
    else if (should_be_armed()) stepping = run_once_masked(registers, &instruction);
    else registers->fpregs->mxcsr |= EXCEPTION_MASKS;
}

static void on_fpe(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    int saved_errno = errno;
    if (info->si_code == SI_QUEUE && info->si_value.sival_ptr == &counters) {
        if (!is_changing_masks(registers)) { /* if this is skipped, the sender repeats its request */
            *mxcsr = with_current_masks(*mxcsr);
            last_acknowledged = info->si_errno;
        }
    } else if (is_a_trap(info, registers)) {
        on_trap(registers);
    } else if (is_a_simd_exception(info, registers) && is_a_check(registers->gregs[REG_RIP])) {
        /* A "check" is an extra instruction in patched code (see patches.h). Its exceptions are never the program's
         * own. */
        on_trap(registers);
    } else {
        if (is_a_simd_exception(info, registers)) cancel_masked_run(registers, info, &stepping);
        forward(&previous_fpe, number, info, context);
    }
    errno = saved_errno;
}

static void on_step(int number, siginfo_t *info, void *context) {
    if (info->si_code != TRAP_TRACE || !stepping) {
        forward(&previous_trap, number, info, context);
        return;
    }
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    registers->fpregs->mxcsr = with_current_masks(registers->fpregs->mxcsr);
    registers->gregs[REG_EFL] &= ~SINGLE_STEP;
    stepping = false;
}

static void record_found_by_tick(int found) {
    View view = view_of_thread();
    for (Counter *counter = counters; counter; counter = counter->next)
        if (adds_to(counter, view)) counter->found_by_ticks |= found;
}

/* Handles a tick, which detects work that the traps miss. If a library has masked the exceptions, this arms its thread
 * again. */
static void on_tick(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    if (!is_a_tick(info)) {
        bool handled = previous_tick.sa_handler != SIG_DFL && previous_tick.sa_handler != SIG_IGN;
        if (handled) forward(&previous_tick, number, info, context);
    } else if (computed_while_masked(registers->fpregs->mxcsr) && can_arm(context)) {
        record_found_by_tick(RAN_MASKED);
        if (should_be_armed()) registers->fpregs->mxcsr &= ~EXCEPTION_MASKS;
    } else if (is_at_an_unwatched_stall(registers)) {
        record_found_by_tick(UNWATCHED_STALL);
        record((Event){STALLS}, (const void *)registers->gregs[REG_RIP]);
    }
}

typedef void Handler(int, siginfo_t *, void *);

static bool handles(int number, Handler *handler) {
    struct sigaction current;
    return sigaction(number, NULL, &current) == 0 && current.sa_sigaction == handler;
}

static void take(int number, Handler *handler, struct sigaction *previous) {
    struct sigaction action = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK, .sa_sigaction = handler};
    sigaddset(&action.sa_mask, SIGFPE);
    sigaddset(&action.sa_mask, TICK_SIGNAL);
    if (!handles(number, handler)) sigaction(number, &action, previous);
}

static void give_back_signals(void) {
    if (handles(SIGFPE, on_fpe)) sigaction(SIGFPE, &previous_fpe, NULL);
    if (handles(SIGTRAP, on_step)) sigaction(SIGTRAP, &previous_trap, NULL);
    if (handles(TICK_SIGNAL, on_tick)) sigaction(TICK_SIGNAL, &previous_tick, NULL);
}

/* Stops counting in a forked child. No one would read its counts, and some children, such as the workers of a torch
 * DataLoader, install a SIGFPE handler of their own. */
static void disarm_child(void) {
    for (Counter *counter = counters; counter; counter = counter->next) counter->cap = 0;
    if (handles(SIGFPE, on_fpe)) _mm_setcsr(_mm_getcsr() | EXCEPTION_MASKS);
    give_back_signals();
}

static PyObject *trap_take_signals(PyObject *self, PyObject *unused) {
    if (!atomic_exchange(&prepared, true)) {
        read_xsave_layout();
        map_trampolines();
        widest_vector = __builtin_cpu_supports("avx512f") ? 64 : __builtin_cpu_supports("avx") ? 32 : 16;
        pthread_atfork(NULL, NULL, disarm_child);
    }
    take(SIGTRAP, on_step, &previous_trap);
    take(SIGFPE, on_fpe, &previous_fpe);
    Py_RETURN_NONE;
}

static PyObject *trap_give_back_signals(PyObject *self, PyObject *unused) {
    give_back_signals();
    Py_RETURN_NONE;
}

static PyObject *trap_set_paused(PyObject *self, PyObject *value) {
    paused = value == Py_True;
    Py_RETURN_NONE;
}

static PyObject *trap_set_patched(PyObject *self, PyObject *value) {
    set_patched(value == Py_True);
    Py_RETURN_NONE;
}

/* Arms or disarms the calling thread, as the open counters need. */
static PyObject *trap_sync(PyObject *self, PyObject *unused) {
    _mm_setcsr(with_current_masks(_mm_getcsr()));
    Py_RETURN_NONE;
}

/* Unmasks the given exceptions. Returns which of the denormal and underflow exceptions are now unmasked. */
static PyObject *trap_unmask(PyObject *self, PyObject *bits) {
    _mm_setcsr(_mm_getcsr() & ~(PyLong_AsUnsignedLongMask(bits) & EXCEPTION_MASKS));
    return PyLong_FromLong(~_mm_getcsr() & EXCEPTION_MASKS);
}

/* Whether something masked the exceptions while a counter needed the calling thread's traps. */
static PyObject *trap_was_masked(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(_mm_getcsr() & EXCEPTION_MASKS && should_be_armed());
}

/* Sends another thread a signal that makes it arm or disarm itself, as trap_sync does. */
static PyObject *trap_request_sync(PyObject *self, PyObject *args) {
    int thread;
    if (!PyArg_ParseTuple(args, "i", &thread)) return NULL;
    siginfo_t info = {.si_signo = SIGFPE, .si_code = SI_QUEUE, .si_errno = ++last_request};
    info.si_pid = getpid(), info.si_uid = getuid(), info.si_value.sival_ptr = &counters;
    syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, SIGFPE, &info);
    Py_RETURN_NONE;
}

/* Starts a thread's ticks. Returns the timer's id, or -1. */
static PyObject *trap_start_ticks(PyObject *self, PyObject *args) {
    int thread;
    if (!PyArg_ParseTuple(args, "i", &thread)) return NULL;
    take(TICK_SIGNAL, on_tick, &previous_tick);
    return PyLong_FromLong(start_ticks(thread, TICK_NS));
}

static PyObject *trap_stop_ticks(PyObject *self, PyObject *args) {
    int timer;
    if (!PyArg_ParseTuple(args, "i", &timer)) return NULL;
    stop_ticks(timer);
    Py_RETURN_NONE;
}

/* Whether the thread that was sent the last trap_request_sync has acted on it. */
static PyObject *trap_sync_acknowledged(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(last_acknowledged == last_request);
}

static PyObject *open_counter(uint64_t cap, uint64_t free_cap, PyObject *on_first, bool alone, bool excludes) {
    static uint64_t last_serial;
    Counter *counter = counters;
    while (counter && counter->owner) counter = counter->next;
    if (!counter) {
        if (!(counter = calloc(1, sizeof *counter))) return PyErr_NoMemory();
        counter->next = counters;
        counters = counter;
    }
    PyObject *handle = PyCapsule_New(counter, "counter", NULL);
    if (!handle) return NULL;
    counter->alone = alone, counter->excludes = excludes;
    counter->serial = ++last_serial, counter->cap = cap, counter->free_cap = free_cap;
    counter->stalls = counter->free = counter->met = counter->wide = counter->wide_halves = 0;
    counter->first_address = NULL, counter->found_by_ticks = 0;
    counter->on_first = on_first == Py_None ? NULL : Py_NewRef(on_first);
    counter->owner = pthread_self();
    return handle;
}

static PyObject *trap_open(PyObject *self, PyObject *args) {
    int alone;
    unsigned long long cap, free_cap;
    PyObject *on_first;
    if (!PyArg_ParseTuple(args, "KKOp", &cap, &free_cap, &on_first, &alone)) return NULL;
    return open_counter(cap, free_cap, on_first, alone, false);
}

/* Stops the calling thread from adding to the counters that are open now, until the result is passed to trap_close. */
static PyObject *trap_exclude_thread(PyObject *self, PyObject *unused) {
    return open_counter(0, 0, Py_None, true, true);
}

/* Returns (stalls, is_full, the library that holds first_address, free, met, wide, wide_halves). These are the first
 * fields of a TrapCount in probes/trap/counter.py. */
static PyObject *trap_read(PyObject *self, PyObject *handle) {
    Counter *counter = PyCapsule_GetPointer(handle, "counter");
    if (!counter) return NULL;
    Dl_info library;
    const char *name = counter->first_address && dladdr(counter->first_address, &library) ? library.dli_fname : NULL;
    unsigned long long stalls = counter->stalls, free = counter->free, met = counter->met;
    unsigned long long wide = counter->wide, wide_halves = counter->wide_halves;
    return Py_BuildValue("KNyKKKK", stalls < counter->cap ? stalls : counter->cap, PyBool_FromLong(is_full(counter)),
                         name, free, met, wide, wide_halves);
}

static PyObject *trap_found_by_ticks(PyObject *self, PyObject *handle) {
    Counter *counter = PyCapsule_GetPointer(handle, "counter");
    return counter ? PyLong_FromLong(counter->found_by_ticks) : NULL;
}

static PyObject *trap_close(PyObject *self, PyObject *handle) {
    Counter *counter = PyCapsule_GetPointer(handle, "counter");
    if (!counter) return NULL;
    counter->owner = 0;
    Py_CLEAR(counter->on_first);
    Py_RETURN_NONE;
}

PyMethodDef trap_methods[] = {
    {"trap_take_signals", trap_take_signals, METH_NOARGS, NULL},
    {"trap_give_back_signals", trap_give_back_signals, METH_NOARGS, NULL},
    {"trap_set_paused", trap_set_paused, METH_O, NULL},
    {"trap_set_patched", trap_set_patched, METH_O, NULL},
    {"trap_sync", trap_sync, METH_NOARGS, NULL},
    {"trap_unmask", trap_unmask, METH_O, NULL},
    {"trap_was_masked", trap_was_masked, METH_NOARGS, NULL},
    {"trap_request_sync", trap_request_sync, METH_VARARGS, NULL},
    {"trap_start_ticks", trap_start_ticks, METH_VARARGS, NULL},
    {"trap_stop_ticks", trap_stop_ticks, METH_VARARGS, NULL},
    {"trap_found_by_ticks", trap_found_by_ticks, METH_O, NULL},
    {"trap_sync_acknowledged", trap_sync_acknowledged, METH_NOARGS, NULL},
    {"trap_open", trap_open, METH_VARARGS, NULL},
    {"trap_exclude_thread", trap_exclude_thread, METH_NOARGS, NULL},
    {"trap_read", trap_read, METH_O, NULL},
    {"trap_close", trap_close, METH_O, NULL},
    {NULL},
};

#else

PyMethodDef trap_methods[] = {{NULL}};

#endif
