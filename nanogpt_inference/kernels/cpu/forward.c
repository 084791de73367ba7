// GPT-2's forward pass. Every thread runs `run_pass`, and they share the tasks of each line.

#include "attention.h"
#include "gemm.h"
#include "pass.h"

static void embed(const Model *model, Int id, Int pos, float *x);
static void layer_norm(const Norm *norm, const float *x, Int C, float *y);

static void run_pass(Worker *worker, void *argument) {
    const Pass *pass = argument;
    const Model *model = pass->model;
    Ending gelu = model->tanh_gelu ? TANH_GELU : EXACT_GELU;
    Int C = model->wte.inputs;
    Int n = pass->n;
    const Int *queried = pass->every;
    float *x = pass->x;  // (n, C): the residual stream
    float *y = pass->y;  // (n, C): what a norm or attention gives

    FOR_EACH_TOKEN(i, worker, n) embed(model, pass->tokens[i].id, pass->tokens[i].pos, x + i * C);
    for (Int layer = 0; layer < model->layers; layer++) {
        const Block *block = &model->blocks[layer];
        FOR_EACH_TOKEN(i, worker, n) layer_norm(&block->ln_1, x + i * C, C, y + i * C);
        gemm(worker, &block->qkv, y, n, pass->qkv, STORE, pass->scratch);
        if (layer == model->layers - 1) {  // from here on, only the wanted tokens matter
            queried = pass->wanted;
            n = pass->n_wanted;
            x = pass->output;
            FOR_EACH_TOKEN(i, worker, n) {
                memcpy(x + i * C, pass->x + queried[i] * C, C * sizeof(float));
            }
        }
        attention(worker, pass, layer, queried, n);
        if (n == 0) return;
        gemm(worker, &block->projection, y, n, x, ADD, pass->scratch);

        FOR_EACH_TOKEN(i, worker, n) layer_norm(&block->ln_2, x + i * C, C, y + i * C);
        gemm(worker, &block->mlp_in, y, n, pass->wide, gelu, pass->scratch);
        gemm(worker, &block->mlp_out, pass->wide, n, x, ADD, pass->scratch);
    }
    FOR_EACH_TOKEN(i, worker, n) layer_norm(&model->ln_f, x + i * C, C, x + i * C);
    // GPT-2's last norm gives outliers of up to 400 times the rest, but no layer follows their error.
    Scratch for_head = {pass->scratch.panels, 10 * pass->scratch.spread};
    gemm(worker, &model->head, x, n, pass->logits, STORE, for_head);
}

static void embed(const Model *model, Int id, Int pos, float *x) {
    Int C = model->wte.inputs;
    for (Int c = 0; c < C; c += LANES) {
        Vector token = load_weights(model->wte.weights, model->wte.bytes, id * C + c, C - c);
        Vector position = load_weights(model->wpe.weights, model->wpe.bytes, pos * C + c, C - c);
        store_some(x + c, C - c, token + position);
    }
}

static void layer_norm(const Norm *norm, const float *x, Int C, float *y) {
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

// Run the tokens, and give the logits of some. Those are numbered in `wanted`, in rising order, or
// are all if it is NULL.
int forward(const Model *model, const Tokens *tokens, const Cache *cache, const Cache *prefixes,
            const Int *wanted, Int n_wanted, float *logits, Threads *threads) {
    Int found = 0;  // of the wanted tokens
    for (Int first = 0, end; first < tokens->n; first = end) {
        // Short passes keep the activations in the CPU's caches. A pass ends where a text does.
        end = MIN(first + TOKENS_IN_A_PASS, tokens->n);
        while (end < tokens->n && token_at(tokens, end).row == token_at(tokens, end - 1).row) end++;

        Pass pass = {.model = model, .cache = cache, .prefixes = prefixes, .n = end - first};
        // A decode step names no rows. It rounds nothing, or a sample would depend on its batch.
        pass.scratch.spread = tokens->row ? 100 : 0;
        if (!allocate(&pass)) return OUT_OF_MEMORY;
        if (n_wanted) pass.logits = logits + found * model->head.outputs;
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
        if (fine) in_parallel(threads, run_pass, &pass);
        free(pass.x);
        if (!fine) return OUT_OF_RANGE;
    }
    return found == n_wanted ? DONE : OUT_OF_RANGE;
}
