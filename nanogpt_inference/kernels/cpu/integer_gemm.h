// Matmuls for many tokens in 16-bit integers, of which a CPU multiplies twice as many as floats.
// Start reading at the last function.
//
// A token's inputs and an output's weights are both rounded in blocks, each with a scale of its own.
// So a token's result does not depend on the others. Each lane holds one output's sum, and a panel
// of weights that has been rounded once serves all tokens from the L1 cache.
// An outlier would leave the rest of its block too few steps, so a token with one keeps its floats.

#pragma once

#include "matmul.h"

enum {
    BLOCK = 256,        // numbers that share a scale
    PAIRS = BLOCK / 2,  // one lane holds two
    VECTORS = 3,        // of outputs, in a panel
    PANEL_OUTPUTS = VECTORS * LANES,
    TOKENS_AT_ONCE = LANES / 2,  // so that their sums fill the registers
    MOST_TOKENS = 512,           // in a task
};

typedef struct {
    int32_t pairs[PAIRS];
    float scale;
    float offset;       // of a token's first block: what the layer's centre adds to its outputs
    bool keeps_floats;  // also of its first block
} Rounded;

// ---- What differs between CPUs ----

// For few tokens, rounding the weights costs more than it saves. float32 weights stay exact.
// int8 gains less, as matmul.h multiplies integers for it too.
INLINE bool rounding_pays(const Linear *layer, Int n) {
    if (layer->bytes == 1) return LANES == 16 && n >= 160;
    return layer->bytes == 2 && n >= (LANES == 16 ? 32 : 96);
}

// The larger of |x| and top.
INLINE Vector larger_size(Vector x, Vector top) {
#if LANES == 16
    return _mm512_max_ps(_mm512_abs_ps(x), top);
#else
    return _mm256_max_ps(_mm256_andnot_ps(all(-0.0f), x), top);
#endif
}

// Two vectors as 16-bit integers. Their order does not matter, as inputs and weights share it.
INLINE Bits as_pairs(Vector a, Vector b) {
#if LANES == 16
    return (Bits)_mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
#else
    return (Bits)_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
#endif
}

// a0 b0 a1 b1 and so on, in two vectors.
INLINE void interleave(Bits a, Bits b, Bits both[2]) {
#if LANES == 16
    Bits order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    both[0] = (Bits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
    both[1] = (Bits)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + 8), (__m512i)b);
#else
    __m256i low = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    __m256i high = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
    both[0] = (Bits)_mm256_permute2x128_si256(low, high, 0x20);
    both[1] = (Bits)_mm256_permute2x128_si256(low, high, 0x31);
#endif
}

// ---- Rounding ----

// Like a deck of cards, a square is transposed by perfect shuffles: log2(LANES) of them.
INLINE void transpose_square(Bits rows[LANES]) {
    UNROLL for (int size = 1; size < LANES; size *= 2) {
        Bits shuffled[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) interleave(rows[i], rows[i + LANES / 2], shuffled + 2 * i);
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = shuffled[i];
    }
}

