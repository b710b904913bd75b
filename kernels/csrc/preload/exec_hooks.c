/* Records each program that is launched under `layerlag run`, by overriding exec, posix_spawn, system and popen.
 *
 * A program that loads this preloaded library adds a second record to say so (counter.c). If a launch has no second
 * record, layerlag reports that the program's subnormal operations were not counted.
 */
#include "preload.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "counter.h"
#include "shared_counts.h"

static void record_launch(LaunchKind kind, pid_t process, const char *program) {
    if (ensure_counting()) add_launch(kind, process, program);
}

/* Records the launch before the call. An exec returns only if it has failed, which is then recorded too. */
#define EXEC(program, call)                         \
    ({                                              \
        check_thread();                             \
        record_launch(LAUNCHED, getpid(), program); \
        int result = call;                          \
        record_launch(FAILED, getpid(), program);   \
        result;                                     \
    })

typedef char *const Strings[];

HOOK int execve(const char *path, Strings arguments, Strings environment) {
    return EXEC(path, REAL(execve)(path, arguments, environment));
}

HOOK int execvpe(const char *name, Strings arguments, Strings environment) {
    return EXEC(name, REAL(execvpe)(name, arguments, environment));
}

HOOK int execv(const char *path, Strings arguments) { return execve(path, arguments, environ); }
HOOK int execvp(const char *name, Strings arguments) { return execvpe(name, arguments, environ); }

HOOK int fexecve(int file, Strings arguments, Strings environment) {
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", file);
    return EXEC(path, REAL(fexecve)(file, arguments, environment));
}

int execveat(int, const char *, Strings, Strings, int); /* older C libraries don't declare it */
HOOK int execveat(int folder, const char *name, Strings arguments, Strings environment, int flags) {
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", folder);
    return EXEC(*name ? name : path, REAL(execveat)(folder, name, arguments, environment, flags));
}

/* execl and its variants, which take the arguments one by one. */
#define LISTED_EXEC(name, by, environment)                                       \
    HOOK int name(const char *program, const char *first, ...) {                 \
        va_list rest;                                                            \
        size_t count = 1;                                                        \
        for (va_start(rest, first); va_arg(rest, char *);) count++;              \
        va_end(rest);                                                            \
        char *arguments[count + 1];                                              \
        arguments[0] = (char *)first;                                            \
        va_start(rest, first);                                                   \
        for (size_t k = 1; k <= count; k++) arguments[k] = va_arg(rest, char *); \
        char **chosen = environment;                                             \
        va_end(rest);                                                            \
        return by(program, arguments, chosen);                                   \
    }
LISTED_EXEC(execl, execve, environ)
LISTED_EXEC(execlp, execvpe, environ)
LISTED_EXEC(execle, execve, va_arg(rest, char **))

#define SPAWN(name)                                                                               \
    HOOK int name(pid_t *process, const char *program, const posix_spawn_file_actions_t *actions, \
                  const posix_spawnattr_t *options, Strings arguments, Strings environment) {     \
        pid_t child;                                                                              \
        int error = REAL(name)(&child, program, actions, options, arguments, environment);        \
        if (!error) record_launch(LAUNCHED, child, program);                                      \
        if (!error && process) *process = child;                                                  \
        return error;                                                                             \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* system and popen don't reveal the shell's process id, so its launch can't be matched with a later record. Instead, a
 * launch is recorded only if the shell's environment would not load this library. */
static void record_shell(const char *command) {
    Dl_info self;
    const char *preloaded = getenv("LD_PRELOAD");
    bool inherits_library =
        getenv(COUNTS_VARIABLE) && preloaded && dladdr(&shared, &self) && strstr(preloaded, self.dli_fname);
    if (command && !inherits_library) record_launch(LAUNCHED, 0, command);
}

HOOK int system(const char *command) { return record_shell(command), REAL(system)(command); }
HOOK FILE *popen(const char *command, const char *mode) { return record_shell(command), REAL(popen)(command, mode); }
