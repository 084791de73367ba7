// Attention. Start reading at the last function.
//
// A token's keys may lie in two places: in a prefix that it shares with others, and in its own row.
// So attention runs in parts, and each part is added to a running softmax.

#pragma once

#include "pass.h"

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
            keys[i] = prefix_len ? key_at(pass->prefixes, layer, tokens[token].prefix_row, head, 0, D) : NULL;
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