// As `load_weights`, but int8 codes become floats too.
INLINE Vector load_floats(const void *numbers, int bytes, Int at, Int left) {
    if (bytes != 1) return load_weights(numbers, bytes, at, left);
    int8_t some[16] = {0};
    const void *from = (const int8_t *)numbers + at;
    if (left < LANES) from = memcpy(some, from, left);
#if LANES == 16
    return to_floats((Bits)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#else
    return to_floats((Bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#endif
}

// Round a block, and return its scale, which is NaN if one of its numbers is.
// No sum of products can overflow 32 bits, since neither block is longer than 46,000.
INLINE float round_block(const Vector x[BLOCK / LANES], Bits pairs[PAIRS / LANES]) {
    Vector top = all(0), squares[2] = {all(0), all(0)};
    UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        top = larger_size(x[i], top);
        squares[i % 2] += x[i] * x[i];
    }
    float by_length = sqrtf(sum(squares[0] + squares[1])) / 46000 + 1e-18f;
    float scale = MAX(largest(top) / 32767, by_length);
    UNROLL for (int i = 0; i < PAIRS / LANES; i++) {
        pairs[i] = as_pairs(x[2 * i] * (1 / scale), x[2 * i + 1] * (1 / scale));
    }
    return scale;
}

// Is the largest input over `spread` times the largest of some lane?
INLINE bool has_outlier(const float *inputs, Int K, float spread) {
    Vector top = all(0);
    for (Int k = 0; k < K; k += LANES) top = larger_size(load_some(inputs + k, K - k, 0), top);
    float smallest = -largest(-top);
    return largest(top) > spread * smallest;
}

// A block from number `at` on, of which `left` exist. The rest is zeros.
INLINE void load_block(const void *numbers, int bytes, Int at, Int left, Vector x[BLOCK / LANES]) {
    UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
        x[i] = left > i * LANES ? load_floats(numbers, bytes, at + i * LANES, left - i * LANES) : all(0);
    }
}

typedef struct {
    Bits pairs[PAIRS][VECTORS];
    Vector scales[VECTORS];
} Panel;

// One block of the weights of PANEL_OUTPUTS outputs, with an output in each lane.
INLINE void round_panel(const Linear *layer, int bytes, Int first, Int from, Int left, Panel *panel) {
    for (int v = 0; v < VECTORS; v++) {
        Bits rows[PAIRS / LANES][LANES];
        for (int lane = 0; lane < LANES; lane++) {
            Int output = MIN(first + v * LANES + lane, layer->outputs - 1);
            Vector x[BLOCK / LANES];
            Bits pairs[PAIRS / LANES];
            load_block(layer->weights, bytes, output * layer->inputs + from, left, x);
            float scale = round_block(x, pairs);
            panel->scales[v][lane] = bytes == 1 ? scale * layer->scales[output] : scale;
            UNROLL for (int i = 0; i < PAIRS / LANES; i++) rows[i][lane] = pairs[i];
        }
        for (int i = 0; i < PAIRS / LANES; i++) {
            transpose_square(rows[i]);
            UNROLL for (int k = 0; k < LANES; k++) panel->pairs[i * LANES + k][v] = rows[i][k];
        }
    }
}

// result[token] += its block of inputs times the panel, as far as the first `count` pairs.
// It also asks for the memory at `ahead`, moving on by `pace` bytes for each pair.
static void multiply_block(const Panel *panel, const Rounded *x, Int count, Vector result[][VECTORS],
                           uintptr_t ahead, Int pace) {
    Bits sums[TOKENS_AT_ONCE][VECTORS];
    UNROLL for (int t = 0; t < TOKENS_AT_ONCE; t++) {
        UNROLL for (int v = 0; v < VECTORS; v++) sums[t][v] = (Bits){0};
    }
    for (Int k = 0; k < count; k++) {
        PREFETCH_TO_L2(ahead + k * pace);
        __builtin_prefetch((const char *)(x + TOKENS_AT_ONCE) + k * 4 * TOKENS_AT_ONCE);
        Bits weights[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            weights[v] = panel->pairs[k][v];
            KEEP_IN_A_REGISTER(weights[v]);
        }
        UNROLL for (int t = 0; t < TOKENS_AT_ONCE; t++) {
            Bits pair = x[t].pairs[k] - (Bits){0};
            UNROLL for (int v = 0; v < VECTORS; v++) {
                sums[t][v] = add_products(sums[t][v], (Shorts)weights[v], (Shorts)pair);
            }
        }
    }
    UNROLL for (int t = 0; t < TOKENS_AT_ONCE; t++) {
        UNROLL for (int v = 0; v < VECTORS; v++) {
            result[t][v] += to_floats(sums[t][v]) * (panel->scales[v] * x[t].scale);
        }
    }
}

// LANES outputs of one token, from number `first` on, with nothing rounded.
static Vector in_floats(const Linear *layer, Int first, const float *inputs) {
    Int K = layer->inputs;
    Vector sums[LANES] = {0}, result = all(0);
    for (Int k = 0; k < K; k += LANES) {
        Vector x = load_some(inputs + k, K - k, 0);
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            Int output = MIN(first + lane, layer->outputs - 1);
            sums[lane] += x * load_floats(layer->weights, layer->bytes, output * K + k, K - k);
        }
    }
    for (int lane = 0; lane < LANES; lane++) result[lane] = sum(sums[lane]);
    if (layer->bytes == 1) result *= load_some(layer->scales + first, layer->outputs - first, 0);
    return result;
}

