// A transformer's pass over a tree of tokens, on a CPU. Weights are read as they are stored, and all sums are in fp32.
//
// A pass over a few tokens takes as long as reading the weights does, provided that the arithmetic hides behind the
// reading. PyTorch's products do not manage that, and a small model also pays for each of its thousand calls.
//
// The file reads from the bottom of the stack up: vectors, threads, the product, attention, a layer, the pass.
// Nothing is checked here. fast/kernel.py checks every shape and bound, and repeats the structs.

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))  // so that constant arguments unroll the loops

// A loop of up to 8 turns, unrolled, so that the arrays which it indexes can live in registers.
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (long i = 0; i < 8; i++) if (i < (count))

static long min(long a, long b) { return a < b ? a : b; }
static long max(long a, long b) { return a > b ? a : b; }
static long divide_up(long a, long b) { return (a + b - 1) / b; }

// ---------------------------------------------------------------------------------------------------------------------
// Vectors. Only this first part differs between CPUs.
//
// A vector has LANES floats. A tile of 4 x TILE vectors of sums takes three quarters of the registers.
// KEEP_IN_REGISTER emits no instruction. Without it, GCC loads an input again for each use, and clang spills sums.
// add_pairs(a, b) is a0+a1, a2+a3, b0+b1, b2+b3, for each four lanes.

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE = 6 };
typedef __m512 Vector;
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+v"(v))
INLINE Vector from_fp16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE Vector from_bf16(const void *p) {
    return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)), 16);
}
INLINE Vector add_pairs(Vector a, Vector b) { return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xDD); }
INLINE Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }

#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
enum { LANES = 8, TILE = 3 };
typedef __m256 Vector;
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+x"(v))
INLINE Vector from_fp16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE Vector from_bf16(const void *p) {
    return (Vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(p)), 16);
}
INLINE Vector add_pairs(Vector a, Vector b) { return _mm256_hadd_ps(a, b); }
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }

#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, TILE = 6 };
typedef float32x4_t Vector;
#define KEEP_IN_REGISTER(v) __asm__ volatile("" : "+w"(v))
INLINE Vector from_fp16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE Vector from_bf16(const void *p) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p), 16)); }
INLINE Vector add_pairs(Vector a, Vector b) { return vpaddq_f32(a, b); }
INLINE Vector larger(Vector a, Vector b) { return vmaxq_f32(a, b); }

#else
#error "this CPU has none of AVX2, AVX-512 and NEON"
#endif

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
typedef float Four __attribute__((vector_size(16)));

INLINE Vector repeated(float value) { return value - (Vector){0}; }

INLINE Vector load(const float *source) {
    Vector v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store(float *destination, Vector v) { memcpy(destination, &v, sizeof v); }

// The sum of each of four vectors.
INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d) {
    union { Vector whole; Four parts[LANES / 4]; } sums = {add_pairs(add_pairs(a, b), add_pairs(c, d))};
    Four total = sums.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += sums.parts[part];
    return total;
}

INLINE float sum(Vector v) { return sum_each(v, v, v, v)[0]; }

// 1 in the lanes that are above the bound, and 0 in the others.
INLINE Vector above(Vector v, float bound) { return (Vector)((Bits)(v > bound) & (Bits)repeated(1)); }

// e^x for x up to 80, to the last bit or two. It is 2^n e^r, with n whole and r small enough for Taylor's series.
INLINE Vector exponential(Vector x) {
    const float ROUNDER = 0x1.8p23f;  // a sum this large has no fraction, and n lands in its lowest bits
    const float LN2_HIGH = 0.693359375f;
    const float LN2_LOW = -2.12194440e-4f;
    Vector rounded = x * 1.44269504f + ROUNDER;
    Vector n = rounded - ROUNDER;
    Vector r = x - n * LN2_HIGH - n * LN2_LOW;
    Vector series = repeated(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f};
    UNROLLED(term, 7) series = series * r + terms[term];
    Vector power_of_two = (Vector)(((Bits)rounded + 127) << 23);
    Bits vanishes = (Bits)(x < -80.0f);  // as a masked score does
    return (Vector)((Bits)(series * power_of_two) & ~vanishes);
}

// ---------------------------------------------------------------------------------------------------------------------
// Threads. They all run the same function, and share out each of its loops:
//
//     for (long task; next_task(me, count, &task);) { ... }
//
// Tasks are numbered through all the loops, and a thread that is free takes the next number. So slow cores take fewer,
// and no result depends on how many threads there are.

typedef struct Worker Worker;

typedef struct {
    void (*work)(Worker *me, const void *job);
    const void *job;
    long threads;
    _Alignas(128) atomic_long taken;  // each on a cache line of its own
    _Alignas(128) atomic_long finished;
} Team;

struct Worker {
    Team *team;
    long ticket;      // the number of this thread's next task, which may belong to a later loop
    long loop_start;  // the number of this loop's first task
    bool is_busy;
};

