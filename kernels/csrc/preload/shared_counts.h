/* The results of `layerlag run`, in memory that all the program's processes share with layerlag.
 *
 * A stall is an instruction that takes an Intel CPU's slow path on a subnormal. A trap is the SIGFPE by which one is
 * detected. Traps are slow, so after `budget` of them only a random sample of instructions is trapped.
 * probes/trap/shared_counts.py creates and reads this memory, and must declare the same layout.
 */
#pragma once

#include "preload.h"

enum { MAX_PLACES = 1 << 15, MAX_LAUNCHES = 1 << 18 };

/* Reasons why stalls may have gone uncounted. probes/trap/program.py has the message for each. */
typedef enum {
    GAP_MASKED = 1, GAP_COSTLY = 2, GAP_OWN_TRAPS = 4, GAP_HELPER_THREAD = 8, GAP_SIGNAL_TAKEN = 16, GAP_NO_TRAP = 32
} Gap;

/* The stalls of one instruction, when reached from one line of Python. */
typedef struct {
    _Atomic uint64_t stalls;
    uint64_t offset, line; /* the instruction's offset in the file `library`, and the line's number in `script` */
    char library[TEXT_BYTES], script[TEXT_BYTES];
} Place;

/* A program was launched, its exec failed, or it loaded this library. */
typedef enum { LAUNCHED = 1, FAILED, LOADED } LaunchKind;

typedef struct {
    uint32_t kind, process;
    char program[TEXT_BYTES / 2];
} Launch;

typedef struct {
    uint64_t magic, budget, started_ns;            /* `budget` is the number of traps after which sampling starts */
    _Atomic uint64_t stalls, traps, sampled_traps; /* `traps` leaves out `sampled_traps` and `check_traps` */
    _Atomic uint64_t variance, sampled;            /* the variance of `stalls`, and whether any part was sampled */
    /* Some instructions, such as AVX-512 arithmetic with embedded rounding, stall without raising SIGFPE. Each is
     * replaced by a stub (trap/patches.h) that can first "check" its operands, with an instruction that does raise it.
     * `checked_runs` counts the stub executions that were sampled for checks, and `check_traps` the checks' traps. */
    _Atomic uint64_t checked_runs, check_traps;
    _Atomic uint64_t gaps, launch_count;           /* `gaps` is a set of Gap bits */
    _Atomic uint64_t keys[MAX_PLACES];             /* the hash table's key for each of `places`; 0 marks a free slot */
    Place places[MAX_PLACES];
    Launch launches[MAX_LAUNCHES];
} SharedCounts;

/* The environment variable that holds the path of the shared memory. */
#define COUNTS_VARIABLE "LAYERLAG_COUNTS"

/* NULL until open_shared_counts succeeds. */
extern SharedCounts *shared;

bool open_shared_counts(void);
void add_stalls(uintptr_t address, uint64_t stalls);
void add_launch(LaunchKind kind, pid_t process, const char *program);
