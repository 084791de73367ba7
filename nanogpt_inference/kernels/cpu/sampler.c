// The sampler.
//
// It gives the token that model.py's `sample_by_sorting` gives, from the same random numbers.
// Top-k and top-p both ask for a threshold, which quickselect finds without a sort.

#include "threads.h"

enum { GROUP = 256 };  // as in backends/sampling.py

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

// Number `i` of backends/sampling.py's `exponentials`.
static float keyed_exponential(uint64_t key, Int i) {
    uint64_t bits = mix(mix(key) + (i + 1) * 0x9E3779B97F4A7C15) & 0x7fffff;
    return -logf((bits + 0.5f) * 0x1p-23f);
}

// As backends/sampling.py's `draw_by_key`:
// a race among the groups of ids, and then one within the winner.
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

// One row's token, or -1 if its logits are not finite.
static Int choose_token(const float *logits, Int V, float temperature, Int k, float p, uint64_t key,
                        _Atomic int *status) {
    Candidate *candidates = malloc((2 * V + LANES) * sizeof(Candidate));
    if (!candidates) {
        *status = OUT_OF_MEMORY;
        return -1;
    }
    Int kept = filter(logits, V, temperature, k, p, candidates, candidates + V);
    Int token = kept == 0 ? -1 : kept == 1 ? candidates[0].id : draw_by_key(candidates, kept, key);
    free(candidates);
    return token;
}

// As in backends/rows.py.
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
    _Atomic int status;
} Sampling;

// Draw each row's next token with its own settings and key, and append it as `Rows.advance` does.
static void sample_rows(Worker *worker, void *argument) {
    Sampling *s = argument;
    const Rows *rows = s->rows;
    FOR_EACH_TASK(i, worker, rows->n) {
        Int token = 0;
        if (rows->left[i] > 0) {
            token = choose_token(s->logits + i * s->V, s->V, rows->temperature[i], rows->top_k[i],
                                 rows->top_p[i], rows->key[i], &s->status);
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

int sample(const float *logits, Int V, const Rows *rows, Threads *threads) {
    Sampling sampling = {logits, V, rows};
    bool worth_threads = rows->n > 1 && rows->n * V > 20000;
    in_parallel(worth_threads ? threads : &(Threads){.count = 1}, sample_rows, &sampling);
    return sampling.status;
}