// Gives this thread its next task of the loop. Returns false once all threads have finished the loop.
static bool next_task(Worker *me, long count, long *task) {
    if (me->is_busy) {
        me->ticket = atomic_fetch_add(&me->team->taken, 1);
        atomic_fetch_add(&me->team->finished, 1);
    }
    *task = me->ticket - me->loop_start;
    me->is_busy = *task < count;
    if (me->is_busy) return true;

    me->loop_start += count;
    for (long spins = 0; atomic_load(&me->team->finished) < me->loop_start; spins++) {
        if (spins > 20000) sched_yield();  // the thread that we wait for may be waiting for this core
    }
    return false;
}

static void join_in(void *shared) {
    Team *team = shared;
    Worker me = {.team = team, .ticket = atomic_fetch_add(&team->taken, 1)};
    team->work(&me, team->job);
}

static void *thread_main(void *team) {
    join_in(team);
    return NULL;
}

// Runs a function on PyTorch's own threads, if fast/kernel.py has found them. They spin for a while after each of
// PyTorch's calls, so any other threads would have to fight them for the cores.
void (*on_torch_threads)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);

static void run_together(void (*work)(Worker *, const void *), const void *job, long threads) {
    Team team = {.work = work, .job = job, .threads = threads};
    if (on_torch_threads) {
        on_torch_threads(join_in, &team, threads, 0);
        return;
    }
    pthread_t helpers[threads];
    long started = 0;
    while (started < threads - 1 && pthread_create(&helpers[started], NULL, thread_main, &team) == 0) started++;
    join_in(&team);
    while (started > 0) pthread_join(helpers[--started], NULL);
}

// ---------------------------------------------------------------------------------------------------------------------
// The product: y [tokens, outputs] = x [tokens, inputs] weight^T + bias

enum { FP32, BF16, FP16 };

typedef struct {
    const void *weight;  // [outputs, inputs]
    const float *bias;   // or NULL
    long format;
    long outputs;
    long inputs;
} Linear;

typedef struct {
    long first;
    long end;
} Range;

enum {
    PANEL = 16,             // rows of a weight, which stay in the cache while all the tokens go by
    LARGE_PIECE = 2000000,  // weights in a task; smaller tasks would lose more by their cold starts than balance gains
};

INLINE long size_of(long format) { return format == FP32 ? 4 : 2; }

INLINE Vector load_weights(long format, const void *source) {
    if (format == BF16) return from_bf16(source);
    if (format == FP16) return from_fp16(source);
    return load(source);
}

// Memory that will be read soon. It is asked for a little at each step of the arithmetic, so that the two overlap.
typedef struct {
    const char *next;
    long step;  // in bytes
} Prefetch;

// Runs a statement with `constant` set to a count from 1 to `most`. The compiler makes a copy of it for each.
#define WITH_CONSTANT(count, most, statement)                                       \
    _Pragma("GCC unroll 8") for (long constant = 1; constant <= most; constant++) { \
        if (constant == (count)) statement;                                         \
    }

// Four outputs for a few tokens, from the inputs that fill whole vectors. Every sum stays in a register.
INLINE void multiply_tile(long format, long tokens, const char *weight, const float *x, long inputs, float *y,
                          long outputs, Prefetch *ahead) {
    Vector sums[TILE][4] = {0};
    for (long column = 0; column + LANES <= inputs; column += LANES) {
        UNROLLED(line, divide_up(4 * LANES * size_of(format), 64)) __builtin_prefetch(ahead->next + 64 * line);
        ahead->next += ahead->step;

        Vector in[TILE];
        UNROLLED(token, tokens) {
            in[token] = load(x + token * inputs + column);
            KEEP_IN_REGISTER(in[token]);
        }
        UNROLLED(row, 4) {
            Vector weights = load_weights(format, weight + (row * inputs + column) * size_of(format));
            UNROLLED(token, tokens) {
                sums[token][row] += weights * in[token];
                KEEP_IN_REGISTER(sums[token][row]);
            }
        }
    }
    UNROLLED(token, tokens) {
        Four dots = sum_each(sums[token][0], sums[token][1], sums[token][2], sums[token][3]);
        memcpy(y + token * outputs, &dots, sizeof dots);
    }
}

// The tiles of a range of outputs whose length is a multiple of four.
INLINE void multiply_tiles(long format, Linear linear, Range range, const float *x, long tokens, float *y) {
    const char *weight = linear.weight;
    long row_bytes = linear.inputs * size_of(format);
    long groups = max(1, divide_up(tokens, TILE));
    for (long panel = range.first; panel < range.end; panel += PANEL) {
        long end = min(panel + PANEL, range.end);
        Prefetch ahead = {weight + end * row_bytes, 0};
        if (end < range.end) ahead.step = divide_up(4 * LANES * size_of(format), groups);  // the next panel

        for (long token = 0, count; token < tokens; token += count) {
            long left = tokens - token;
            count = left > TILE && left < 2 * TILE ? left / 2 : min(left, TILE);  // two halves beat a tile and a scrap
            const float *in = x + token * linear.inputs;
            float *out = y + token * linear.outputs;
            WITH_CONSTANT(count, TILE, for (long row = panel; row < end; row += 4) {
                const char *rows = weight + row * row_bytes;
                multiply_tile(format, constant, rows, in, linear.inputs, out + row, linear.outputs, &ahead);
            })
        }
    }
}

