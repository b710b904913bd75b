/* The library that `layerlag run` preloads into a program and its children (x86-64 Linux).
 *
 * Most of it runs inside signal handlers, in a program that knows nothing of it: it allocates nothing, keeps no
 * file open and prints nothing. What it learns goes straight to shared memory, which a crash can't lose.
 */
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

/* A function that stands in for the C library's, and the one that it hides. */
#define HOOK __attribute__((visibility("default")))
#define REAL(name)                                    \
    ({                                                \
        static void *found;                           \
        if (!found) found = dlsym(RTLD_NEXT, #name);  \
        (__typeof__(&name))found;                     \
    })
/* At a fixed distance from %fs in every thread, so using it never allocates. */
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))

static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static inline uint64_t hash_of(const char *text) {
    uint64_t hash = 0;
    while (*text) hash = mix(hash, *text++);
    return hash;
}

/* ledger.c. probes/trap/ledger.py mirrors these types. */
enum { PLACES = 1 << 15, LAUNCHES = 1 << 18, TEXT = 496 };
typedef enum { GAP_MASKED = 1, GAP_COSTLY = 2, GAP_OWN_TRAPS = 4, GAP_HELPER_THREAD = 8, GAP_SIGNAL_TAKEN = 16 } Gap;
typedef enum { LAUNCHED = 1, FAILED, ARRIVED } LaunchKind;

typedef struct {
    _Atomic uint64_t stalls;
    uint64_t offset, line; /* the offset is in the library's file */
    char library[TEXT], script[TEXT];
} Place;

typedef struct {
    uint32_t kind, process;
    char program[TEXT / 2];
} Launch;

typedef struct {
    uint64_t magic, budget, started_ns;
    _Atomic uint64_t stalls, traps, sampled_traps, variance, sampled, gaps, launch_count;
    _Atomic uint64_t keys[PLACES];
    Place places[PLACES];
    Launch launches[LAUNCHES];
} Ledger;

#define LEDGER_VARIABLE "LAYERLAG_LEDGER"
extern Ledger *ledger;
bool open_ledger(void);
void add_stalls(uintptr_t address, uint64_t stalls);
void add_launch(LaunchKind kind, pid_t process, const char *program);

/* counter.c */
bool watching(void); /* starts it if need be: another library's constructor may run before ours */
bool is_own_process(void); /* false in the child of a vfork, which shares our memory */
void arm(void);
void check_thread(void);
void begin_thread(void);
void lock(void); /* for the process's tables. Only with every signal blocked */
void unlock(void);

/* signals.c */
typedef void Handler(int, siginfo_t *, void *);
void take_signal(int number, Handler *handler);
bool still_handles(int number, Handler *handler);
void pass_on(int number, siginfo_t *info, ucontext_t *context);
uint64_t change_mask(int how, uint64_t bits); /* the real one; returns the one before */
void unblock_ours(uint64_t blocked_by_program);
uint64_t blocked_by_program(void);

/* mappings.c. Call it with the lock. */
typedef struct {
    uintptr_t start, end;
    uint64_t offset, path_hash;
    bool fixed; /* its code can't change while it is mapped */
    char path[TEXT];
} Mapping;
const Mapping *mapping_of(uintptr_t address);

/* python_line.c */
typedef struct {
    uint64_t line, hash; /* 0 where the thread runs no Python */
    char script[TEXT];
} PythonLine;
const PythonLine *python_line(void);

/* sampler.c and copies.c */
bool enter_sampler(mcontext_t *registers, bool could_stall);
bool in_the_sampler(uintptr_t address);
void follow_link(mcontext_t *registers);
void add_sampled_trap(bool stalls);
void forget_copies(void); /* with the lock */
