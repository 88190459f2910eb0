/* The calling thread walks the table, and offers task n of each stage to worker n, so that a
 * worker keeps finding its own data in its cache. It takes back any task that has not been started
 * when it is free itself: a worker that is asleep, or has lost its processor, delays nothing. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "pool.h"

/* Long enough to stay awake between the steps of a training loop. */
#define SPIN_NANOSECONDS 500000
#define SPINS_BETWEEN_YIELDS 256

static const int64_t started;
#define IDLE NULL
#define STARTED (&started)

typedef struct {
    const int64_t *table;
    char **slots;
    int64_t *timings;
} Run;

typedef struct {
    _Alignas(128) _Atomic(const int64_t *) task; /* IDLE, STARTED, or a task on offer */
    Run run;
    atomic_bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} Worker;

static Worker workers[POPART_MOST_THREADS - 1];
static int64_t worker_count;
static atomic_flag in_use = ATOMIC_FLAG_INIT;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static char *address(char **slots, const int64_t *words) {
    return (char *)((uintptr_t)slots[words[0]] + (uintptr_t)words[1]);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void run_task(const int64_t *call, const Run *run) {
    char *arguments[POPART_MOST_ARGUMENTS];
    for (; call[0]; call += 2 + 2 * call[1]) {
        for (int64_t i = 0; i < call[1]; i++) arguments[i] = address(run->slots, call + 2 + 2 * i);
        int64_t start = run->timings ? now() : 0;
        ((void (*)(char **))call[0])(arguments);
        if (run->timings) {
            run->timings[call - run->table] += now() - start;
            run->timings[call - run->table + 1] += 1;
        }
    }
}

/* One turn of a waiting loop. Returns whether it offered the processor to other threads. */
static bool relax(unsigned turn) {
    if (turn % SPINS_BETWEEN_YIELDS == 0) return sched_yield(), true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return false;
}

static const int64_t *wait_for_offer(Worker *worker) {
    int64_t deadline = 0;
    for (unsigned turn = 1;; turn++) {
        const int64_t *task = atomic_load(&worker->task);
        if (task != IDLE) return task;
        if (!relax(turn)) continue;
        if (!deadline) deadline = now() + SPIN_NANOSECONDS;
        if (now() < deadline) continue;
        pthread_mutex_lock(&worker->mutex);
        atomic_store(&worker->asleep, true);
        if (atomic_load(&worker->task) == IDLE) pthread_cond_wait(&worker->wake, &worker->mutex);
        atomic_store(&worker->asleep, false);
        pthread_mutex_unlock(&worker->mutex);
        deadline = 0;
    }
}

static void *work(void *argument) {
    Worker *worker = argument;
    for (;;) {
        const int64_t *task = wait_for_offer(worker);
        if (atomic_compare_exchange_strong(&worker->task, &task, STARTED)) {
            run_task(task, &worker->run);
            atomic_store_explicit(&worker->task, IDLE, memory_order_release);
        }
    }
    return NULL;
}

/* Threads do not survive a fork, so the child starts its own. */
static void forget_workers(void) {
    worker_count = 0;
    atomic_flag_clear(&in_use);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static void hire(int64_t wanted) {
    sigset_t all, previous;
    sigfillset(&all);
    /* Workers inherit this mask, which leaves signals such as Ctrl-C to Python's threads. */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (; worker_count < wanted; worker_count++) {
        Worker *worker = &workers[worker_count];
        atomic_store(&worker->task, IDLE);
        atomic_store(&worker->asleep, false);
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->wake, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, work, worker)) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void run_stage(const Run *run, const int64_t *tasks, int64_t count, bool has_pool) {
    const int64_t *table = run->table;
    if (has_pool && worker_count < count - 1) hire(count - 1);
    int64_t offered = !has_pool ? 0 : count - 1 < worker_count ? count - 1 : worker_count;
    for (int64_t i = 0; i < offered; i++) {
        Worker *worker = &workers[i];
        worker->run = *run;
        atomic_store(&worker->task, table + tasks[i + 1]);
        if (atomic_load(&worker->asleep)) {
            pthread_mutex_lock(&worker->mutex);
            pthread_cond_signal(&worker->wake);
            pthread_mutex_unlock(&worker->mutex);
        }
    }
    run_task(table + tasks[0], run);
    for (int64_t i = 0; i < count - 1; i++) {
        const int64_t *task = table + tasks[i + 1];
        if (i >= offered || atomic_compare_exchange_strong(&workers[i].task, &task, IDLE))
            run_task(task, run);
    }
    for (int64_t i = 0; i < offered; i++)
        for (unsigned turn = 1; atomic_load(&workers[i].task) != IDLE; turn++) relax(turn);
}

int64_t popart_run(const int64_t *table, int64_t position, char **slots, int64_t *timings) {
    const Run run = {table, slots, timings};
    pthread_once(&once, watch_forks);
    /* While another thread's run has the pool, this one does all of its own tasks. */
    bool has_pool = !atomic_flag_test_and_set(&in_use);
    for (;;) {
        const int64_t *words = table + position;
        if (words[0] == POPART_STAGE) {
            run_stage(&run, words + 2, words[1], has_pool);
            position += 2 + words[1];
        } else if (words[0] == POPART_POINT) {
            slots[words[1]] = address(slots, words + 2);
            position += 4;
        } else if (words[0] == POPART_AGAIN) {
            slots[words[1]] = (char *)((uintptr_t)slots[words[1]] - 1);
            position = slots[words[1]] ? words[2] : position + 3;
        } else if (words[0] == POPART_UNLESS) {
            position = *address(slots, words + 1) ? position + 4 : words[3];
        } else if (words[0] == POPART_CHECK && !*address(slots, words + 1)) {
            position += 3;
        } else {
            break;
        }
    }
    if (has_pool) atomic_flag_clear(&in_use);
    return position;
}