// One output of one token, from the inputs from `first` on. Slow, and only for what the tiles leave.
static float dot_from(const Linear *linear, long row, const float *x, long first) {
    long size = size_of(linear->format);
    Vector sums = {0};
    for (long column = first; column < linear->inputs; column += LANES) {
        long count = min(LANES, linear->inputs - column);
        Vector weights = {0};
        Vector in = {0};
        memcpy(&weights, (const char *)linear->weight + (row * linear->inputs + column) * size, count * size);
        memcpy(&in, x + column, count * sizeof(float));
        sums += load_weights(linear->format, &weights) * in;
    }
    return sum(sums);
}

// A range of the outputs, on this thread.
static void multiply(const Linear *linear, Range range, const float *x, long tokens, float *y) {
    Range tiled = {range.first, range.end - (range.end - range.first) % 4};
    if (linear->format == BF16) multiply_tiles(BF16, *linear, tiled, x, tokens, y);
    if (linear->format == FP16) multiply_tiles(FP16, *linear, tiled, x, tokens, y);
    if (linear->format == FP32) multiply_tiles(FP32, *linear, tiled, x, tokens, y);

    long tiled_inputs = linear->inputs - linear->inputs % LANES;
    for (long token = 0; token < tokens; token++) {
        const float *in = x + token * linear->inputs;
        float *out = y + token * linear->outputs;
        for (long row = tiled.end; row < range.end; row++) out[row] = dot_from(linear, row, in, 0);
        if (tiled_inputs < linear->inputs) {
            for (long row = tiled.first; row < tiled.end; row++) out[row] += dot_from(linear, row, in, tiled_inputs);
        }
        if (linear->bias) {
            for (long row = range.first; row < range.end; row++) out[row] += linear->bias[row];
        }
    }
}

// Into how many tasks a product is cut: one for each thread, or several if it is large enough to be worth balancing.
static long count_pieces(const Worker *me, const Linear *linear, long tokens) {
    long work = linear->outputs * linear->inputs * divide_up(tokens, TILE) / me->team->threads;
    return me->team->threads * min(1 + work / LARGE_PIECE, 8);
}

// One of these pieces of the outputs.
static Range piece_of(const Linear *linear, long piece, long pieces) {
    long panels = divide_up(linear->outputs, PANEL);
    long first = panels * piece / pieces * PANEL;
    long end = panels * (piece + 1) / pieces * PANEL;
    return (Range){first, min(end, linear->outputs)};
}

static void project(Worker *me, const Linear *linear, const float *x, long tokens, float *y) {
    long pieces = count_pieces(me, linear, tokens);
    for (long piece; next_task(me, pieces, &piece);) multiply(linear, piece_of(linear, piece, pieces), x, tokens, y);
}

// ---------------------------------------------------------------------------------------------------------------------
// The model, and one pass of it

typedef struct {
    const float *gain;  // NULL if the model has no such norm
    float eps;
} Norm;

// DFlash 2's pair of convolutions along a block. extensions/dflash2.py explains them.
typedef struct {
    const float *base;  // [2, taps, width], or NULL if the layer has none
    Linear projection;  // to [2, taps, width / group_size]
    long taps;
    long group_size;
} Conv;

typedef struct {
    Norm attention_norm, q_norm, k_norm, mlp_norm;
    Linear q, k, v, o, gate, up, down;
    Conv attention_conv, mlp_conv;
    float scale;  // of the attention scores
    long window;  // 0 for none
    long causal;  // whether no node sees a later one
} Layer;

typedef struct {
    const Layer *layers;
    long depth;
    long width;
    long heads;
    long kv_heads;
    long head_size;
    const float *frequencies;  // RoPE's, [head_size / 2]
    float rope_gain;
    Norm norm;
    Linear fc;  // a drafter makes its context with these two
    Norm context_norm;
} Model;

// A tree of `nodes` tokens for each of `batch` texts. A root's position is also the length of its text so far.
typedef struct {
    float *x;                  // [batch, nodes, width]: embeddings on the way in, the last hidden states on the way out
    const int64_t *positions;  // [batch, nodes]
    const bool *ancestors;     // [nodes, nodes]: true where node i sees node j
    const int64_t *rows;       // [batch]: each text's row of the cache
    float *cache;              // [rows, depth, 2, kv_heads, capacity, head_size]: keys, then values
    const long *tap_layers;    // [taps]
    float *tapped;             // [batch, nodes, taps, width]: the outputs of those layers
    long batch;
    long nodes;
    long capacity;
    long taps;
} Trees;

