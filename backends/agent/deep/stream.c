/* Memory bandwidth by STREAM's four kernels, with one pinned thread for each CPU that we may use.
 *
 * usage: stream MOST_BYTES
 *
 * It needs no OpenMP, and prints STREAM's table, so that one parser reads both. The figures are not official STREAM
 * results.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef __SSE2__
#include <emmintrin.h>
/* An ordinary store first reads its cache line, which costs up to a third of the bandwidth and is not counted. */
#define STORE(to, first, second) _mm_stream_pd((to), _mm_set_pd((second), (first)))
#define FINISH_STORES() _mm_sfence()
#else
#define STORE(to, first, second) ((to)[0] = (first), (to)[1] = (second))
#define FINISH_STORES() ((void)0)
#endif

enum { COPY, SCALE, ADD, TRIAD, KERNELS };
enum { PASSES = 10, PAGE = 4096, MOST_CPUS = 8192 };

/* For each thread and array: several times any CPU's share of its cache. */
static const size_t ARRAY_BYTES = (size_t)64 << 20;
static const char *const NAMES[KERNELS] = {"Copy:", "Scale:", "Add:", "Triad:"};
static const int ARRAYS_MOVED[KERNELS] = {2, 2, 3, 3};

struct worker {
    pthread_t thread;
    int cpu;
    size_t wrong;
    double began[PASSES][KERNELS], ended[PASSES][KERNELS];
};

static size_t length;
static pthread_barrier_t barrier;

static void give_up(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(2);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void pin(int cpu)
{
    cpu_set_t only[MOST_CPUS / CPU_SETSIZE];
    CPU_ZERO_S(sizeof only, only);
    CPU_SET_S(cpu, sizeof only, only);
    sched_setaffinity(0, sizeof only, only);
}

/* The thread that first writes a page gets it from its own NUMA node. */
static double *filled(double value)
{
    void *array;
    size_t i;
    if (posix_memalign(&array, PAGE, length * sizeof(double)))
        give_up("out of memory");
    for (i = 0; i < length; i++)
        ((double *)array)[i] = value;
    return array;
}

static void run_kernel(int kernel, double *a, double *b, double *c)
{
    const size_t n = length;
    size_t i;
    if (kernel == COPY)
        for (i = 0; i < n; i += 2)
            STORE(c + i, a[i], a[i + 1]);
    else if (kernel == SCALE)
        for (i = 0; i < n; i += 2)
            STORE(b + i, 3 * c[i], 3 * c[i + 1]);
    else if (kernel == ADD)
        for (i = 0; i < n; i += 2)
            STORE(c + i, a[i] + b[i], a[i + 1] + b[i + 1]);
    else
        for (i = 0; i < n; i += 2)
            STORE(a + i, b[i] + 3 * c[i], b[i + 1] + 3 * c[i + 1]);
    FINISH_STORES();
}

static void *work(void *argument)
{
    struct worker *self = argument;
    double *a, *b, *c, before_last_pass = 1;
    int pass, kernel;
    size_t i;

    pin(self->cpu);
    a = filled(1), b = filled(0), c = filled(0);
    for (pass = 0; pass < PASSES; pass++) {
        for (kernel = 0; kernel < KERNELS; kernel++) {
            pthread_barrier_wait(&barrier);
            self->began[pass][kernel] = now();
            run_kernel(kernel, a, b, c);
            self->ended[pass][kernel] = now();
        }
    }
    /* A pass multiplies `a` by 15. All values are whole numbers below 2^53, so they compare exactly. */
    for (pass = 1; pass < PASSES; pass++)
        before_last_pass *= 15;
    for (i = 0; i < length; i++)
        self->wrong += a[i] != 15 * before_last_pass || b[i] != 3 * before_last_pass || c[i] != 4 * before_last_pass;
    return NULL;
}

/* From the first thread's start to the last one's end, in the quickest pass. */
static double best_seconds(const struct worker *workers, int count, int kernel)
{
    double best = 1e30;
    int pass, i;
    for (pass = 1; pass < PASSES; pass++) {
        double first = 1e30, last = 0;
        for (i = 0; i < count; i++) {
            first = workers[i].began[pass][kernel] < first ? workers[i].began[pass][kernel] : first;
            last = workers[i].ended[pass][kernel] > last ? workers[i].ended[pass][kernel] : last;
        }
        best = last - first < best ? last - first : best;
    }
    return best;
}

int main(int argc, char **argv)
{
    cpu_set_t allowed[MOST_CPUS / CPU_SETSIZE];
    struct worker *workers;
    size_t bytes, wrong = 0;
    int count, cpu, i = 0;

    if (argc != 2 || sched_getaffinity(0, sizeof allowed, allowed))
        give_up("usage: stream MOST_BYTES");
    count = CPU_COUNT_S(sizeof allowed, allowed);
    bytes = strtoull(argv[1], NULL, 10) / 3 / (size_t)count / PAGE * PAGE;
    length = (bytes < ARRAY_BYTES ? bytes : ARRAY_BYTES) / sizeof(double);
    workers = calloc((size_t)count, sizeof *workers);
    /* Smaller arrays would measure the cache. */
    if (!workers || bytes < ARRAY_BYTES / 16)
        give_up("out of memory");

    pthread_barrier_init(&barrier, NULL, (unsigned)count);
    for (cpu = 0; i < count; cpu++) {
        if (CPU_ISSET_S(cpu, sizeof allowed, allowed)) {
            workers[i].cpu = cpu;
            if (pthread_create(&workers[i].thread, NULL, work, &workers[i]))
                give_up("Resource temporarily unavailable: cannot start a thread");
            i++;
        }
    }
    for (i = 0; i < count; i++) {
        pthread_join(workers[i].thread, NULL);
        wrong += workers[i].wrong;
    }

    printf("Number of Threads counted = %d\nFunction    Best Rate MB/s  Min time\n", count);
    for (i = 0; i < KERNELS; i++) {
        double seconds = best_seconds(workers, count, i);
        double moved = (double)ARRAYS_MOVED[i] * count * (double)length * sizeof(double);
        printf("%-12s%14.1f  %.6f\n", NAMES[i], moved / seconds / 1e6, seconds);
    }
    puts(wrong ? "Failed Validation" : "Solution Validates");
    return 0;
}
