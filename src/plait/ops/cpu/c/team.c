// Runs a list of jobs, one after another, on torch's OpenMP threads.
//
// Each thread takes its own stretch of a job's tasks and then steals from the others'. A job ends when its tasks are
// done, not when every thread has arrived, so a thread that lost its core holds up only the tasks in its hands.
#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

#include "kernel.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum { SPIN_NANOSECONDS = 50000 };  // a waiting thread then sleeps, which frees its core for the one that it waits for

typedef struct {
    void (*kernel)(const void *arguments, i64 task);
    i64 tasks, words, arguments[];
} Job;

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic i64 value;
} Counter;

typedef struct {
    const Job *first, *end;
    i64 threads;
    int (*thread_number)(void);
    Counter *taken;  // of each thread's stretch: the job's number in the high half, and its tasks in the low
    Counter done;    // tasks of all jobs
    Counter sleepers;
    pthread_mutex_t lock;
    pthread_cond_t progress;
} Team;

INLINE const Job *after(const Job *job) { return (const Job *)(job->arguments + job->words); }

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (i64)1000000000 + now.tv_nsec;
}

// How many tasks of a stretch, from `next` on, are now this thread's. Many are tiny or empty, so it takes a sixteenth
// of those that are left.
static i64 take(Counter *taken, i64 number, i64 length, i64 *next) {
    for (i64 seen = taken->value;;) {
        *next = most(seen - (number << 32), 0);
        i64 count = parts(length - *next, 16);
        if (count <= 0) return 0;
        if (atomic_compare_exchange_weak(&taken->value, &seen, (number << 32) + *next + count)) return count;
    }
}

static void wait_for(Team *team, i64 goal) {
    for (i64 spins = 1, began = 0; team->done.value < goal; spins++) {
#ifdef __x86_64__
        _mm_pause();
#endif
        if (spins % 64) continue;
        if (!began) began = nanoseconds();
        if (nanoseconds() - began < SPIN_NANOSECONDS) continue;
        pthread_mutex_lock(&team->lock);
        team->sleepers.value++;
        while (team->done.value < goal) pthread_cond_wait(&team->progress, &team->lock);
        team->sleepers.value--;
        pthread_mutex_unlock(&team->lock);
    }
}

static void report(Team *team, i64 tasks, i64 goal) {
    if (atomic_fetch_add(&team->done.value, tasks) + tasks < goal || !team->sleepers.value) return;
    pthread_mutex_lock(&team->lock);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->progress);
}

static void work(void *shared) {
    Team *team = shared;
    i64 threads = team->threads, own = threads > 1 ? team->thread_number() : 0, number = 0, goal = 0;
#ifdef __x86_64__
    unsigned modes = _mm_getcsr();
    _mm_setcsr(modes | _MM_FLUSH_ZERO_ON);  // decayed states and tiny weights of attention would be slow as subnormals
#endif
    for (const Job *job = team->first; job < team->end; job = after(job), number++) {
        i64 finished = 0, stretches = least(threads, job->tasks);
        goal += job->tasks;
        for (i64 turn = 0; turn < stretches && own < stretches && (!turn || team->done.value + finished < goal);
             turn++) {
            i64 stretch = (own + turn) % stretches, first = job->tasks * stretch / stretches;
            i64 length = job->tasks * (stretch + 1) / stretches - first;
            for (i64 next, count; (count = take(&team->taken[stretch], number, length, &next)); finished += count)
                for (i64 task = next; task < next + count; task++) job->kernel(job->arguments, first + task);
        }
        if (finished) report(team, finished, goal);
        wait_for(team, goal);
    }
#ifdef __x86_64__
    _mm_setcsr(modes);
#endif
}

typedef void Parallel(void (*work)(void *), void *shared, unsigned threads, unsigned flags);

// The first two are GOMP_parallel and omp_get_thread_num of the OpenMP library that torch has loaded.
void plait_run(Parallel *parallel, int (*thread_number)(void), const i64 *jobs, i64 words, i64 threads) {
    Counter taken[threads];
    memset(taken, 0, sizeof taken);
    Team team = {(const Job *)jobs,
                 (const Job *)(jobs + words),
                 threads,
                 thread_number,
                 taken,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .progress = PTHREAD_COND_INITIALIZER};
    if (team.first->tasks == 1 && after(team.first) == team.end) team.threads = 1;
    if (team.threads > 1)
        parallel(work, &team, threads, 0);
    else
        work(&team);
    pthread_cond_destroy(&team.progress);
    pthread_mutex_destroy(&team.lock);
}
