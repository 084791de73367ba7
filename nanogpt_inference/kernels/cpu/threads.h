// How threads share the work.
//
// Every thread runs the same code, which is a series of phases. A phase is a number of tasks, and
// each thread takes the next free one. The phase ends when its tasks are done, not when all threads
// have arrived. So a thread that the system has put to sleep holds nobody up, unless it has a task.
//
// The threads are torch's own. Python hands us the function that starts them, from the OpenMP
// library that torch has loaded. So the compiler needs no OpenMP, and no second library is loaded.

#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "vectors.h"

typedef struct {
    void (*start)(void (*run)(void *), void *argument, unsigned count, unsigned flags);  // or NULL
    Int count;
    _Atomic Int interrupted;  // Python sets this on Ctrl-C, and all further tasks are skipped
} Threads;

typedef struct Worker Worker;
typedef void Work(Worker *worker, void *argument);

typedef struct {
    _Alignas(64) _Atomic Int taken;  // tasks, counted through all phases
    _Alignas(64) _Atomic Int done;
    _Alignas(64) Threads *threads;
    Work *work;
    void *argument;
} Team;

struct Worker {
    Team *team;
    Int before;  // the tasks of the phases that this thread has left
    bool has_task;
};

static void run_worker(void *team) {
    Worker worker = {.team = team};
    worker.team->work(&worker, worker.team->argument);
}

// Run `work` on every thread, and wait for them all.
static void in_parallel(Threads *threads, Work *work, void *argument) {
    Team team = {.threads = threads, .work = work, .argument = argument};
    if (threads->count > 1) threads->start(run_worker, &team, threads->count, 0);
    else run_worker(&team);
}

// The number of this thread's next task in a phase of `count`, or -1 when the phase has ended.
static Int next_task(Worker *worker, Int count) {
    Team *team = worker->team;
    Int end = worker->before + count;
    if (worker->has_task) atomic_fetch_add(&team->done, 1);
    worker->has_task = false;
    if (team->threads->interrupted) return -1;  // those who wait below wait only for taken tasks
    Int taken = atomic_load(&team->taken);
    while (taken < end) {
        worker->has_task = atomic_compare_exchange_weak(&team->taken, &taken, taken + 1);
        if (worker->has_task) return taken - worker->before;
    }
    for (int spins = 0; atomic_load(&team->done) < end; spins++) {
        if (spins > 100000) sched_yield();  // the thread that we wait for may need this core
    }
    worker->before = end;
    return -1;
}

#define FOR_EACH_TASK(task, worker, count) for (Int task; (task = next_task(worker, count)) >= 0;)