// PANEL_OUTPUTS outputs, from number `first` on, for n tokens. Their next block is `stride` on in x.
static void integer_panel(const Linear *layer, Int first, const float *inputs, const Rounded *x,
                          Int stride, Int n, float *y, Ending ending) {
    Int K = layer->inputs, N = layer->outputs, tiles = divide_up(n, TOKENS_AT_ONCE);
    Vector result[tiles * TOKENS_AT_ONCE][VECTORS];
    memset(result, 0, sizeof result);
    Int pace = 2 * PANEL_OUTPUTS * layer->bytes / tiles + 1;  // which covers the next panel's weights
    uintptr_t ahead = (uintptr_t)layer->weights + (first + PANEL_OUTPUTS) * K * layer->bytes;
    for (Int from = 0; from < K; from += BLOCK) {
        Panel panel;
        if (layer->bytes == 1) round_panel(layer, 1, first, from, K - from, &panel);
        else if (K - from >= BLOCK) round_panel(layer, 2, first, from, BLOCK, &panel);
        else round_panel(layer, 2, first, from, K - from, &panel);
        Int count = MIN(PAIRS, divide_up(K - from, 2 * LANES) * LANES);
        for (Int t = 0; t < n; t += TOKENS_AT_ONCE) {
            multiply_block(&panel, x + from / BLOCK * stride + t, count, result + t, ahead, pace);
            ahead += count * pace;
        }
    }
    for (Int t = 0; t < n; t++) {
        for (Int v = 0, output = first; v < VECTORS && output < N; v++, output += LANES) {
            float *to = y + t * N + output;
            Vector value = x[t].keeps_floats ? in_floats(layer, output, inputs + t * K) : result[t][v];
            value += x[t].offset;
            if (layer->bias) value += load_some(layer->bias + output, N - output, 0);
            if (ending >= EXACT_GELU) value = gelu(value, ending == TANH_GELU);
            if (ending == ADD) value += load_some(to, N - output, 0);
            store_some(to, N - output, value);
        }
    }
}

// As `matmul`, for weights of 8 or 16 bits. `room` and `spread` are those of gemm.h's `Scratch`.
static void integer_gemm(Worker *worker, const Linear *layer, const float *x, Int n, float *y,
                         Ending ending, float *room, float spread) {
    Int K = layer->inputs, N = layer->outputs, tiles = divide_up(n, TOKENS_AT_ONCE);
    Int stride = tiles * TOKENS_AT_ONCE;
    Rounded *rounded = (Rounded *)room;  // (blocks, stride); past the last token, that one again
    FOR_EACH_TASK(tile, worker, tiles) {
        for (Int t = tile * TOKENS_AT_ONCE; t < (tile + 1) * TOKENS_AT_ONCE; t++) {
            const float *inputs = x + MIN(t, n - 1) * K;
            rounded[t].offset = offset_of(layer, inputs);
            rounded[t].keeps_floats = has_outlier(inputs, K, spread);
            for (Int from = 0; from < K; from += BLOCK) {
                Vector block[BLOCK / LANES];
                Bits pairs[PAIRS / LANES];
                load_block(inputs, 4, from, K - from, block);
                Rounded *to = &rounded[from / BLOCK * stride + t];
                to->scale = round_block(block, pairs);
                memcpy(to->pairs, pairs, sizeof pairs);
            }
        }
    }
    Int outputs = divide_up(outputs_in_a_task(worker, N), PANEL_OUTPUTS) * PANEL_OUTPUTS;
    Int output_blocks = divide_up(N, outputs);
    Int token_blocks = MAX(divide_up(n, MOST_TOKENS), divide_up(worker->team->threads->count, output_blocks));
    Int tokens = divide_up(tiles, token_blocks) * TOKENS_AT_ONCE;
    FOR_EACH_TASK(task, worker, divide_up(n, tokens) * output_blocks) {
        Int token = task / output_blocks * tokens;
        Int first = task % output_blocks * outputs;
        for (Int output = first; output < MIN(first + outputs, N); output += PANEL_OUTPUTS) {
            integer_panel(layer, output, x + token * K, rounded + token, stride,
                          MIN(tokens, n - token), y + token * N, ending);
        }
    }
}