// A pass at work. Each buffer has a row for each token.
typedef struct {
    const Model *model;
    const Trees *trees;
    long tokens;  // batch * nodes
    long parts;   // into which the keys are cut for attention
    float *rotations;  // RoPE's cosines, then its sines
    float *normed;     // a sublayer's input
    float *output;     // and its output
    float *q, *k, *v;
    float *partials;  // [tokens, heads, parts, head_size + 2]: `mixed`, `top` and `total` of `attend`
    float *attended;
    float *gate, *up;
    float *kernels, *convolved;  // for a Conv
} Pass;

static float *cache_of(const Pass *pass, long text, long layer, bool values, long head) {
    const Model *model = pass->model;
    long slab = ((pass->trees->rows[text] * model->depth + layer) * 2 + values) * model->kv_heads + head;
    return pass->trees->cache + slab * pass->trees->capacity * model->head_size;
}

// Runs a statement for each `token`, on all threads. A task takes eight tokens, as one is too little work.
#define FOR_EACH_TOKEN(me, pass, statement)                                                        \
    for (long task; next_task(me, divide_up((pass)->tokens, 8), &task);) {                         \
        for (long token = 8 * task; token < min(8 * task + 8, (pass)->tokens); token++) statement; \
    }

static void rms_norm(Norm norm, const float *x, float *out, long size) {
    Vector squares = {0};
    long i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(x + i) * load(x + i);
    float total = sum(squares);
    for (; i < size; i++) total += x[i] * x[i];
    float scale = 1 / sqrtf(total / size + norm.eps);
    for (i = 0; i < size; i++) out[i] = x[i] * scale * norm.gain[i];
}

// ---------------------------------------------------------------------------------------------------------------------
// Attention. The queries that share a key head go through its cache together, each in a lane of its own. So the cache
// is read once, and the softmax never sums across a vector.

enum {
    VECTORS = 3,                // of queries in a task, at most
    QUERIES = VECTORS * LANES,  // and so this many queries
    KEYS = 64,                  // that are scored at a time
    PART = 512,                 // keys in a task, where the queries are too few to give every thread work
};

static const float LOWEST = -1e30f;  // below any score, but finite, so that a masked score minus it is no NaN

typedef Vector ForQueries[VECTORS];  // a number for each query of a task

static void make_rotation(const Pass *pass, long token) {
    const Model *model = pass->model;
    long half = model->head_size / 2;
    float *rotation = pass->rotations + token * model->head_size;
    for (long i = 0; i < half; i++) {
        float angle = pass->trees->positions[token] * model->frequencies[i];
        rotation[i] = cosf(angle) * model->rope_gain;
        rotation[half + i] = sinf(angle) * model->rope_gain;
    }
}

// A head's norm, if it has one, and RoPE: each number in the first half turns with its partner in the second.
static void norm_and_rotate(const Pass *pass, long token, Norm norm, float *head) {
    long size = pass->model->head_size;
    long half = size / 2;
    const float *cos = pass->rotations + token * size;
    const float *sin = cos + half;
    if (norm.gain) rms_norm(norm, head, head, size);
    for (long i = 0; i < half; i++) {
        float first = head[i];
        float second = head[half + i];
        head[i] = first * cos[i] - second * sin[i];
        head[half + i] = second * cos[i] + first * sin[i];
    }
}

// A text's nodes are cached in their order, from its entry `first` on.
static void cache_keys_and_values(const Pass *pass, long layer, long token, long first) {
    const Model *model = pass->model;
    long size = model->head_size;
    long text = token / pass->trees->nodes;
    long entry = first + token % pass->trees->nodes;
    for (long head = 0; head < model->kv_heads; head++) {
        long at = (token * model->kv_heads + head) * size;
        float *key = cache_of(pass, text, layer, false, head) + entry * size;
        float *value = cache_of(pass, text, layer, true, head) + entry * size;
        norm_and_rotate(pass, token, model->layers[layer].k_norm, pass->k + at);
        memcpy(key, pass->k + at, size * sizeof(float));
        memcpy(value, pass->v + at, size * sizeof(float));
    }
}

static void rotate_queries(const Pass *pass, const Layer *layer, long token) {
    for (long head = 0; head < pass->model->heads; head++) {
        float *query = pass->q + (token * pass->model->heads + head) * pass->model->head_size;
        norm_and_rotate(pass, token, layer->q_norm, query);
    }
}

// A matrix in the cache, whose rows and columns may be read either way round.
typedef struct {
    const float *numbers;
    long rows, row_stride;
    long columns, column_stride;
} Matrix;

// out[row] += the sum of matrix[row, column] * in[column], for a few rows. Every sum stays in a register.
INLINE void accumulate_tile(long vectors, long rows, Matrix matrix, long first, const ForQueries *in, ForQueries *out,
                            Prefetch *ahead) {
    Vector sums[8][VECTORS] = {0};
    const float *numbers = matrix.numbers + first * matrix.row_stride;
    for (long column = 0; column < matrix.columns; column++) {
        __builtin_prefetch(ahead->next);
        ahead->next += rows * sizeof(float);
        UNROLLED(row, rows) {
            Vector number = repeated(numbers[row * matrix.row_stride + column * matrix.column_stride]);
            UNROLLED(v, vectors) {
                sums[row][v] += number * in[column][v];
                KEEP_IN_REGISTER(sums[row][v]);
            }
        }
    }
    UNROLLED(row, rows) {
        UNROLLED(v, vectors) out[first + row][v] += sums[row][v];
    }
}

