// The kernel's matmul alone, for cpu_properties.py.

#include "matmul.h"

typedef struct {
    const Linear *layer;
    const float *x;
    Int n;
    float *y;
} Operands;

static void run(Worker *worker, void *argument) {
    Operands *o = argument;
    matmul(worker, o->layer, o->x, o->n, o->y, STORE);
}

int linear(const Linear *layer, const float *x, Int n, float *y, Threads *threads) {
    in_parallel(threads, run, &(Operands){layer, x, n, y});
    return DONE;
}
