/* Runs a kernel on several threads.
 *
 * Each job gets new threads, because a pool's threads would not survive a fork. The clock starts once all the
 * threads are waiting, so the time leaves out their creation, as it would with a pool.
 */
#include "conv.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

typedef struct {
    Kernel *kernel;
    const Job *job;
    int flush, parts;
    atomic_int waiting;
    atomic_bool started;
} Team;

typedef struct {
    Team *team;
    pthread_t thread;
    int part, flags;
    bool finished;
    double end;
} Worker;

static double now(void) {
    struct timespec time;
#if defined(__APPLE__)
    clock_gettime(CLOCK_UPTIME_RAW, &time); /* macOS's CLOCK_MONOTONIC counts only whole microseconds */
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void work(Worker *worker) {
    const Team *team = worker->team;
    int mode = get_flush_mode(), flags = get_fp_flags();
    set_flush_mode(team->flush);
    set_fp_flags(0);
    worker->finished = team->kernel(team->job, worker->part, team->parts);
    worker->flags = get_fp_flags();
    set_flush_mode(mode);
    set_fp_flags(flags);
    worker->end = now();
}

static void *wait_and_work(void *argument) {
    Worker *worker = argument;
    worker->team->waiting++;
    while (!worker->team->started) sched_yield();
    work(worker);
    return NULL;
}

Outcome run_job(Kernel *kernel, const Job *job, int flush, int threads) {
    Worker *workers = calloc(threads, sizeof *workers);
    if (!workers) return (Outcome){.finished = false};
    Team team = {.kernel = kernel, .job = job, .flush = flush, .parts = threads};
    for (int part = 0; part < threads; part++) workers[part] = (Worker){.team = &team, .part = part};

    /* If a thread can't be created, its worker stays unfinished, which fails the job. */
    int running = 1;
    while (running < threads && !pthread_create(&workers[running].thread, NULL, wait_and_work, &workers[running]))
        running++;
    while (team.waiting < running - 1) sched_yield();
    double start = now();
    team.started = true;
    work(&workers[0]);
    for (int part = 1; part < running; part++) pthread_join(workers[part].thread, NULL);

    Outcome outcome = {.finished = true};
    for (const Worker *worker = workers; worker < workers + threads; worker++) {
        if (worker->end - start > outcome.seconds) outcome.seconds = worker->end - start;
        outcome.flags |= worker->flags;
        outcome.finished &= worker->finished;
    }
    free(workers);
    return outcome;
}
