// Matmuls, with the bias, the residual sum or GELU at their end. Start reading at the last function.
// gemm.h takes over where there are many tokens.
//
// A decode step on a CPU is limited by reading the weights. So a matmul reads float16 or int8 where
// torch stores it, widens it in registers, and asks for the next rows while it works. The order of
// a sum does not depend on the threads, so results repeat exactly.
//
// Float weights multiply float32 inputs. For int8 weights, the inputs are rounded to 16-bit
// integers, because a CPU multiplies twice as many of those at once. Both kinds go through the
// same code, so the integers are cast to Vector when loaded, and back to Shorts when multiplied.
// Those casts change no bits.

#pragma once

#include "threads.h"

typedef struct {
    const void *weights;  // (outputs, inputs), as nn.Linear has them
    const float *scales;  // for int8, a factor for each output; otherwise NULL
    const float *centre;  // for an int8 head, a row of floats that every output's weights add to
    const float *bias;    // or NULL
    Int outputs, inputs;
    Int bytes;  // of a weight: 4 is float32, 2 is float16 and 1 is int8
} Linear;

typedef enum { STORE, ADD, EXACT_GELU, TANH_GELU } Ending;  // what happens to a matmul's result

// For weights of `bytes` bytes: the size of an input, and how many inputs a vector holds.
INLINE Int input_bytes(int bytes) { return bytes == 1 ? 2 : 4; }
INLINE Int in_a_vector(int bytes) { return sizeof(Vector) / input_bytes(bytes); }

INLINE const void *input_at(const void *x, int bytes, Int at) {
    return (const char *)x + at * input_bytes(bytes);
}

// A vector of weights from number `at` on, of which `left` exist.
INLINE Vector load_weights(const void *weights, int bytes, Int at, Int left) {
    const void *from = (const char *)weights + at * bytes;
    if (bytes == 4) return load_some(from, left, 0);
    uint16_t some[LANES] = {0};
    if (left < in_a_vector(bytes)) from = memcpy(some, from, left * bytes);
    return bytes == 2 ? load_half(from) : (Vector)load_int8(from);
}

typedef struct {
    Vector floats;
    Bits integers;  // for int8 weights
} Sums;

INLINE void multiply_add(Sums *sums, Vector x, Vector w, int bytes) {
    if (bytes == 1) sums->integers = add_products(sums->integers, (Shorts)x, (Shorts)w);
    else sums->floats += x * w;
}

INLINE Vector as_floats(Sums sums, int bytes) {
    return bytes == 1 ? to_floats(sums.integers) : sums.floats;
}

// Round a token's K inputs to integers, and return the scale that turns them back into inputs.
// If an input is NaN, so is the scale.
static float round_inputs(const float *x, Int K, int16_t *rounded) {
    Vector top = all(0), total = all(0);
    for (Int k = 0; k < K; k += LANES) {
        Vector size = absolute(load_some(x + k, K - k, 0));
        top = larger(size, top);
        total += size;
    }
    float scale = 1e-30f;                         // for inputs that are all zero
    scale = MAX(scale, largest(top) / 32767);     // each input must fit in 16 bits
    scale = MAX(scale, sum(total) * 127 / 2e9f);  // a sum of products must fit in 32 bits
    for (Int k = 0; k < K; k++) {
        float whole = x[k] * (1 / scale) + ROUNDER;
        int32_t bits;
        memcpy(&bits, &whole, sizeof bits);
        rounded[k] = bits;  // the low 16 are the integer
    }
    return scale;
}

// What the layer's centre adds to every output of a token.
static float offset_of(const Linear *layer, const float *x) {
    Int K = layer->inputs;
    Vector total = all(0);
    for (Int k = 0; layer->centre && k < K; k += LANES) {
        total += load_some(x + k, K - k, 0) * load_some(layer->centre + k, K - k, 0);
    }
    return sum(total);
}

// What turns a token's sums of integers into its outputs.
typedef struct {
    float scale, offset;
} Rounding;

