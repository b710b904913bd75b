/* Notes each program that is started. One that this library never arrives in was not watched, whatever the reason. */
#include "preload.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void note(LaunchKind kind, pid_t process, const char *program) {
    if (watching()) add_launch(kind, process, program);
}

/* An exec that returns has failed. */
#define EXEC(program, call)                     \
    ({                                          \
        check_thread();                         \
        note(LAUNCHED, getpid(), program);      \
        int result = call;                      \
        note(FAILED, getpid(), program);        \
        result;                                 \
    })

typedef char *const Words[];

HOOK int execve(const char *path, Words words, Words variables) {
    return EXEC(path, REAL(execve)(path, words, variables));
}

HOOK int execvpe(const char *name, Words words, Words variables) {
    return EXEC(name, REAL(execvpe)(name, words, variables));
}

HOOK int execv(const char *path, Words words) { return execve(path, words, environ); }
HOOK int execvp(const char *name, Words words) { return execvpe(name, words, environ); }

HOOK int fexecve(int file, Words words, Words variables) {
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", file);
    return EXEC(path, REAL(fexecve)(file, words, variables));
}

int execveat(int, const char *, Words, Words, int); /* older C libraries don't declare it */
HOOK int execveat(int folder, const char *name, Words words, Words variables, int flags) {
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", folder);
    return EXEC(*name ? name : path, REAL(execveat)(folder, name, words, variables, flags));
}

#define LISTED_EXEC(name, by, variables)                                       \
    HOOK int name(const char *program, const char *first, ...) {               \
        va_list rest;                                                          \
        size_t count = 1;                                                      \
        for (va_start(rest, first); va_arg(rest, char *);) count++;            \
        va_end(rest);                                                          \
        char *words[count + 1];                                                \
        words[0] = (char *)first;                                              \
        va_start(rest, first);                                                 \
        for (size_t k = 1; k <= count; k++) words[k] = va_arg(rest, char *);   \
        char **chosen = variables;                                             \
        va_end(rest);                                                          \
        return by(program, words, chosen);                                     \
    }
LISTED_EXEC(execl, execve, environ)
LISTED_EXEC(execlp, execvpe, environ)
LISTED_EXEC(execle, execve, va_arg(rest, char **))

#define SPAWN(name)                                                                                \
    HOOK int name(pid_t *process, const char *program, const posix_spawn_file_actions_t *actions,  \
                  const posix_spawnattr_t *options, Words words, Words variables) {                \
        pid_t child;                                                                               \
        int error = REAL(name)(&child, program, actions, options, words, variables);               \
        if (!error) note(LAUNCHED, child, program);                                                \
        if (!error && process) *process = child;                                                   \
        return error;                                                                              \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* system and popen keep the shell's process id to themselves, so what it will inherit has to tell. */
static void note_shell(const char *command) {
    Dl_info self;
    const char *preloaded = getenv("LD_PRELOAD");
    bool follows = getenv(LEDGER_VARIABLE) && preloaded && dladdr(&ledger, &self) && strstr(preloaded, self.dli_fname);
    if (command && !follows) note(LAUNCHED, 0, command);
}

HOOK int system(const char *command) { return note_shell(command), REAL(system)(command); }
HOOK FILE *popen(const char *command, const char *mode) { return note_shell(command), REAL(popen)(command, mode); }
