// GPT-2's forward pass and its sampler, for a CPU. cpu_calls.py calls them.
//
// A decode step on a CPU is limited by reading the weights. So the matmuls read float16 or int8
// where torch stores it, widen it in registers, and ask for the next rows while they work. The
// order of a sum does not depend on the threads, so results repeat exactly.
//
//     1. Vectors     2. Threads     3. Matmuls     4. Attention     5. The model     6. Sampling

#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// A function that is always inlined is compiled anew for each constant argument.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define PREFETCH_TO_L2(address) __builtin_prefetch((const void *)(address), 0, 2)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t Int;

enum { DONE, OUT_OF_MEMORY, OUT_OF_RANGE };  // what an exported function returns

INLINE Int divide_up(Int a, Int b) { return (a + b - 1) / b; }

// ---- 1. Vectors ----
//
// The compiler maps arithmetic on these types to the CPU's instructions. Only their width, the
// widening of weights and the matmuls of integers differ between CPUs.

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#define TILE_TOKENS 6  // a tile of a matmul fills 32 registers
#elif defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define LANES 8
#define TILE_TOKENS 3  // or 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_TOKENS 6
#else
#define LANES 4
#define TILE_TOKENS 3
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));  // a comparison gives 1s or 0s
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));  // two in each lane
typedef float Four __attribute__((vector_size(16)));

// Without this, GCC reads a vector from memory again at every use.
#if defined(__x86_64__)
#define KEEP_IN_A_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_A_REGISTER(x)
#endif

INLINE Vector all(float x) { return x - (Vector){0}; }

