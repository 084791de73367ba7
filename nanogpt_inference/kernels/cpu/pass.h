// What a pass works on: the model, the cache and the tokens. calls.py mirrors these structures.

#pragma once

#include "gemm.h"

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

// Texts that lie end to end, as in backends/packed.py. A decode step leaves some fields NULL.
typedef struct {
    Int n;
    const Int *ids, *pos;
    const Int *row;     // NULL: token i is row i's
    const Int *slot;    // NULL: the one after the row's other own tokens
    const Int *prefix_len;  // NULL: 0
    const Int *prefix_row;
} Tokens;

typedef struct {
    Int id, pos, row, slot, prefix_len, prefix_row;
} Token;

static Token token_at(const Tokens *tokens, Int i) {
    Token token = {.id = tokens->ids[i], .pos = tokens->pos[i]};
    token.row = tokens->row ? tokens->row[i] : i;
    token.prefix_len = tokens->prefix_len ? MIN(tokens->prefix_len[i], token.pos) : 0;  // a parked row has none
    token.prefix_row = token.prefix_len ? tokens->prefix_row[i] : -1;
    token.slot = tokens->slot ? tokens->slot[i] : token.pos - token.prefix_len;
    return token;
}

// One pass of a micro-batch through the model, with the memory for its activations.
typedef struct {
    const Model *model;
    const Cache *cache, *prefixes;
    Int n, n_wanted;
    Token *tokens;
    Int *every;     // the tokens' numbers: 0, 1, 2 and so on
    Int *by_prefix;  // the same, sorted by prefix
    Int *wanted;    // the numbers of those whose output is wanted
    float *output;  // (n_wanted, C): the head's input for those
    float *logits;  // (n_wanted, V)
    float *x, *y, *qkv, *wide;  // (n, C), (n, C), (n, 3C) and (n, the MLP's width)
    Scratch scratch;
} Pass;

enum { TOKENS_IN_A_TASK = 16, TOKENS_IN_A_PASS = 256 };

#define FOR_EACH_TOKEN(i, worker, n)                                \
    FOR_EACH_TASK(task, worker, divide_up(n, TOKENS_IN_A_TASK))     \
    for (Int i = task * TOKENS_IN_A_TASK; i < MIN(n, (task + 1) * TOKENS_IN_A_TASK); i++)

// Is everything that the token will read or write there?
static bool in_range(const Pass *pass, Int i) {
    Token token = pass->tokens[i];
    const Cache *cache = pass->cache;
    Int earlier = token.pos - token.prefix_len;  // of its text's own tokens
    if (token.id < 0 || token.id >= pass->model->wte.outputs) return false;
    if (token.pos < 0 || token.pos >= pass->model->wpe.outputs) return false;
    if (token.prefix_len < 0 || token.prefix_len > pass->prefixes->slots) return false;
    if (token.prefix_len && (token.prefix_row < 0 || token.prefix_row >= pass->prefixes->rows)) return false;
    if (!cache->layers) return earlier <= i;
    if (token.row < 0 || token.row >= cache->rows) return false;
    return earlier <= token.slot && token.slot < cache->slots;
}

// One step of an insertion sort, which keeps the tokens of a text together.
static void insert_by_prefix(Pass *pass, Int token) {
    Int *sorted = pass->by_prefix;
    Int place = token;
    while (place > 0 && pass->tokens[sorted[place - 1]].prefix_row > pass->tokens[token].prefix_row) {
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
    Int floats = divide_up(n * (6 * C + width) + room_for(n, width), 2) * 2;
    Int bytes = floats * sizeof(float) + n * (sizeof(Token) + 3 * sizeof(Int));
    if (posix_memalign((void **)&pass->x, 64, bytes)) return false;
    pass->y = pass->x + n * C;
    pass->output = pass->y + n * C;
    pass->qkv = pass->output + n * C;
    pass->wide = pass->qkv + 3 * n * C;
    pass->scratch.panels = pass->wide + n * width;
    pass->every = (Int *)(pass->x + floats);
    pass->by_prefix = pass->every + n;
    pass->wanted = pass->by_prefix + n;
    pass->tokens = (Token *)(pass->wanted + n);
    return true;
}