// The same for all rows. Meanwhile it fetches as much memory from `next` on as it reads.
INLINE void accumulate(long vectors, Matrix matrix, const ForQueries *in, ForQueries *out, const float *next) {
    Prefetch ahead = {.next = (const char *)next};
    long rows = 8 * vectors <= 4 * TILE ? 8 : 4;
    long row = 0;
    for (; row + rows <= matrix.rows; row += rows) accumulate_tile(vectors, rows, matrix, row, in, out, &ahead);
    for (; row < matrix.rows; row++) accumulate_tile(vectors, 1, matrix, row, in, out, &ahead);
}

// One task: some queries of a text's key head, on a range of its keys. Query i is of node i / group.
typedef struct {
    long layer;
    long text;
    long kv_head;
    Range queries;
    Range keys;
} Attending;

// Whether a node sees an entry of the cache. A window goes by position, since a node's place says nothing of its depth.
INLINE bool sees(const Trees *trees, const Layer *layer, const int64_t *positions, long node, long key) {
    long other = key - positions[0];
    long position = other < 0 ? key : positions[other];
    if (layer->window && labs(positions[node] - position) >= layer->window) return false;
    if (layer->causal && other > node) return false;
    return other < 0 || trees->ancestors[node * trees->nodes + other];
}

// Start some keys' scores at 0, or at -inf where a query does not see the key.
static void start_scores(const Pass *pass, const Attending *task, Range keys, ForQueries *scores) {
    const Layer *layer = &pass->model->layers[task->layer];
    const int64_t *positions = pass->trees->positions + task->text * pass->trees->nodes;
    long group = pass->model->heads / pass->model->kv_heads;
    memset(scores, 0, (keys.end - keys.first) * sizeof *scores);
    if (keys.end <= positions[0] && !layer->window) return;

    for (long node = task->queries.first / group; node * group < task->queries.end; node++) {
        long first = max(node * group, task->queries.first) - task->queries.first;
        long end = min((node + 1) * group, task->queries.end) - task->queries.first;
        for (long key = keys.first; key < keys.end; key++) {
            if (sees(pass->trees, layer, positions, node, key)) continue;
            for (long query = first; query < end; query++) ((float *)scores[key - keys.first])[query] = -INFINITY;
        }
    }
}

// The softmax takes its keys a few at a time. It keeps each query's `top` score so far, and weighs a value by
// e^(score - top). When `top` rises, both sums shrink: `mixed` of the weighted values, and `total` of the weights.
INLINE void attend(long vectors, const Pass *pass, const Attending *task, const ForQueries *queries, ForQueries *mixed,
                   Vector *top, Vector *total) {
    long size = pass->model->head_size;
    for (long first = task->keys.first; first < task->keys.end; first += KEYS) {
        long count = min(KEYS, task->keys.end - first);
        const float *keys = cache_of(pass, task->text, task->layer, false, task->kv_head) + first * size;
        const float *values = cache_of(pass, task->text, task->layer, true, task->kv_head) + first * size;

        ForQueries scores[KEYS];
        start_scores(pass, task, (Range){first, first + count}, scores);
        accumulate(vectors, (Matrix){keys, count, size, size, 1}, queries, scores, values);

        for (long v = 0; v < vectors; v++) {
            Vector new_top = top[v];
            for (long key = 0; key < count; key++) new_top = larger(new_top, scores[key][v]);
            Vector shrink = exponential(top[v] - new_top);
            for (long i = 0; i < size; i++) mixed[i][v] *= shrink;
            Vector new_total = total[v] * shrink;
            for (long key = 0; key < count; key++) {
                scores[key][v] = exponential(scores[key][v] - new_top);
                new_total += scores[key][v];
            }
            top[v] = new_top;
            total[v] = new_total;
        }
        accumulate(vectors, (Matrix){values, size, 1, count, size}, scores, mixed, keys + count * size);
    }
}