INLINE Vector choose(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

INLINE Vector larger(Vector a, Vector b) { return choose(a > b, a, b); }

INLINE Vector absolute(Vector x) { return larger(x, -x); }

INLINE Vector load(const void *from) {
    Vector x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Vector x) { memcpy(to, &x, sizeof x); }

// The same for the end of an array, where `left` values remain. Lanes beyond them get `padding`.
INLINE Vector load_some(const float *from, Int left, float padding) {
    if (left >= LANES) return load(from);
    Vector x = all(padding);
    memcpy(&x, from, left * sizeof(float));
    return x;
}

INLINE void store_some(float *to, Int left, Vector x) {
    if (left >= LANES) store(to, x);
    else memcpy(to, &x, left * sizeof(float));
}

INLINE Vector load_half(const uint16_t *from) {
#if defined(__AVX512BW__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    Bits half = {from[0], from[1], from[2], from[3]};
    Bits magnitude = half & 0x7fff;
    Vector x = (Vector)(magnitude << 13) * 0x1p112f;  // the exponent's bias goes from 15 to 127
    x = choose(magnitude >= 0x7c00, (Vector)((Bits)x | 0x7f800000), x);  // infinity and NaN
    return choose(half >= 0x8000, -x, x);
#endif
}

INLINE Shorts load_int8(const int8_t *from) {
#if defined(__AVX512BW__)
    return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
#elif defined(__AVX2__) && defined(__F16C__)
    return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif defined(__aarch64__)
    return vmovl_s8(vld1_s8(from));
#else
    return (Shorts){from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
#endif
}

// Multiply a by b, and add two of the matmuls to each of the sums.
INLINE Bits add_products(Bits sums, Shorts a, Shorts b) {
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
    return (Bits)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
    return sums + (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && defined(__F16C__)
    return sums + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(a), vget_low_s16(b)), a, b);
#else
    Bits low = (Bits){a[0], a[1], a[2], a[3]} * (Bits){b[0], b[1], b[2], b[3]};
    Bits high = (Bits){a[4], a[5], a[6], a[7]} * (Bits){b[4], b[5], b[6], b[7]};
    return sums + low + high;
#endif
}

// A vector's quarters, or its halves, added up.
INLINE Four fold(Vector x) {
#if LANES == 16
    __m256 y = _mm512_castps512_ps256(x) + (__m256)_mm512_extractf64x4_pd((__m512d)x, 1);
    return _mm256_castps256_ps128(y) + _mm256_extractf128_ps(y, 1);
#elif LANES == 8
    return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
#else
    return x;
#endif
}

INLINE float sum(Vector x) {
    Four f = fold(x);
    return (f[0] + f[1]) + (f[2] + f[3]);
}

// The sums of four vectors, in fewer instructions than one by one.
INLINE Four four_sums(const Vector x[4]) {
    Four a = fold(x[0]), b = fold(x[1]), c = fold(x[2]), d = fold(x[3]);
    Four ab = (Four){a[0], a[2], b[0], b[2]} + (Four){a[1], a[3], b[1], b[3]};
    Four cd = (Four){c[0], c[2], d[0], d[2]} + (Four){c[1], c[3], d[1], d[3]};
    return (Four){ab[0], ab[2], cd[0], cd[2]} + (Four){ab[1], ab[3], cd[1], cd[3]};
}

INLINE float largest(Vector x) {
    float top = x[0];
    for (int i = 1; i < LANES; i++) top = MAX(x[i], top);
    return top;
}

#define ROUNDER 0x1.8p23f  // adding this rounds to a whole number, in the low bits

// exp(x) for x <= 0. With x = n ln 2 + r, it is 2^n times exp(r), and r is small enough for a
// Taylor series. A NaN stays a NaN.
INLINE Vector exponential(Vector x) {
    Bits tiny = x < -87.0f;
    x = choose(tiny, all(0), x);
    Vector rounded = x * 1.44269504f + ROUNDER;
    Vector n = rounded - ROUNDER;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, for precision
    Vector series = all(1);
    UNROLL for (int i = 7; i > 0; i--) series = 1.0f + series * (r * (1.0f / i));
    Vector power = (Vector)((((Bits)rounded + 127) & 0xff) << 23);
    return choose(tiny, all(0), series * power);
}

INLINE Vector gelu(Vector x, bool tanh_form) {
    Vector size = absolute(x);
    Vector tail;  // the share of the distribution that lies beyond |x|
    if (tanh_form) {
        Vector e = exponential(-1.59576912f * size * (1.0f + 0.044715f * size * size));
        tail = e / (1.0f + e);
    } else {  // Abramowitz and Stegun's formula 7.1.26 for erf, whose error is under 1.5e-7
        const float terms[] = {1.06140543f, -1.45315203f, 1.42141374f, -0.28449674f, 0.25482959f};
        Vector t = 1.0f / (1.0f + 0.3275911f * 0.70710678f * size);
        Vector series = all(0);
        UNROLL for (int i = 0; i < 5; i++) series = (series + terms[i]) * t;
        tail = 0.5f * series * exponential(-0.5f * size * size);
    }
    return x * choose(x > 0, 1.0f - tail, tail);
}

// ---- 2. Threads ----
//
// Every thread runs the same code, which is a series of phases. A phase is a number of tasks, and
// each thread takes the next free one. The phase ends when its tasks are done, not when all threads
// have arrived. So a thread that the system has put to sleep holds nobody up, unless it has a task.
//
// The threads are torch's own. Python hands us the function that starts them, from the OpenMP
// library that torch has loaded. So the compiler needs no OpenMP, and no second library is loaded.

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

// ---- 3. Matmuls ----
//
// Float weights multiply float32 inputs. For int8 weights, the inputs are rounded to 16-bit
// integers, because a CPU multiplies twice as many of those at once. Both kinds go through the
// same code, so the integers are cast to Vector when loaded, and back to Shorts when multiplied.
// Those casts change no bits.

typedef struct {
    const void *weights;  // (outputs, inputs), as nn.Linear has them
    const float *scales;  // for int8, a factor for each output; otherwise NULL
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
    if (bytes != 1) return sums.floats;
#if LANES == 16
    return _mm512_cvtepi32_ps((__m512i)sums.integers);
#elif LANES == 8
    return _mm256_cvtepi32_ps((__m256i)sums.integers);
#else
    return (Vector){sums.integers[0], sums.integers[1], sums.integers[2], sums.integers[3]};
#endif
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
    scale = MAX(scale, sum(total) * 127 / 2e9f);  // a sum of matmuls must fit in 32
    for (Int k = 0; k < K; k++) {
        float whole = x[k] * (1 / scale) + ROUNDER;
        int32_t bits;
        memcpy(&bits, &whole, sizeof bits);
        rounded[k] = bits;  // the low 16 are the integer
    }
    return scale;
}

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

// The outputs from `first` up to `end`, for `n` tokens. Only rounded inputs have `x_scales`.
static void matmul_block(const Linear *layer, Int first, Int end, const void *x,
                          const float *x_scales, Int n, float *y, Ending ending) {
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
                if (x_scales) result[t] *= x_scales[token + t];
                Four value = result[t] * scale + bias;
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

// y (n, outputs) from x (n, inputs). A task's tokens stay in the L2 cache while weights stream by.
static void matmul(Worker *worker, const Linear *layer, const float *x, Int n, float *y,
                    Ending ending) {
    const Int l2_floats = 65536;
    Int K = layer->inputs, N = layer->outputs;
    Int tiles_that_fit = MAX(1, l2_floats / (K * TILE_TOKENS));
    Int token_blocks = divide_up(n, tiles_that_fit * TILE_TOKENS);
    Int tokens = divide_up(n, token_blocks * TILE_TOKENS) * TILE_TOKENS;
    Int outputs = divide_up(N, 16 * 4 * worker->team->threads->count) * 16;
    Int output_blocks = divide_up(N, outputs);

    // Each thread rounds a task's tokens for itself, and keeps them for its next task.
    bool int8 = layer->bytes == 1;
    _Alignas(64) int16_t rounded[int8 ? tokens * K : 1];
    float scales[int8 ? tokens : 1];
    Int rounded_from = -1;  // the first token that `rounded` holds

    FOR_EACH_TASK(task, worker, divide_up(n, tokens) * output_blocks) {
        Int token = task / output_blocks * tokens;
        Int count = MIN(tokens, n - token);
        Int first = task % output_blocks * outputs;
        Int end = MIN(first + outputs, N);
        if (int8 && rounded_from != token) {
            for (Int t = 0; t < count; t++) {
                scales[t] = round_inputs(x + (token + t) * K, K, rounded + t * K);
            }
            rounded_from = token;
        }
        const void *inputs = int8 ? (const void *)rounded : x + token * K;
        const float *x_scales = int8 ? scales : NULL;
        matmul_block(layer, first, end, inputs, x_scales, count, y + token * N, ending);
    }
}

// ---- 4. Attention ----
//
// A token's keys may lie in two places: in a prefix that it shares with others, and in its own row.
// So attention runs in parts, and each part is added to a running softmax.

enum { SPAN = 64 };  // keys whose scores are held at once

typedef struct {
    const float *q;  // (D,)
    float *y;        // (D,): the values so far, each weighted by exp(score - top)
    float top;       // the highest score so far
    float total;     // of the weights
    Int count;       // how many keys of the present part it sees
} Query;

// For one query: the vectors run along the head.
static void attend_one(Query *query, const float *keys, const float *values, Int D) {
    float scale = 1 / sqrtf(D);
    for (Int first = 0; first < query->count; first += SPAN) {
        Int n = MIN(SPAN, query->count - first);
        float weights[SPAN];
        float top = query->top;
        for (Int s = 0; s < n; s++) {
            const float *key = keys + (first + s) * D;
            Vector dot = all(0);
            for (Int d = 0; d < D; d += LANES) {
                PREFETCH_TO_L2(values + (first + s) * D + d);
                PREFETCH_TO_L2((uintptr_t)(key + d) + 16 * D * sizeof(float));
                dot += load_some(query->q + d, D - d, 0) * load_some(key + d, D - d, 0);
            }
            weights[s] = sum(dot) * scale;
            top = MAX(weights[s], top);
        }
        float fade = expf(query->top - top);
        Vector total = all(0);
        for (Int s = 0; s < n; s += LANES) {
            Vector weight = exponential(load_some(weights + s, n - s, -INFINITY) - top);
            store(weights + s, weight);
            total += weight;
        }
        query->top = top;
        query->total = query->total * fade + sum(total);
        for (Int d = 0; d < D; d += LANES) {
            Vector y = load_some(query->y + d, D - d, 0) * fade;
            for (Int s = 0; s < n; s++) {
                y += weights[s] * load_some(values + (first + s) * D + d, D - d, 0);
            }
            store_some(query->y + d, D - d, y);
        }
    }
}

// sums[i] += matrix[i * across + j * along] * vectors[j], for `rows` <= 8 sums and `n` vectors.
INLINE void add_rows(Vector *sums, Int rows, const float *matrix, Int across, Int along,
                     const Vector *vectors, Int n) {
    Vector held[8];
    const float *row[8];  // past the last row, compute that one again
    UNROLL for (int i = 0; i < 8; i++) {
        held[i] = all(0);
        row[i] = matrix + MIN(i, rows - 1) * across;
    }
    for (Int j = 0; j < n; j++) {
        UNROLL for (int i = 0; i < 8; i++) held[i] += row[i][j * along] * vectors[j];
    }
    UNROLL for (int i = 0; i < 8; i++) {
        if (i < rows) sums[i] += held[i];
    }
}

// For up to LANES queries that have the same keys: each query takes a lane, so a key is read once.
static void attend_many(Query *queries, Int n, const float *keys, const float *values, Int D) {
    Vector q[D], y[D], top, total, count;
    float scale = 1 / sqrtf(D);
    for (int lane = 0; lane < LANES; lane++) {
        const Query *query = &queries[MIN(lane, n - 1)];
        top[lane] = query->top;
        total[lane] = query->total;
        count[lane] = query->count;
        for (Int d = 0; d < D; d++) {
            q[d][lane] = query->q[d] * scale;
            y[d][lane] = query->y[d];
        }
    }
    Int most = largest(count);
    for (Int first = 0; first < most; first += SPAN) {
        Int span = MIN(SPAN, most - first);
        Vector weights[SPAN];
        memset(weights, 0, span * sizeof(Vector));
        for (Int s = 0; s < span; s += 8) {
            add_rows(weights + s, MIN(8, span - s), keys + (first + s) * D, D, 1, q, D);
        }
        Vector old_top = top;
        for (Int s = 0; s < span; s++) {
            weights[s] = choose(all(first + s) < count, weights[s], all(-INFINITY));
            top = larger(weights[s], top);
        }
        Vector fade = exponential(old_top - top);
        total *= fade;
        for (Int s = 0; s < span; s++) {
            weights[s] = exponential(weights[s] - top);
            total += weights[s];
        }
        for (Int d = 0; d < D; d++) y[d] *= fade;
        for (Int d = 0; d < D; d += 8) {
            add_rows(y + d, MIN(8, D - d), values + first * D + d, 1, D, weights, span);
        }
    }
    for (int lane = 0; lane < n; lane++) {
        queries[lane].top = top[lane];
        queries[lane].total = total[lane];
        for (Int d = 0; d < D; d++) queries[lane].y[d] = y[d][lane];
    }
}

// One part for some queries. Each has its keys at keys[i], and its values `to_values` further on.
static void attend_part(Query *queries, Int n, const float **keys, Int to_values, Int D) {
    for (Int first = 0, end; first < n; first = end) {
        for (end = first + 1; end < n && keys[end] == keys[first];) end++;
        if (!keys[first]) continue;
        const float *values = keys[first] + to_values;
        if (end - first > LANES / 4) {
            attend_many(queries + first, end - first, keys[first], values, D);
        } else {
            for (Int i = first; i < end; i++) attend_one(&queries[i], keys[i], values, D);
        }
    }
}

// ---- 5. The model ----

typedef struct {
    const float *gain, *shift;  // shift may be NULL
    double eps;
} Norm;

typedef struct {
    Norm ln_1, ln_2;
    Linear qkv, projection, mlp_in, mlp_out;
} Block;

typedef struct {
    Linear wte, wpe, head;
    Norm ln_f;
    const Block *blocks;
    Int layers, heads, tanh_gelu;
} Model;

typedef struct {
    float *const *layers;  // each is (2, rows, H, slots, D); NULL if there is no cache
    Int rows, slots;
    Int to_values, row_stride, head_stride;  // in floats
} Cache;

// Texts that lie end to end, as in operands.py. A decode step leaves some fields NULL.
typedef struct {
    Int n;
    const Int *ids, *pos;
    const Int *row;     // NULL: token i is row i's
    const Int *slot;    // NULL: the one after the row's other own tokens
    const Int *prefix_len;  // NULL: 0
    const Int *prefix;
} Tokens;

typedef struct {
    Int id, pos, row, slot, prefix_len, prefix;
} Token;

static Token token_at(const Tokens *tokens, Int i) {
    Token token = {.id = tokens->ids[i], .pos = tokens->pos[i]};
    token.row = tokens->row ? tokens->row[i] : i;
    token.prefix_len = tokens->prefix_len ? MIN(tokens->prefix_len[i], token.pos) : 0;  // a parked row has none
    token.prefix = token.prefix_len ? tokens->prefix[i] : -1;
    token.slot = tokens->slot ? tokens->slot[i] : token.pos - token.prefix_len;
    return token;
}

// One pass of some of the tokens through the model, with the memory for its activations.
typedef struct {
    const Model *model;
    const Cache *cache, *prefixes;
    Int n, n_wanted;
    Token *tokens;
    Int *every;     // the tokens' numbers: 0, 1, 2 and so on
    Int *by_prefix;  // the same, sorted by prefix
    Int *wanted;    // the numbers of those whose output is wanted
    float *output;  // (n_wanted, C)
    float *x, *y, *qkv, *wide;  // (n, C), (n, C), (n, 3C) and (n, the MLP's width)
} Pass;

enum { TOKENS_IN_A_TASK = 16, TOKENS_IN_A_PASS = 256 };

#define FOR_EACH_TOKEN(i, worker, n)                                \
    FOR_EACH_TASK(task, worker, divide_up(n, TOKENS_IN_A_TASK))     \
    for (Int i = task * TOKENS_IN_A_TASK; i < MIN(n, (task + 1) * TOKENS_IN_A_TASK); i++)

static void embed(const Model *model, Int id, Int pos, float *x) {
    Int C = model->wte.inputs;
    for (Int c = 0; c < C; c += LANES) {
        Vector token = load_weights(model->wte.weights, model->wte.bytes, id * C + c, C - c);
        Vector position = load_weights(model->wpe.weights, model->wpe.bytes, pos * C + c, C - c);
        store_some(x + c, C - c, token + position);
    }
}

static void normalise(const Norm *norm, const float *x, Int C, float *y) {
    Vector total = all(0), squares = all(0);
    for (Int c = 0; c < C; c += LANES) total += load_some(x + c, C - c, 0);
    float mean = sum(total) / C;
    for (Int c = 0; c < C; c += LANES) {
        Vector centred = load_some(x + c, C - c, mean) - mean;
        squares += centred * centred;
    }
    float scale = 1 / sqrtf(sum(squares) / C + norm->eps);
    for (Int c = 0; c < C; c++) {
        y[c] = (x[c] - mean) * scale * norm->gain[c] + (norm->shift ? norm->shift[c] : 0);
    }
}

static float *key_at(const Cache *cache, Int layer, Int row, Int head, Int slot, Int D) {
    return cache->layers[layer] + row * cache->row_stride + head * cache->head_stride + slot * D;
}

// Where a token's own key goes. With no cache, `wide` holds this layer's keys and values.
static float *own_key(const Pass *pass, Int layer, Int token, Int head, Int D) {
    if (!pass->cache->layers) return pass->wide + (head * pass->n + token) * D;
    return key_at(pass->cache, layer, pass->tokens[token].row, head, pass->tokens[token].slot, D);
}

// y for the tokens numbered `queried`, after all tokens have stored their keys and values.
static void attention(Worker *worker, const Pass *pass, Int layer, const Int *queried, Int n) {
    const Token *tokens = pass->tokens;
    Int C = pass->model->wte.inputs, H = pass->model->heads, D = C / H;
    Int to_values = pass->cache->layers ? pass->cache->to_values : pass->n * C;
    FOR_EACH_TOKEN(token, worker, pass->n) {
        for (Int head = 0; head < H; head++) {
            const float *q = pass->qkv + token * 3 * C + head * D;
            float *key = own_key(pass, layer, token, head, D);
            memcpy(key, q + C, D * sizeof(float));
            memcpy(key + to_values, q + 2 * C, D * sizeof(float));
        }
    }
    Int tiles = divide_up(n, LANES);
    FOR_EACH_TASK(task, worker, H * tiles) {
        Int head = task / tiles;
        Int first = task % tiles * LANES;
        Int count = MIN(LANES, n - first);
        Query queries[LANES];
        const float *keys[LANES];
        const Int *places = (n == pass->n ? pass->by_prefix : pass->every) + first;  // in `queried`
        for (Int i = 0; i < count; i++) {  // first the prefixes
            Int token = queried[places[i]];
            Int prefix_len = tokens[token].prefix_len;
            float *y = memset(pass->y + places[i] * C + head * D, 0, D * sizeof(float));
            queries[i] = (Query){pass->qkv + token * 3 * C + head * D, y, -1e30f, 0, prefix_len};
            keys[i] = prefix_len ? key_at(pass->prefixes, layer, tokens[token].prefix, head, 0, D) : NULL;
        }
        attend_part(queries, count, keys, pass->prefixes->to_values, D);
        for (Int i = 0; i < count; i++) {  // then the texts' own tokens
            Int token = queried[places[i]];
            Int earlier = tokens[token].pos - tokens[token].prefix_len;
            queries[i].count = earlier + 1;
            keys[i] = own_key(pass, layer, token, head, D) - earlier * D;
        }
        attend_part(queries, count, keys, to_values, D);
        for (Int i = 0; i < count; i++) {
            float scale = 1 / queries[i].total;
            for (Int d = 0; d < D; d++) queries[i].y[d] *= scale;
        }
    }
}

static void run_blocks(Worker *worker, const Pass *pass) {
    const Model *model = pass->model;
    Int C = model->wte.inputs, n = pass->n;
    const Int *queried = pass->every;
    float *x = pass->x, *y = pass->y;
    FOR_EACH_TOKEN(i, worker, n) embed(model, pass->tokens[i].id, pass->tokens[i].pos, x + i * C);

    for (Int layer = 0; layer < model->layers; layer++) {
        const Block *block = &model->blocks[layer];
        FOR_EACH_TOKEN(i, worker, n) normalise(&block->ln_1, x + i * C, C, y + i * C);
        matmul(worker, &block->qkv, y, n, pass->qkv, STORE);
        if (layer == model->layers - 1) {  // from here on, nobody reads the other tokens
            queried = pass->wanted;
            n = pass->n_wanted;
            x = pass->output;
            FOR_EACH_TOKEN(i, worker, n) {
                memcpy(x + i * C, pass->x + queried[i] * C, C * sizeof(float));
            }
        }
        attention(worker, pass, layer, queried, n);
        if (n == 0) return;
        matmul(worker, &block->projection, y, n, x, ADD);
        FOR_EACH_TOKEN(i, worker, n) normalise(&block->ln_2, x + i * C, C, y + i * C);
        Ending activation = model->tanh_gelu ? TANH_GELU : EXACT_GELU;
        matmul(worker, &block->mlp_in, y, n, pass->wide, activation);
        matmul(worker, &block->mlp_out, pass->wide, n, x, ADD);
    }
    FOR_EACH_TOKEN(i, worker, n) normalise(&model->ln_f, x + i * C, C, x + i * C);
}

// The head, for `n` tokens. With no `logits`, it does not run.
typedef struct {
    const Model *model;
    const float *x;
    Int n;
    float *logits;
} Head;

static void run_head(Worker *worker, void *argument) {
    const Head *head = argument;
    if (!head->logits || head->n == 0) return;
    matmul(worker, &head->model->head, head->x, head->n, head->logits, STORE);
}

typedef struct {
    Pass *pass;
    Head head;
} PassAndHead;

static void run_pass(Worker *worker, void *argument) {
    PassAndHead *both = argument;
    run_blocks(worker, both->pass);
    run_head(worker, &both->head);
}

// Is everything that the token will read or write there?
static bool in_range(const Pass *pass, Int i) {
    Token token = pass->tokens[i];
    const Cache *cache = pass->cache;
    Int earlier = token.pos - token.prefix_len;  // of its text's own tokens
    if (token.id < 0 || token.id >= pass->model->wte.outputs) return false;
    if (token.pos < 0 || token.pos >= pass->model->wpe.outputs) return false;
    if (token.prefix_len < 0 || token.prefix_len > pass->prefixes->slots) return false;
    if (token.prefix_len && (token.prefix < 0 || token.prefix >= pass->prefixes->rows)) return false;
    if (!cache->layers) return earlier <= i;
    if (token.row < 0 || token.row >= cache->rows) return false;
    return earlier <= token.slot && token.slot < cache->slots;
}

// One step of an insertion sort, which keeps the tokens of a text together.
static void insert_by_prefix(Pass *pass, Int token) {
    Int *sorted = pass->by_prefix;
    Int place = token;
    while (place > 0 && pass->tokens[sorted[place - 1]].prefix > pass->tokens[token].prefix) {
        sorted[place] = sorted[place - 1];
        place--;
    }
    sorted[place] = token;
}

// Give a pass of `n` tokens its memory, in one block that begins at `x`.
static bool allocate(Pass *pass) {
    Int n = pass->n, C = pass->model->wte.inputs, width = 2 * C;
    for (Int layer = 0; layer < pass->model->layers; layer++) {
        width = MAX(width, pass->model->blocks[layer].mlp_in.outputs);
    }
    Int floats = divide_up(n * (5 * C + width), 2) * 2;
    Int bytes = floats * sizeof(float) + n * (sizeof(Token) + 3 * sizeof(Int));
    if (posix_memalign((void **)&pass->x, 64, bytes)) return false;
    pass->y = pass->x + n * C;
    pass->qkv = pass->y + n * C;
    pass->wide = pass->qkv + 3 * n * C;
    pass->every = (Int *)(pass->x + floats);
    pass->by_prefix = pass->every + n;
    pass->wanted = pass->by_prefix + n;
    pass->tokens = (Token *)(pass->wanted + n);
    return true;
}

// Run the tokens, and put the head's input for some of them in `output`. Those are numbered in
// `wanted`, in rising order, or are all if it is NULL. If `logits` is given, the head runs too.
int forward(const Model *model, const Tokens *tokens, const Cache *cache, const Cache *prefixes,
            const Int *wanted, Int n_wanted, float *output, float *logits, Threads *threads) {
    Int found = 0;  // of the wanted tokens
    for (Int first = 0, end; first < tokens->n; first = end) {
        // Short passes keep the activations in the CPU's caches. A pass ends where a text does.
        end = MIN(first + TOKENS_IN_A_PASS, tokens->n);
        while (end < tokens->n && token_at(tokens, end).row == token_at(tokens, end - 1).row) end++;

        Pass pass = {.model = model, .cache = cache, .prefixes = prefixes, .n = end - first};
        pass.output = output + found * model->wte.inputs;
        if (!allocate(&pass)) return OUT_OF_MEMORY;
        bool fine = true;
        for (Int i = 0; i < pass.n; i++) {
            pass.every[i] = i;
            pass.tokens[i] = token_at(tokens, first + i);
            fine &= in_range(&pass, i);
            insert_by_prefix(&pass, i);
            if (found < n_wanted && (!wanted || wanted[found] == first + i)) {
                pass.wanted[pass.n_wanted++] = i;
                found++;
            }
        }
        Head head = {model, output, found, end == tokens->n ? logits : NULL};
        if (fine) in_parallel(threads, run_pass, &(PassAndHead){&pass, head});
        free(pass.x);
        if (!fine) return OUT_OF_RANGE;
    }
    return found == n_wanted ? DONE : OUT_OF_RANGE;
}

int head(const Model *model, const float *x, Int n, float *logits, Threads *threads) {
    in_parallel(threads, run_head, &(Head){model, x, n, logits});
    return DONE;
}

// ---- 6. Sampling ----
//
// It gives the token that model.py's `sample_by_sorting` gives, from the same random numbers.
// Top-k and top-p both ask for a threshold, which quickselect finds without a sort.

enum { GROUP = 256 };  // as in draws.py

typedef struct {
    float logit, weight;
    int32_t id;
} Candidate;

// The lowest logit such that the candidates above it weigh less than `limit`. It reorders them.
static float threshold(Candidate *candidates, Int n, double limit) {
    float found = INFINITY;
    while (n > 0) {
        float pivot = candidates[n / 2].logit;
        Int above = 0, below = n;  // in the end: [0, above) > pivot, and [below, n) < pivot
        double weight_above = 0, weight_equal = 0;
        for (Int i = 0; i < below;) {
            Candidate candidate = candidates[i];
            if (candidate.logit > pivot) {
                weight_above += candidate.weight;
                candidates[i++] = candidates[above];
                candidates[above++] = candidate;
            } else if (candidate.logit < pivot) {
                candidates[i] = candidates[--below];
                candidates[below] = candidate;
            } else {
                weight_equal += candidates[i++].weight;
            }
        }
        if (weight_above >= limit) {  // the pivot is out
            n = above;
        } else {  // the pivot is in, and some below it may be too
            found = pivot;
            limit -= weight_above + weight_equal;
            candidates += below;
            n -= below;
        }
    }
    return found;
}

// Keep the candidates that reach the threshold, in their order. Return how many.
static Int keep_best(Candidate *candidates, Int n, double limit, Candidate *scratch) {
    float lowest = threshold(memcpy(scratch, candidates, n * sizeof(Candidate)), n, limit);
    Int kept = 0;
    for (Int i = 0; i < n; i++) {
        if (candidates[i].logit >= lowest) candidates[kept++] = candidates[i];
    }
    return kept;
}

static uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

// Number `i` of draws.py's `exponentials`.
static float keyed_exponential(uint64_t key, Int i) {
    uint64_t bits = mix(mix(key) + (i + 1) * 0x9E3779B97F4A7C15) & 0x7fffff;
    return -logf((bits + 0.5f) * 0x1p-23f);
}

// As draws.py's `draw`: a race among the groups of ids, and then one within the winner.
static Int draw_by_key(const Candidate *candidates, Int n, uint64_t key) {
    Int best_first = 0, best_end = 0, token = 0;
    float fastest = -1;
    for (Int first = 0, end; first < n; first = end) {
        Int group = candidates[first].id / GROUP;
        float weight = 0;
        for (end = first; end < n && candidates[end].id / GROUP == group; end++) {
            weight += candidates[end].weight;
        }
        float speed = weight / keyed_exponential(key, GROUP + group);
        if (speed > fastest) fastest = speed, best_first = first, best_end = end;
    }
    fastest = -1;
    for (Int i = best_first; i < best_end; i++) {
        float speed = candidates[i].weight / keyed_exponential(key, candidates[i].id % GROUP);
        if (speed > fastest) fastest = speed, token = candidates[i].id;
    }
    return token;
}

// As model.py's `_multinomial`, given its uniform random number for every id.
static Int draw_by_uniforms(const Candidate *candidates, Int n, const float *uniforms) {
    Int token = 0;
    float fastest = -1;
    for (Int i = 0; i < n; i++) {
        float speed = candidates[i].weight / -logf(MAX(uniforms[candidates[i].id], 1e-30f));
        if (speed > fastest) fastest = speed, token = candidates[i].id;
    }
    return token;
}

// The tokens that top-k and top-p keep, with weights in proportion to their probabilities.
// Returns how many, or 0 if the logits are not finite.
static Int filter(const float *logits, Int V, float temperature, Int k, float p,
                  Candidate *candidates, Candidate *scratch) {
    // Each lane of each 256 logits has a maximum. The k best logits reach the k-th best of those.
    Vector tops = all(-INFINITY);
    Int maxima = 0;
    for (Int first = 0; first < V; first += GROUP) {
        Vector best = all(-INFINITY);
        for (Int i = first; i < MIN(first + GROUP, V); i += LANES) {
            Vector x = load_some(logits + i, V - i, -INFINITY);
            best = larger(choose(x == x, x, all(INFINITY)), best);  // a NaN counts as infinite
        }
        for (int lane = 0; lane < LANES; lane++) scratch[maxima++] = (Candidate){best[lane], 1, 0};
        tops = larger(best, tops);
    }
    float top = largest(tops);
    if (!isfinite(top)) return 0;
    float floor = temperature == 0 ? top : k < maxima ? threshold(scratch, maxima, k) : -INFINITY;

    Int n = 0;
    for (Int i = 0; i < V; i++) {
        if (logits[i] >= floor) candidates[n++] = (Candidate){logits[i], 1, i};
    }
    if (temperature == 0) return 1;  // the lowest id among the best
    if (k < n) n = keep_best(candidates, n, k, scratch);
    double total = 0;
    for (Int i = 0; i < n; i++) {
        candidates[i].weight = expf(candidates[i].logit / temperature - top / temperature);
        total += candidates[i].weight;
    }
    return p < 1 ? keep_best(candidates, n, p * total, scratch) : n;
}

// One row's token, or -1 if its logits are not finite. `key` is used if there are no `uniforms`.
static Int choose_token(const float *logits, Int V, float temperature, Int k, float p, uint64_t key,
                        const float *uniforms, _Atomic int *status) {
    Candidate *candidates = malloc((2 * V + LANES) * sizeof(Candidate));
    if (!candidates) {
        *status = OUT_OF_MEMORY;
        return -1;
    }
    Int kept = filter(logits, V, temperature, k, p, candidates, candidates + V);
    Int token = kept == 0   ? -1
                : kept == 1 ? candidates[0].id
                : uniforms  ? draw_by_uniforms(candidates, kept, uniforms)
                            : draw_by_key(candidates, kept, key);
    free(candidates);
    return token;
}

// The rows of a `Batch`, and for the scheduler's, the fields that `RowFields` adds.
typedef struct {
    Int n, capacity;
    Int *tokens, *length, *last, *pos;
    Int chunk;
    Int *left, *end, *key, *top_k, *made, *cursor;
    const float *temperature, *top_p;
} Rows;

typedef struct {
    const float *logits;  // (n, V)
    Int V;
    const Rows *rows;
    // For a `Batch`, whose rows have no settings or keys of their own:
    float temperature, p;
    Int k;
    const float *uniforms;
    _Atomic int status;
} Sampling;

static int run_sampler(Threads *threads, Work *work, Sampling *sampling) {
    Int n = sampling->rows->n;
    bool worth_threads = n > 1 && n * sampling->V > 20000;
    in_parallel(worth_threads ? threads : &(Threads){.count = 1}, work, sampling);
    return sampling->status;
}

// Draw each row's next token with one setting for all, and append it as `Batch.append` does.
static void sample_batch(Worker *worker, void *argument) {
    Sampling *s = argument;
    const Rows *rows = s->rows;
    FOR_EACH_TASK(i, worker, rows->n) {
        if (rows->length[i] < 0 || rows->length[i] >= rows->capacity) {
            s->status = OUT_OF_RANGE;
            continue;
        }
        const float *logits = s->logits + i * s->V;
        const float *uniforms = s->uniforms ? s->uniforms + i * s->V : NULL;
        Int token = choose_token(logits, s->V, s->temperature, s->k, s->p, 0, uniforms, &s->status);
        rows->tokens[i * rows->capacity + rows->length[i]++] = token;
        rows->last[i] = MAX(token, 0);
        rows->pos[i]++;
    }
}

// The same with each row's own settings and key, appended as `Rows.append` does.
static void sample_by_keys(Worker *worker, void *argument) {
    Sampling *s = argument;
    const Rows *rows = s->rows;
    FOR_EACH_TASK(i, worker, rows->n) {
        Int token = 0;
        if (rows->left[i] > 0) {
            token = choose_token(s->logits + i * s->V, s->V, rows->temperature[i], rows->top_k[i],
                                 rows->top_p[i], rows->key[i], NULL, &s->status);
        }
        bool going = rows->left[i] > 1 && token >= 0 && token != rows->end[i];
        rows->made[i * rows->chunk + rows->cursor[i]++] = token;
        rows->key[i]++;
        rows->left[i] = going ? rows->left[i] - 1 : 0;
        rows->pos[i] = going ? rows->pos[i] + 1 : 0;
        rows->last[i] = going ? token : 0;
        rows->length[i] = rows->pos[i] + 1;
        rows->tokens[i * rows->capacity + rows->pos[i]] = rows->last[i];
    }
}

int sample(const float *logits, Int V, double temperature, Int k, double p, const float *uniforms,
           const Rows *rows, Threads *threads) {
    Sampling sampling = {logits, V, rows, temperature, p, k, uniforms};
    return run_sampler(threads, sample_batch, &sampling);
}

int sample_rows(const float *logits, Int V, const Rows *rows, Threads *threads) {
    return run_sampler(threads, sample_by_keys, &(Sampling){logits, V, rows});
}
