// Matmuls for many tokens, as in a prefill or in scoring. Start reading at the last function.
//
// These are limited by arithmetic, and matmul.h spends a part of that on widening each weight again
// and again, and on adding up each vector's lanes. So here the vectors run along the tokens: each
// lane holds one token's whole sum, and a weight that has been widened once serves a panel of tokens.
// Where rounding is allowed and pays, integer_gemm.h takes over.

#pragma once

#include "matmul.h"
#if LANES >= 8
#include "integer_gemm.h"
#endif

enum {
    PANEL_VECTORS = 3,
    PANEL_TOKENS = PANEL_VECTORS * LANES,
    TILE_OUTPUTS = TILE_TOKENS == 6 ? 8 : 4,  // so that a tile's sums fill the registers
    INPUTS_AT_ONCE = 256,                     // whose widened weights stay in the L1 cache
};

// One panel's inputs (PANEL_TOKENS, K) -> (K, PANEL_TOKENS), a cache line of each token at a time.
static void transpose(const float *x, Int K, float *panel) {
    for (Int first = 0; first < K; first += 16) {
        for (Int t = 0; t < PANEL_TOKENS; t++) {
            for (Int k = first; k < MIN(first + 16, K); k++) panel[k * PANEL_TOKENS + t] = x[t * K + k];
        }
    }
}

// result[output] += the panel's first `count` inputs times that output's weights.
// It also asks for the memory at `ahead`, moving on by `pace` bytes for each input.
static void multiply_panel(const float *panel, float weights[][INPUTS_AT_ONCE], Int count,
                           Vector result[][PANEL_VECTORS], uintptr_t ahead, Int pace) {
    Vector sums[TILE_OUTPUTS][PANEL_VECTORS];
    UNROLL for (int r = 0; r < TILE_OUTPUTS; r++) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = all(0);
    }
    for (Int k = 0; k < count; k++) {
        PREFETCH_TO_L2(ahead + k * pace);
        Vector x[PANEL_VECTORS];
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            x[v] = load(panel + k * PANEL_TOKENS + v * LANES);
            __builtin_prefetch(panel + (k + 8) * PANEL_TOKENS + v * LANES);  // to L1, 8 inputs on
            KEEP_IN_A_REGISTER(x[v]);
        }
        UNROLL for (int r = 0; r < TILE_OUTPUTS; r++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] += x[v] * weights[r][k];
        }
    }
    UNROLL for (int r = 0; r < TILE_OUTPUTS; r++) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) result[r][v] += sums[r][v];
    }
}

// `count` weights from number `at` on, as floats.
INLINE void widen(const void *weights, int bytes, Int at, Int count, float *to) {
    Int k = 0;
    for (; k + LANES <= count; k += LANES) store(to + k, load_weights(weights, bytes, at + k, LANES));
    if (k < count) store(to + k, load_weights(weights, bytes, at + k, count - k));
}

// TILE_OUTPUTS outputs, from number `first` on, for the tokens of one panel.
static void panel_tile(const Linear *layer, Int first, const float *panel, float *y, Ending ending) {
    Int K = layer->inputs, N = layer->outputs;
    Int outputs = MIN(TILE_OUTPUTS, N - first);  // past the last output, compute that one again
    Vector result[TILE_OUTPUTS][PANEL_VECTORS];
    for (Int r = 0; r < TILE_OUTPUTS; r++) {
        float bias = layer->bias && r < outputs ? layer->bias[first + r] : 0;
        for (Int v = 0; v < PANEL_VECTORS; v++) result[r][v] = all(bias);
    }
    for (Int from = 0; from < K; from += INPUTS_AT_ONCE) {
        Int count = MIN(INPUTS_AT_ONCE, K - from);
        _Alignas(64) float weights[TILE_OUTPUTS][INPUTS_AT_ONCE];
        for (Int r = 0; r < TILE_OUTPUTS; r++) {
            Int at = (first + MIN(r, outputs - 1)) * K + from;
            if (layer->bytes == 2) widen(layer->weights, 2, at, count, weights[r]);
            else widen(layer->weights, 4, at, count, weights[r]);
        }
        Int pace = TILE_OUTPUTS * layer->bytes;  // which covers the next tile's weights
        uintptr_t ahead = (uintptr_t)layer->weights + (first + TILE_OUTPUTS) * K * layer->bytes;
        multiply_panel(panel + from * PANEL_TOKENS, weights, count, result, ahead + from * pace, pace);
    }
    for (Int r = 0; r < TILE_OUTPUTS && ending >= EXACT_GELU; r++) {
        for (Int v = 0; v < PANEL_VECTORS; v++) result[r][v] = gelu(result[r][v], ending == TANH_GELU);
    }
    for (Int t = 0; t < PANEL_TOKENS; t++) {
        float *to = y + t * N + first;
        for (Int r = 0; r < outputs; r++) {
            float value = result[r][t / LANES][t % LANES];  // token t's vector, and its lane
            to[r] = value + (ending == ADD ? to[r] : 0);
        }
    }
}

typedef struct {
    float *panels;  // `room_for` floats, for the inputs in the form in which they are multiplied
    float spread;   // a token is rounded if its outliers are at most so many times its other inputs
} Scratch;

// A copy of the inputs, with the tokens and the inputs filled up to whole tiles and blocks.
INLINE Int room_for(Int n, Int K) { return (n + 8) * (K + 256); }

// As `matmul`, which takes the tokens that fill no panel.
static void gemm(Worker *worker, const Linear *layer, const float *x, Int n, float *y,
                 Ending ending, Scratch scratch) {
    float *panels = scratch.panels;
#if LANES >= 8
    if (scratch.spread > 0 && rounding_pays(layer, n)) {
        return integer_gemm(worker, layer, x, n, y, ending, panels, scratch.spread);
    }
#endif
    Int K = layer->inputs, N = layer->outputs;
    Int n_panels = layer->bytes == 1 ? 0 : n / PANEL_TOKENS;  // int8 is faster in matmul.h
    FOR_EACH_TASK(panel, worker, n_panels) {
        transpose(x + panel * PANEL_TOKENS * K, K, panels + panel * PANEL_TOKENS * K);
    }
    Int outputs = outputs_in_a_task(worker, N);
    Int output_blocks = divide_up(N, outputs);
    FOR_EACH_TASK(task, worker, n_panels * output_blocks) {
        Int token = task / output_blocks * PANEL_TOKENS;
        Int first = task % output_blocks * outputs;
        for (Int output = first; output < MIN(first + outputs, N); output += TILE_OUTPUTS) {
            panel_tile(layer, output, panels + token * K, y + token * N, ending);
        }
    }
    Int done = n_panels * PANEL_TOKENS;
    if (done < n) matmul(worker, layer, x + done * K, n - done, y + done * N, ending);
}
