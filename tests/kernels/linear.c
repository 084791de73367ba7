// The kernel's matmul alone, for cpu_properties.py.

#include "gemm.h"

typedef struct {
    const Linear *layer;
    const float *x;
    Int n;
    float *y, *panels;
} Operands;

static void run(Worker *worker, void *argument) {
    Operands *o = argument;
    gemm(worker, o->layer, o->x, o->n, o->y, STORE, o->panels);
}

int linear(const Linear *layer, const float *x, Int n, float *y, Threads *threads) {
    float *panels = malloc(n * layer->inputs * sizeof(float));
    in_parallel(threads, run, &(Operands){layer, x, n, y, panels});
    free(panels);
    return DONE;
}