// One vector's worth of the inputs: sums[token][output] += x[token] * weights[output].
INLINE void multiply(Sums sums[][4], const Linear *layer, int bytes, const Int rows[4],
                     const void *x, int tokens, Int k) {
    Vector xs[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) {
        xs[t] = load(input_at(x, bytes, t * layer->inputs + k));
        KEEP_IN_A_REGISTER(xs[t]);
    }
    UNROLL for (int r = 0; r < 4; r++) {
        Vector w = load_weights(layer->weights, bytes, rows[r] + k, in_a_vector(bytes));
        UNROLL for (int t = 0; t < tokens; t++) multiply_add(&sums[t][r], xs[t], w, bytes);
    }
}

// Four outputs, from number `first` on, for a few tokens. The sums stay in registers.
// It also asks for the memory at `ahead`, moving on by `pace` bytes for each vector of inputs.
INLINE void tile(const Linear *layer, int bytes, Int first, const void *x, int tokens,
                 Four *result, uintptr_t ahead, Int pace) {
    Int K = layer->inputs;
    Int rows[4];  // past the last output, compute that one again
    UNROLL for (int r = 0; r < 4; r++) rows[r] = MIN(first + r, layer->outputs - 1) * K;
    Sums sums[TILE_TOKENS][4];
    UNROLL for (int t = 0; t < tokens; t++) {
        UNROLL for (int r = 0; r < 4; r++) sums[t][r] = (Sums){0};
    }
    for (Int k = 0; k + in_a_vector(bytes) <= K; k += in_a_vector(bytes)) {
        PREFETCH_TO_L2(ahead);
        PREFETCH_TO_L2(ahead + pace / 2);
        ahead += pace;
        multiply(sums, layer, bytes, rows, x, tokens, k);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        Vector floats[4];
        UNROLL for (int r = 0; r < 4; r++) floats[r] = as_floats(sums[t][r], bytes);
        result[t] = four_sums(floats);
    }
}

// The last `left` inputs, which do not fill a vector.
static void finish_tile(const Linear *layer, Int first, const void *x, int tokens, Four *result,
                        Int left) {
    int bytes = layer->bytes;
    Int K = layer->inputs, k = K - left;
    for (int t = 0; t < tokens; t++) {
        Vector inputs = all(0);
        memcpy(&inputs, input_at(x, bytes, t * K + k), left * input_bytes(bytes));
        for (int r = 0; r < 4 && first + r < layer->outputs; r++) {
            Vector w = load_weights(layer->weights, bytes, (first + r) * K + k, left);
            Sums sums = {0};
            multiply_add(&sums, inputs, w, bytes);
            result[t][r] += sum(as_floats(sums, bytes));
        }
    }
}

static void any_tile(const Linear *layer, Int first, const void *x, int tokens, Four *result,
                     uintptr_t ahead, Int pace) {
#define CASE(n)                                                                   \
    case n:                                                                       \
        if (layer->bytes == 1) tile(layer, 1, first, x, n, result, ahead, pace);  \
        if (layer->bytes == 2) tile(layer, 2, first, x, n, result, ahead, pace);  \
        if (layer->bytes == 4) tile(layer, 4, first, x, n, result, ahead, pace);  \
        break;
    switch (tokens) {
        CASE(1) CASE(2) CASE(3)
#if TILE_TOKENS == 6
        CASE(4) CASE(5) CASE(6)
#endif
    }
    Int left = layer->inputs % in_a_vector(layer->bytes);
    if (left) finish_tile(layer, first, x, tokens, result, left);
}

