// The kernel's matmul alone, for cpu_properties.py.

#include "gemm.h"

typedef struct {
    const Linear *layer;
    const float *x;
    Int n;
    float *y;
    Scratch scratch;
} Operands;

static void run(Worker *worker, void *argument) {
    Operands *o = argument;
    gemm(worker, o->layer, o->x, o->n, o->y, STORE, o->scratch);
}

int linear(const Linear *layer, const float *x, Int n, float *y, Int spread, Threads *threads) {
    float *panels = malloc(room_for(n, layer->inputs) * sizeof(float));
    in_parallel(threads, run, &(Operands){layer, x, n, y, {panels, spread}});
    free(panels);
    return DONE;
}
