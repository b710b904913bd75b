/* Counts the instructions that meet a subnormal, by trapping them (x86-64 Linux).
 *
 * An armed thread has the denormal and underflow exceptions unmasked. On each trap the handler masks them and
 * single-steps the instruction, so its result is exactly what it would have been. Only a thread itself can
 * change its masks, so others are asked to with a signal. probes/trap/ drives all this.
 */
#include "native.h"

#if defined(__x86_64__) && defined(__linux__)
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "trap_decode.h"

enum { DENORMAL_FLAG = 0x2, EXCEPTION_MASKS = 0x900, SINGLE_STEP = 0x100, SIMD_EXCEPTION = 19, MOST_TALLIES = 64 };

typedef struct {
    atomic_int owner; /* the thread that opened it, or 0 */
    int kinds;
    uint64_t cap, others_cap;
    _Atomic uint64_t total, others;
    void *first_address;
    PyObject *on_first;
} Tally;

static Tally tallies[MOST_TALLIES];
static struct sigaction previous_fpe, previous_trap;
static atomic_bool prepared, paused;
static atomic_int last_request, last_obeyed;

/* Used only by the synchronous handlers: a thread's first access may allocate. */
static _Thread_local struct {
    const uint8_t *address;
    unsigned earlier_flag;
} stepping;

static int thread_id(void) { return syscall(SYS_gettid); }

static bool is_full(const Tally *tally) { return tally->total >= tally->cap || tally->others >= tally->others_cap; }

/* The tallies that a thread adds to, as bits: its own if it has any, and otherwise everyone's. */
static uint64_t tallies_of(int thread) {
    uint64_t own = 0, with_room = 0;
    for (int i = 0; i < MOST_TALLIES; i++) {
        int owner = tallies[i].owner;
        if (owner == thread) own |= 1ull << i;
        if (owner && !is_full(&tallies[i])) with_room |= 1ull << i;
    }
    return paused ? 0 : own ? own & with_room : with_room;
}

static unsigned synced(unsigned mxcsr, int thread) {
    return tallies_of(thread) ? mxcsr & ~EXCEPTION_MASKS : mxcsr | EXCEPTION_MASKS;
}