// Put the task's queries into lanes, attend, and take each one's result out of its lane.
static void attend_to_part(const Pass *pass, const Attending *task, long part) {
    const Model *model = pass->model;
    long size = model->head_size;
    long group = model->heads / model->kv_heads;
    long count = task->queries.end - task->queries.first;

    ForQueries queries[size], mixed[size], top, total = {0};
    memset(queries, 0, sizeof queries);
    memset(mixed, 0, sizeof mixed);
    for (long v = 0; v < VECTORS; v++) top[v] = repeated(LOWEST);
    long heads[QUERIES];  // each query's place among the heads of all tokens
    for (long lane = 0; lane < count; lane++) {
        long query = task->queries.first + lane;
        long token = task->text * pass->trees->nodes + query / group;
        heads[lane] = token * model->heads + task->kv_head * group + query % group;
        const float *head = pass->q + heads[lane] * size;
        for (long i = 0; i < size; i++) ((float *)queries[i])[lane] = head[i] * model->layers[task->layer].scale;
    }

    WITH_CONSTANT(divide_up(count, LANES), VECTORS, attend(constant, pass, task, queries, mixed, top, total))

    for (long lane = 0; lane < count; lane++) {
        float *partial = pass->partials + (heads[lane] * pass->parts + part) * (size + 2);
        for (long i = 0; i < size; i++) partial[i] = ((float *)mixed[i])[lane];
        partial[size] = ((float *)top)[lane];
        partial[size + 1] = ((float *)total)[lane];
    }
}

// The parts of the keys are joined as `attend` joins its steps.
static void join_parts(const Pass *pass, long token) {
    long size = pass->model->head_size;
    for (long head = token * pass->model->heads; head < (token + 1) * pass->model->heads; head++) {
        const float *partials = pass->partials + head * pass->parts * (size + 2);
        float top = LOWEST;
        for (long part = 0; part < pass->parts; part++) top = fmaxf(top, partials[part * (size + 2) + size]);

        float *out = pass->attended + head * size;
        memset(out, 0, size * sizeof(float));
        float total = 0;
        for (long part = 0; part < pass->parts; part++) {
            const float *partial = partials + part * (size + 2);
            float shrink = exponential(repeated(partial[size] - top))[0];
            for (long i = 0; i < size; i++) out[i] += shrink * partial[i];
            total += shrink * partial[size + 1];
        }
        for (long i = 0; i < size; i++) out[i] /= total;
    }
}

// The keys that some node before `end_node` may see, and that lie in this part.
static Range keys_of_part(const Pass *pass, const Layer *layer, long text, long end_node, long part) {
    long past = pass->trees->positions[text * pass->trees->nodes];
    long first = layer->window ? max(0, past - layer->window + 1) : 0;
    long end = past + (layer->causal ? end_node : pass->trees->nodes);
    if (pass->parts == 1) return (Range){first, end};
    return (Range){first + part * PART, min(first + (part + 1) * PART, end)};
}

// From `x` to `pass->output`.
static void attention(Worker *me, const Pass *pass, long layer_id, const float *x) {
    const Model *model = pass->model;
    const Layer *layer = &model->layers[layer_id];

    long pieces = count_pieces(me, &layer->q, pass->tokens);
    for (long piece; next_task(me, pieces, &piece);) {
        multiply(&layer->q, piece_of(&layer->q, piece, pieces), x, pass->tokens, pass->q);
        multiply(&layer->k, piece_of(&layer->k, piece, pieces), x, pass->tokens, pass->k);
        multiply(&layer->v, piece_of(&layer->v, piece, pieces), x, pass->tokens, pass->v);
    }
    FOR_EACH_TOKEN(me, pass, {
        rotate_queries(pass, layer, token);
        long root = token - token % pass->trees->nodes;
        cache_keys_and_values(pass, layer_id, token, pass->trees->positions[root]);
    })

    long group = model->heads / model->kv_heads;
    long queries = pass->trees->nodes * group;  // of one text's key head
    long blocks = divide_up(queries, QUERIES);
    long kv_heads = pass->trees->batch * model->kv_heads;  // of all texts
    for (long number; next_task(me, kv_heads * pass->parts * blocks, &number);) {
        long block = number % blocks;
        long part = number / blocks % pass->parts;
        long kv_head = number / blocks / pass->parts;
        Attending task = {.layer = layer_id, .text = kv_head / model->kv_heads, .kv_head = kv_head % model->kv_heads};
        task.queries = (Range){block * QUERIES, min((block + 1) * QUERIES, queries)};
        task.keys = keys_of_part(pass, layer, task.text, divide_up(task.queries.end, group), part);
        attend_to_part(pass, &task, part);
    }
    FOR_EACH_TOKEN(me, pass, join_parts(pass, token))

    project(me, &layer->o, pass->attended, pass->tokens, pass->output);
}

// ---------------------------------------------------------------------------------------------------------------------
// The rest of a layer

INLINE Vector silu(Vector x) { return x / (1.0f + exponential(-larger(x, repeated(-80)))); }

// gate = silu(gate) * up
static void activate(float *gate, const float *up, Range range) {
    long i = range.first;
    for (; i + LANES <= range.end; i += LANES) store(gate + i, silu(load(gate + i)) * load(up + i));
    for (; i < range.end; i++) gate[i] = silu(repeated(gate[i]))[0] * up[i];
}