// The outputs from `first` up to `end`, for `n` tokens. Only rounded inputs have `rounding`.
static void matmul_block(const Linear *layer, Int first, Int end, const void *x,
                          const Rounding *rounding, Int n, float *y, Ending ending) {
    Int K = layer->inputs, N = layer->outputs;
    Int weight_bytes = layer->bytes;
    Int tokens_in_tile = divide_up(n, divide_up(n, TILE_TOKENS));  // 8 is 4 + 4, and not 6 + 2
    Int tiles = divide_up(n, tokens_in_tile);
    Int vectors = K / in_a_vector(weight_bytes);
    // While the tiles work on four rows of weights, each prefetches its share of four later rows.
    Int pace = 4 * in_a_vector(weight_bytes) * weight_bytes / tiles;
    Int distance = MAX(4 * K * weight_bytes, 8192);  // in bytes, from the reads to the prefetch

    for (Int output = first; output < end; output += 4) {
        Int count = MIN(4, end - output);
        Four scale = {1, 1, 1, 1}, bias = {0};
        for (int r = 0; layer->scales && r < count; r++) scale[r] = layer->scales[output + r];
        for (int r = 0; layer->bias && r < count; r++) bias[r] = layer->bias[output + r];
        uintptr_t ahead = (uintptr_t)layer->weights + output * K * weight_bytes + distance;
        for (Int token = 0; token < n; token += tokens_in_tile) {
            int tokens = MIN(tokens_in_tile, n - token);
            Four result[TILE_TOKENS];
            const void *inputs = input_at(x, weight_bytes, token * K);
            any_tile(layer, output, inputs, tokens, result, ahead, pace);
            ahead += pace * vectors;
            for (int t = 0; t < tokens; t++) {
                float *to = y + (token + t) * N + output;
                if (rounding) result[t] *= rounding[token + t].scale;
                Four value = result[t] * scale + bias;
                if (rounding) value += rounding[token + t].offset;
                if (count == 4) {
                    Four old = {0};
                    if (ending == ADD) memcpy(&old, to, sizeof old);
                    value += old;
                    memcpy(to, &value, sizeof value);
                } else {
                    for (int r = 0; r < count; r++) to[r] = value[r] + (ending == ADD ? to[r] : 0);
                }
            }
        }
    }
    for (Int token = 0; token < n && ending >= EXACT_GELU; token++) {
        for (Int i = first; i < end; i += LANES) {
            float *at = y + token * N + i;
            store_some(at, end - i, gelu(load_some(at, end - i, 0), ending == TANH_GELU));
        }
    }
}

// About four tasks for each thread. A multiple of 16 floats, so that tasks begin a cache line apart.
INLINE Int outputs_in_a_task(const Worker *worker, Int outputs) {
    Int tasks = 4 * worker->team->threads->count;
    return divide_up(outputs, 16 * tasks) * 16;
}

// y (n, outputs) from x (n, inputs). A task's tokens stay in the L2 cache while weights stream by.
static void matmul(Worker *worker, const Linear *layer, const float *x, Int n, float *y,
                    Ending ending) {
    const Int l2_floats = 65536;
    Int K = layer->inputs, N = layer->outputs;
    Int tiles_that_fit = MAX(1, l2_floats / (K * TILE_TOKENS));
    Int token_blocks = divide_up(n, tiles_that_fit * TILE_TOKENS);
    Int tokens = divide_up(n, token_blocks * TILE_TOKENS) * TILE_TOKENS;
    Int outputs = outputs_in_a_task(worker, N);
    Int output_blocks = divide_up(N, outputs);

    // Each thread rounds a task's tokens for itself, and keeps them for its next task.
    bool int8 = layer->bytes == 1;
    _Alignas(64) int16_t rounded[int8 ? tokens * K : 1];
    Rounding rounding[int8 ? tokens : 1];
    Int rounded_from = -1;  // the first token that `rounded` holds

    FOR_EACH_TASK(task, worker, divide_up(n, tokens) * output_blocks) {
        Int token = task / output_blocks * tokens;
        Int count = MIN(tokens, n - token);
        Int first = task % output_blocks * outputs;
        Int end = MIN(first + outputs, N);
        if (int8 && rounded_from != token) {
            for (Int t = 0; t < count; t++) {
                const float *inputs = x + (token + t) * K;
                rounding[t].scale = round_inputs(inputs, K, rounded + t * K);
                rounding[t].offset = offset_of(layer, inputs);
            }
            rounded_from = token;
        }
        const void *inputs = int8 ? (const void *)rounded : x + token * K;
        matmul_block(layer, first, end, inputs, int8 ? rounding : NULL, count, y + token * N, ending);
    }
}