static int call_on_first(void *argument) {
    Tally *tally = argument;
    if (!tally->on_first || !tally->total) return 0;
    PyObject *result = PyObject_CallNoArgs(tally->on_first);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void record(int kind, const void *address, int thread) {
    for (uint64_t bits = tallies_of(thread); bits; bits &= bits - 1) {
        Tally *tally = &tallies[__builtin_ctzll(bits)];
        if (!(kind & tally->kinds)) {
            tally->others++;
        } else if (tally->total++ == 0) {
            tally->first_address = (void *)address;
            /* It takes a lock, which a thread stopped at a floating-point instruction does not hold. */
            if (tally->on_first) Py_AddPendingCall(call_on_first, tally);
        }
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

static void on_fpe(int number, siginfo_t *info, void *context) {
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    int saved_errno = errno;
    if (info->si_code == SI_QUEUE && info->si_value.sival_ptr == tallies) {
        /* In the middle of a step the masks must stay. The sender asks again. */
        if (!(registers->gregs[REG_EFL] & SINGLE_STEP)) {
            *mxcsr = synced(*mxcsr, thread_id());
            last_obeyed = info->si_errno;
        }
    } else if (info->si_code == FPE_FLTUND && registers->gregs[REG_TRAPNO] == SIMD_EXCEPTION) {
        stepping.address = (const uint8_t *)registers->gregs[REG_RIP];
        stepping.earlier_flag = *mxcsr & DENORMAL_FLAG;
        *mxcsr = (*mxcsr | EXCEPTION_MASKS) & ~DENORMAL_FLAG;
        registers->gregs[REG_EFL] |= SINGLE_STEP;
    } else {
        forward(&previous_fpe, number, info, context);
    }
    errno = saved_errno;
}

static void on_step(int number, siginfo_t *info, void *context) {
    if (info->si_code != TRAP_TRACE || !stepping.address) {
        forward(&previous_trap, number, info, context);
        return;
    }
    mcontext_t *registers = &((ucontext_t *)context)->uc_mcontext;
    unsigned *mxcsr = &registers->fpregs->mxcsr;
    int saved_errno = errno, thread = thread_id();
    Instruction trapped = decode(stepping.address);
    /* An add that absorbs a subnormal, as a dead channel's variance plus epsilon does, is free and leaves none. */
    bool read_one = trapped.kind == MULTIPLY && *mxcsr & DENORMAL_FLAG;
    bool met = read_one || (trapped.kind && wrote_a_subnormal((uint8_t *)registers->fpregs, trapped));
    record(met ? trapped.kind : 0, stepping.address, thread);
    *mxcsr = synced(*mxcsr | stepping.earlier_flag, thread);
    registers->gregs[REG_EFL] &= ~SINGLE_STEP;
    stepping.address = NULL;
    errno = saved_errno;
}

typedef void Handler(int, siginfo_t *, void *);

static bool handles(int number, Handler *handler) {
    struct sigaction current;
    return sigaction(number, NULL, &current) == 0 && current.sa_sigaction == handler;
}

static void take(int number, Handler *handler, struct sigaction *previous) {
    struct sigaction action = {.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK, .sa_sigaction = handler};
    sigaddset(&action.sa_mask, SIGFPE);
    if (!handles(number, handler)) sigaction(number, &action, previous);
}

static void give_back_signals(void) {
    if (handles(SIGFPE, on_fpe)) sigaction(SIGFPE, &previous_fpe, NULL);
    if (handles(SIGTRAP, on_step)) sigaction(SIGTRAP, &previous_trap, NULL);
}

/* A child's counts reach no one, and children such as a DataLoader's take SIGFPE for themselves. */
static void disarm_child(void) {
    for (int i = 0; i < MOST_TALLIES; i++) tallies[i].cap = 0;
    if (handles(SIGFPE, on_fpe)) _mm_setcsr(_mm_getcsr() | EXCEPTION_MASKS);
    give_back_signals();
}

static PyObject *trap_take_signals(PyObject *self, PyObject *unused) {
    if (!atomic_exchange(&prepared, true)) {
        read_xsave_layout();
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
    _mm_setcsr(synced(_mm_getcsr(), thread_id()));
    Py_RETURN_NONE;
}

/* Asks another thread to do the same. */
static PyObject *trap_request_sync(PyObject *self, PyObject *args) {
    int thread;
    if (!PyArg_ParseTuple(args, "i", &thread)) return NULL;
    siginfo_t info = {.si_signo = SIGFPE, .si_code = SI_QUEUE, .si_errno = ++last_request};
    info.si_pid = getpid(), info.si_uid = getuid(), info.si_value.sival_ptr = tallies;
    syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, SIGFPE, &info);
    Py_RETURN_NONE;
}

static PyObject *trap_obeyed(PyObject *self, PyObject *unused) { return PyBool_FromLong(last_obeyed == last_request); }

static PyObject *trap_open(PyObject *self, PyObject *args) {
    int kinds;
    unsigned long long cap, others_cap;
    PyObject *on_first;
    if (!PyArg_ParseTuple(args, "iKKO", &kinds, &cap, &others_cap, &on_first)) return NULL;
    for (int i = 0; i < MOST_TALLIES; i++) {
        Tally *tally = &tallies[i];
        if (tally->owner) continue;
        tally->kinds = kinds, tally->cap = cap, tally->others_cap = others_cap;
        tally->total = 0;
        tally->others = 0;
        tally->first_address = NULL;
        tally->on_first = on_first == Py_None ? NULL : Py_NewRef(on_first);
        tally->owner = thread_id();
        return PyLong_FromLong(i);
    }
    return PyErr_Format(PyExc_RecursionError, "more than %d counts are open", MOST_TALLIES);
}

static Tally *tally_at(PyObject *index) {
    size_t i = PyLong_AsSize_t(index);
    if (i < MOST_TALLIES) return &tallies[i];
    PyErr_SetString(PyExc_IndexError, "no such tally");
    return NULL;
}

/* Returns the total, whether a cap was reached, and the file name of the library with the first event. */
static PyObject *trap_read(PyObject *self, PyObject *index) {
    Tally *tally = tally_at(index);
    if (!tally) return NULL;
    Dl_info library;
    const char *name = tally->first_address && dladdr(tally->first_address, &library) ? library.dli_fname : NULL;
    unsigned long long total = tally->total;
    return Py_BuildValue("KNy", total < tally->cap ? total : tally->cap, PyBool_FromLong(is_full(tally)), name);
}

static PyObject *trap_close(PyObject *self, PyObject *index) {
    Tally *tally = tally_at(index);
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
    {"trap_request_sync", trap_request_sync, METH_VARARGS, NULL},
    {"trap_obeyed", trap_obeyed, METH_NOARGS, NULL},
    {"trap_open", trap_open, METH_VARARGS, NULL},
    {"trap_read", trap_read, METH_O, NULL},
    {"trap_close", trap_close, METH_O, NULL},
    {NULL},
};

#else

PyMethodDef trap_methods[] = {{NULL}};

#endif