// From `x` to `pass->output`.
static void mlp(Worker *me, const Pass *pass, long layer_id, const float *x) {
    const Layer *layer = &pass->model->layers[layer_id];
    long pieces = count_pieces(me, &layer->gate, pass->tokens);
    for (long piece; next_task(me, pieces, &piece);) {
        Range outputs = piece_of(&layer->gate, piece, pieces);
        multiply(&layer->gate, outputs, x, pass->tokens, pass->gate);
        multiply(&layer->up, outputs, x, pass->tokens, pass->up);
        for (long token = 0; token < pass->tokens; token++) {
            activate(pass->gate + token * layer->gate.outputs, pass->up + token * layer->gate.outputs, outputs);
        }
    }
    project(me, &layer->down, pass->gate, pass->tokens, pass->output);
}

// One token of a convolution from `x` to `pass->convolved`. `side` is 0 before the sublayer, and 1 after it.
static void convolve(const Pass *pass, const Conv *conv, long side, const float *x, long token) {
    long width = pass->model->width;
    long groups = width / conv->group_size;
    float *out = pass->convolved + token * width;
    memset(out, 0, width * sizeof(float));
    for (long tap = 0; tap < conv->taps && tap <= token % pass->trees->nodes; tap++) {
        const float *base = conv->base + (side * conv->taps + tap) * width;
        const float *dynamic = pass->kernels + ((token * 2 + side) * conv->taps + tap) * groups;
        const float *earlier = x + (token - tap) * width;
        for (long group = 0; group < groups; group++) {
            long first = group * conv->group_size;
            for (long i = first; i < first + conv->group_size; i++) out[i] += (base[i] + dynamic[group]) * earlier[i];
        }
    }
}

typedef void Sublayer(Worker *me, const Pass *pass, long layer_id, const float *x);

// x += sublayer(norm(x)), with the convolutions around the sublayer if there are any.
static void residual(Worker *me, const Pass *pass, long layer_id, Sublayer *sublayer, Norm norm, const Conv *conv) {
    long width = pass->model->width;
    float *x = pass->trees->x;
    const float *change = pass->output;
    FOR_EACH_TOKEN(me, pass, rms_norm(norm, x + token * width, pass->normed + token * width, width))
    if (conv->base) {
        project(me, &conv->projection, pass->normed, pass->tokens, pass->kernels);
        FOR_EACH_TOKEN(me, pass, convolve(pass, conv, 0, pass->normed, token))
        sublayer(me, pass, layer_id, pass->convolved);
        FOR_EACH_TOKEN(me, pass, convolve(pass, conv, 1, pass->output, token))
        change = pass->convolved;
    } else {
        sublayer(me, pass, layer_id, pass->normed);
    }
    FOR_EACH_TOKEN(me, pass, for (long i = token * width; i < (token + 1) * width; i++) x[i] += change[i])
}

// ---------------------------------------------------------------------------------------------------------------------
// The passes

static void run_layers(Worker *me, const void *job) {
    const Pass *pass = job;
    const Model *model = pass->model;
    const Trees *trees = pass->trees;
    long width = model->width;

    FOR_EACH_TOKEN(me, pass, make_rotation(pass, token))
    for (long id = 0; id < model->depth; id++) {
        const Layer *layer = &model->layers[id];
        residual(me, pass, id, attention, layer->attention_norm, &layer->attention_conv);
        residual(me, pass, id, mlp, layer->mlp_norm, &layer->mlp_conv);
        for (long tap = 0; tap < trees->taps; tap++) {
            if (trees->tap_layers[tap] != id) continue;
            FOR_EACH_TOKEN(me, pass, {
                float *tapped = trees->tapped + (token * trees->taps + tap) * width;
                memcpy(tapped, trees->x + token * width, width * sizeof(float));
            })
        }
    }
    FOR_EACH_TOKEN(me, pass, rms_norm(model->norm, trees->x + token * width, trees->x + token * width, width))
}

// A drafter's context. Here `x` is the target's tapped states, and `cache` gets their keys and values alone.
static void run_context(Worker *me, const void *job) {
    const Pass *pass = job;
    const Model *model = pass->model;
    long width = model->width;

    project(me, &model->fc, pass->trees->x, pass->tokens, pass->output);
    FOR_EACH_TOKEN(me, pass, {
        make_rotation(pass, token);
        rms_norm(model->context_norm, pass->output + token * width, pass->normed + token * width, width);
    })
    for (long id = 0; id < model->depth; id++) {
        project(me, &model->layers[id].k, pass->normed, pass->tokens, pass->k);
        project(me, &model->layers[id].v, pass->normed, pass->tokens, pass->v);
        FOR_EACH_TOKEN(me, pass, cache_keys_and_values(pass, id, token, 0))
    }
}

