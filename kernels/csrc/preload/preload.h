/* Definitions for every file of the library that `layerlag run` preloads into a program (x86-64 Linux). The library
 * counts the program's instructions that subnormals slow down.
 *
 * Most of the library runs inside signal handlers, in a program that is unaware of it, so that part allocates nothing.
 * The library keeps no file open and prints nothing. It writes its results straight to shared memory, where a crash
 * can't lose them.
 *
 * Each file uses only those after it in this list: hooks and exec_hooks, counter, code_cache, sampler, shared_counts,
 * then signals, mappings and python_line, and last process. The files in trap/ are shared with the Python probes.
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

/* HOOK exports a function that overrides the C library's. REAL(name) is the function that was overridden. */
#define HOOK __attribute__((visibility("default")))
#define REAL(name)                                    \
    ({                                                \
        static void *found;                           \
        if (!found) found = dlsym(RTLD_NEXT, #name);  \
        (__typeof__(&name))found;                     \
    })
/* A thread-local variable at a fixed offset from %fs, so that using it never allocates. */
#define PER_THREAD _Thread_local __attribute__((tls_model("initial-exec")))

enum { TEXT_BYTES = 496 }; /* the room for a path, its final zero included */

/* Adds `value` to a running hash. */
static inline uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static inline uint64_t hash_of(const char *text) {
    uint64_t hash = 0;
    while (*text) hash = mix(hash, *text++);
    return hash;
}
