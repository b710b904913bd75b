/* Counts the instructions that would stall an Intel core, by trapping them (x86-64 Linux).
 *
 * An armed thread has the denormal and underflow exceptions unmasked. On each trap the handler judges the operands,
 * and lets that one instruction run with the exceptions masked, so its result is exactly what it would have been.
 * Only a thread itself can change its masks, so others are asked to with a signal. probes/trap/ drives all this.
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

#include "trap_signals.h"

enum { TICK_NS = 500000 }; /* Linux rounds it up to its own tick */

/* Handlers walk the list at any moment, so a closed tally is kept for reuse and never freed. */
typedef struct Tally {
    struct Tally *next;
    _Atomic pthread_t owner; /* the thread that opened it, or 0 */
    bool alone;              /* whether other threads stay out of it */
    bool hides;              /* it counts nothing, and keeps its thread out of every earlier tally */
    uint64_t serial, cap, others_cap;
    _Atomic uint64_t stalls, free, met, wide, wide_halves;
    atomic_bool unseen;        /* a tick found one of its threads at work with the exceptions masked */
    const void *first_address; /* of the first stall, or until then of the first subnormal met for free */
    PyObject *on_first;
} Tally;

static Tally *_Atomic tallies;
static struct sigaction previous_fpe, previous_trap, previous_tick;
static atomic_bool prepared, paused;
static atomic_int last_request, last_obeyed;
static int widest_vector;

/* Used only by the synchronous handlers: a thread's first access may allocate. */
static _Thread_local bool stepping;

static bool is_full(const Tally *tally) { return tally->stalls >= tally->cap || tally->free >= tally->others_cap; }

/* Which tallies the calling thread adds to: its own if it has any, and otherwise everyone's. */
typedef struct {
    bool has_its_own;
    uint64_t hidden_up_to;
} View;

static View view_of_thread(void) {
    View view = {0};
    for (Tally *tally = tallies; tally; tally = tally->next) {
        if (tally->owner != pthread_self()) continue;
        view.has_its_own = true;
        if (tally->hides && tally->serial > view.hidden_up_to) view.hidden_up_to = tally->serial;
    }
    return view;
}

static bool adds_to(const Tally *tally, View view) {
    pthread_t owner = tally->owner;
    bool in_view = view.has_its_own ? owner == pthread_self() : owner && !tally->alone;
    return !paused && in_view && tally->serial > view.hidden_up_to && !is_full(tally);
}

static bool is_wanted(void) {
    View view = view_of_thread();
    for (Tally *tally = tallies; tally; tally = tally->next)
        if (adds_to(tally, view)) return true;
    return false;
}

static unsigned synced(unsigned mxcsr) { return is_wanted() ? mxcsr & ~EXCEPTION_MASKS : mxcsr | EXCEPTION_MASKS; }

static int call_on_first(void *argument) {
    Tally *tally = argument;
    if (!tally->on_first || !tally->first_address) return 0;
    PyObject *result = PyObject_CallNoArgs(tally->on_first);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void record(Event event, const void *address) {
    View view = view_of_thread();
    for (Tally *tally = tallies; tally; tally = tally->next) {
        if (!adds_to(tally, view)) continue;
        bool first;
        if (event.outcome == STALLS) {
            first = tally->stalls++ == 0;
            if (event.bytes == widest_vector) {
                tally->wide++;
                tally->wide_halves += event.halves;
            }
        } else {
            tally->free++;
            first = event.outcome == MEETS && tally->met++ == 0 && !tally->stalls;
        }
        if (first) tally->first_address = address;
        /* It takes a lock, which a thread stopped at a floating-point instruction does not hold. */
        if (first && tally->on_first) Py_AddPendingCall(call_on_first, tally);
    }
}

/* Gives a signal that is not ours to whoever had it before, such as faulthandler. */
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
    const uint8_t *address = (const uint8_t *)registers->gregs[REG_RIP];
    Instruction instruction = decode(address);
    record(judge(&instruction, registers), address);
    if (is_wanted()) stepping = let_it_run(registers, &instruction);
    else registers->fpregs->mxcsr |= EXCEPTION_MASKS;
}