// Gives a pass its buffers, and runs it. Returns false if there is no memory for them.
static bool run_pass(void (*work)(Worker *, const void *), const Model *model, const Trees *trees, long threads) {
    Pass pass = {.model = model, .trees = trees, .tokens = trees->batch * trees->nodes, .parts = 1};
    if (work == run_layers && trees->nodes * model->heads / model->kv_heads <= QUERIES) {
        for (long text = 0; text < trees->batch; text++) {
            pass.parts = max(pass.parts, divide_up(trees->positions[text * trees->nodes] + trees->nodes, PART));
        }
    }

    const Layer *layer = model->layers;  // all have the same sizes, but for their convolutions
    long kernels = 0;
    for (long id = 0; id < model->depth; id++) {
        kernels = max(kernels, max(layer[id].attention_conv.projection.outputs, layer[id].mlp_conv.projection.outputs));
    }
    struct { float **buffer; long width; } buffers[] = {
        {&pass.rotations, model->head_size},
        {&pass.normed, model->width},
        {&pass.output, model->width},
        {&pass.q, layer->q.outputs},
        {&pass.k, layer->k.outputs},
        {&pass.v, layer->v.outputs},
        {&pass.partials, model->heads * pass.parts * (model->head_size + 2)},
        {&pass.attended, layer->q.outputs},
        {&pass.gate, layer->gate.outputs},
        {&pass.up, layer->up.outputs},
        {&pass.kernels, kernels},
        {&pass.convolved, model->width},
    };
    enum { COUNT = sizeof buffers / sizeof *buffers };
    long starts[COUNT + 1] = {0};
    for (long i = 0; i < COUNT; i++) starts[i + 1] = starts[i] + divide_up(pass.tokens * buffers[i].width, 16) * 16;
    float *memory = aligned_alloc(64, starts[COUNT] * sizeof(float));
    if (!memory) return false;
    for (long i = 0; i < COUNT; i++) *buffers[i].buffer = memory + starts[i];

    run_together(work, &pass, threads);
    free(memory);
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// A draft's candidates: the best columns of a row of logits. With a shortlist, most of the row is -inf.

typedef struct {
    float logit;
    int64_t column;
} Candidate;

// Move the candidate at `at` down a heap whose root is its worst, to where it belongs.
static void sift_down(Candidate *heap, long size, long at) {
    Candidate moving = heap[at];
    for (long child = 2 * at + 1; child < size; child = 2 * at + 1) {
        if (child + 1 < size && heap[child + 1].logit < heap[child].logit) child++;
        if (heap[child].logit >= moving.logit) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = moving;
}

// The `count` best, best first.
static void find_best(const float *logits, long width, long count, Candidate *best) {
    for (long column = 0; column < count; column++) best[column] = (Candidate){logits[column], column};
    for (long at = count / 2; at >= 0; at--) sift_down(best, count, at);

    for (long first = count; first < width; first += LANES) {
        if (first + LANES <= width && sum(above(load(logits + first), best[0].logit)) == 0) continue;
        for (long column = first; column < min(first + LANES, width); column++) {
            if (logits[column] <= best[0].logit) continue;
            best[0] = (Candidate){logits[column], column};
            sift_down(best, count, 0);
        }
    }

    for (long last = count - 1; last > 0; last--) {
        Candidate worst = best[0];
        best[0] = best[last];
        best[last] = worst;
        sift_down(best, last, 0);
    }
}

static float log_sum_exp(const float *logits, long width, float top) {
    Vector totals = {0};
    long column = 0;
    for (; column + LANES <= width; column += LANES) totals += exponential(load(logits + column) - top);
    float total = sum(totals);
    for (; column < width; column++) total += expf(logits[column] - top);
    return top + logf(total);
}

// ---------------------------------------------------------------------------------------------------------------------
// What Python calls

bool tree_pass(const Model *model, const Trees *trees, long threads) {
    return run_pass(run_layers, model, trees, threads);
}

bool encode_context(const Model *model, const Trees *trees, long threads) {
    return run_pass(run_context, model, trees, threads);
}

typedef struct {
    const Linear *linear;
    const float *x;
    long tokens;
    float *y;
} Product;

static void run_product(Worker *me, const void *job) {
    const Product *product = job;
    project(me, product->linear, product->x, product->tokens, product->y);
}

void product(const Linear *linear, const float *x, long tokens, float *y, long threads) {
    run_together(run_product, &(Product){linear, x, tokens, y}, threads);
}

typedef struct {
    const float *logits;
    long rows, width, count;
    Candidate *best;
    int64_t *columns;
    float *log_q;
} Ranking;

static void run_ranking(Worker *me, const void *job) {
    const Ranking *ranking = job;
    long count = ranking->count;
    for (long row; next_task(me, ranking->rows, &row);) {
        const float *logits = ranking->logits + row * ranking->width;
        Candidate *best = ranking->best + row * count;
        find_best(logits, ranking->width, count, best);
        float log_total = log_sum_exp(logits, ranking->width, best[0].logit);
        for (long i = 0; i < count; i++) {
            ranking->columns[row * count + i] = best[i].column;
            ranking->log_q[row * count + i] = best[i].logit - log_total;
        }
    }
}

bool best_columns(const float *logits, long rows, long width, long count, int64_t *columns, float *log_q, long threads) {
    Candidate *best = malloc(rows * count * sizeof *best);
    if (!best) return false;
    run_together(run_ranking, &(Ranking){logits, rows, width, count, best, columns, log_q}, threads);
    free(best);
    return true;
}