static void on_fpe(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    int saved_errno = errno;
    if (info->si_code == SI_QUEUE && info->si_value.sival_ptr == &tallies) {
        if (!is_letting_one_run(registers)) { /* otherwise the sender asks again */
            *mxcsr = synced(*mxcsr);
            last_obeyed = info->si_errno;
        }
    } else if (is_a_trap(info, registers)) {
        on_trap(registers);
    } else {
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
    registers->fpregs->mxcsr = synced(registers->fpregs->mxcsr);
    registers->gregs[REG_EFL] &= ~SINGLE_STEP;
    stepping = false;
}

/* Catches a library that runs in an FP mode of its own and puts the caller's back, and arms it for the rest. */
static void on_tick(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    if (!is_a_tick(info)) {
        bool handled = previous_tick.sa_handler != SIG_DFL && previous_tick.sa_handler != SIG_IGN;
        if (handled) forward(&previous_tick, number, info, context);
    } else if (works_unseen(registers->fpregs->mxcsr) && can_arm(context)) {
        View view = view_of_thread();
        for (Tally *tally = tallies; tally; tally = tally->next)
            if (adds_to(tally, view)) tally->unseen = true;
        if (is_wanted()) registers->fpregs->mxcsr &= ~EXCEPTION_MASKS;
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

/* A child's counts reach no one, and children such as a DataLoader's take SIGFPE for themselves. */
static void disarm_child(void) {
    for (Tally *tally = tallies; tally; tally = tally->next) tally->cap = 0;
    if (handles(SIGFPE, on_fpe)) _mm_setcsr(_mm_getcsr() | EXCEPTION_MASKS);
    give_back_signals();
}

static PyObject *trap_take_signals(PyObject *self, PyObject *unused) {
    if (!atomic_exchange(&prepared, true)) {
        read_xsave_layout();
        map_detours();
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

/* Arms or disarms the calling thread, as the open tallies need. */
static PyObject *trap_sync(PyObject *self, PyObject *unused) {
    _mm_setcsr(synced(_mm_getcsr()));
    Py_RETURN_NONE;
}

/* The exceptions, of the two, that the calling thread has unmasked, after unmasking those given. */
static PyObject *trap_unmask(PyObject *self, PyObject *bits) {
    _mm_setcsr(_mm_getcsr() & ~(PyLong_AsUnsignedLongMask(bits) & EXCEPTION_MASKS));
    return PyLong_FromLong(~_mm_getcsr() & EXCEPTION_MASKS);
}

/* Whether something masked the exceptions while a tally needed the calling thread's traps. */
static PyObject *trap_was_masked(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(_mm_getcsr() & EXCEPTION_MASKS && is_wanted());
}

/* Asks another thread to do the same. */
static PyObject *trap_request_sync(PyObject *self, PyObject *args) {
    int thread;
    if (!PyArg_ParseTuple(args, "i", &thread)) return NULL;
    siginfo_t info = {.si_signo = SIGFPE, .si_code = SI_QUEUE, .si_errno = ++last_request};
    info.si_pid = getpid(), info.si_uid = getuid(), info.si_value.sival_ptr = &tallies;
    syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, SIGFPE, &info);
    Py_RETURN_NONE;
}

/* Returns the timer, or -1. */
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

static PyObject *trap_obeyed(PyObject *self, PyObject *unused) { return PyBool_FromLong(last_obeyed == last_request); }

static PyObject *open_tally(uint64_t cap, uint64_t others_cap, PyObject *on_first, bool alone, bool hides) {
    static uint64_t last_serial;
    Tally *tally = tallies;
    while (tally && tally->owner) tally = tally->next;
    if (!tally) {
        if (!(tally = calloc(1, sizeof *tally))) return PyErr_NoMemory();
        tally->next = tallies;
        tallies = tally;
    }
    PyObject *handle = PyCapsule_New(tally, "tally", NULL);
    if (!handle) return NULL;
    tally->alone = alone, tally->hides = hides;
    tally->serial = ++last_serial, tally->cap = cap, tally->others_cap = others_cap;
    tally->stalls = tally->free = tally->met = tally->wide = tally->wide_halves = 0;
    tally->first_address = NULL, tally->unseen = false;
    tally->on_first = on_first == Py_None ? NULL : Py_NewRef(on_first);
    tally->owner = pthread_self();
    return handle;
}

static PyObject *trap_open(PyObject *self, PyObject *args) {
    int alone;
    unsigned long long cap, others_cap;
    PyObject *on_first;
    if (!PyArg_ParseTuple(args, "KKOp", &cap, &others_cap, &on_first, &alone)) return NULL;
    return open_tally(cap, others_cap, on_first, alone, false);
}

/* Takes the calling thread out of the tallies that are open, until trap_close. */
static PyObject *trap_look_away(PyObject *self, PyObject *unused) { return open_tally(0, 0, Py_None, true, true); }

/* Returns the fields of a Reading (probes/trap/tally.py). */
static PyObject *trap_read(PyObject *self, PyObject *handle) {
    Tally *tally = PyCapsule_GetPointer(handle, "tally");
    if (!tally) return NULL;
    Dl_info library;
    const char *name = tally->first_address && dladdr(tally->first_address, &library) ? library.dli_fname : NULL;
    unsigned long long stalls = tally->stalls, free = tally->free, met = tally->met;
    unsigned long long wide = tally->wide, wide_halves = tally->wide_halves;
    return Py_BuildValue("KNyKKKK", stalls < tally->cap ? stalls : tally->cap, PyBool_FromLong(is_full(tally)), name,
                         free, met, wide, wide_halves);
}

static PyObject *trap_worked_unseen(PyObject *self, PyObject *handle) {
    Tally *tally = PyCapsule_GetPointer(handle, "tally");
    return tally ? PyBool_FromLong(tally->unseen) : NULL;
}

static PyObject *trap_close(PyObject *self, PyObject *handle) {
    Tally *tally = PyCapsule_GetPointer(handle, "tally");
    if (!tally) return NULL;
    tally->owner = 0;
    Py_CLEAR(tally->on_first);
    Py_RETURN_NONE;
}

PyMethodDef trap_methods[] = {
    {"trap_take_signals", trap_take_signals, METH_NOARGS, NULL},
    {"trap_give_back_signals", trap_give_back_signals, METH_NOARGS, NULL},
    {"trap_set_paused", trap_set_paused, METH_O, NULL},
    {"trap_sync", trap_sync, METH_NOARGS, NULL},
    {"trap_unmask", trap_unmask, METH_O, NULL},
    {"trap_was_masked", trap_was_masked, METH_NOARGS, NULL},
    {"trap_request_sync", trap_request_sync, METH_VARARGS, NULL},
    {"trap_start_ticks", trap_start_ticks, METH_VARARGS, NULL},
    {"trap_stop_ticks", trap_stop_ticks, METH_VARARGS, NULL},
    {"trap_worked_unseen", trap_worked_unseen, METH_O, NULL},
    {"trap_obeyed", trap_obeyed, METH_NOARGS, NULL},
    {"trap_open", trap_open, METH_VARARGS, NULL},
    {"trap_look_away", trap_look_away, METH_NOARGS, NULL},
    {"trap_read", trap_read, METH_O, NULL},
    {"trap_close", trap_close, METH_O, NULL},
    {NULL},
};

#else

PyMethodDef trap_methods[] = {{NULL}};

#endif
