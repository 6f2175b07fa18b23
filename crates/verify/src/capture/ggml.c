// Preloaded into a captured command. It records each graph that ggml's scheduler computes, in the
// format of records.rs, and does nothing in a program without ggml.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The start of `struct ggml_tensor`. `ggml_get_name` tells whether a build still has this layout.
typedef struct tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct tensor *src[10];
    struct tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
} tensor;

enum { F32 = 0, F16 = 1, I32 = 26, I64 = 27, BF16 = 30, TYPES = 128 };
enum { FLAG_COMPUTE = 16, NAME = 128 };

typedef bool (*callback)(tensor *, bool ask, void *);
typedef int (*compute)(void *sched, void *graph);

static struct {
    int (*graph_n_nodes)(void *);
    tensor *(*graph_node)(void *, int);
    tensor *(*graph_get_tensor)(void *, const char *);
    const char *(*get_name)(const tensor *);
    const char *(*op_name)(int);
    const char *(*type_name)(int);
    size_t (*nbytes)(const tensor *);
    bool (*is_contiguous)(const tensor *);
    void (*backend_tensor_get)(const tensor *, void *, size_t, size_t);
    void (*backend_sched_set_eval_callback)(void *, callback, void *);
    void (*backend_sched_synchronize)(void *);
} ggml;

// A callback of the program's own, such as llama-imatrix sets.
static struct { void *sched, *data; callback call; } own;

typedef struct {
    void *sched, *graph;
    int64_t tokens;
    int layer;
    // Whether the build marks the nodes that it computes, and leaves the others out.
    bool marks_nodes;
    // For the node that was asked about last.
    char name[NAME];
    bool is_wanted, is_wanted_by_program;
} pass;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static FILE *records;
static uint64_t written;
static bool is_full;

// Python loads libraries into a scope of their own, where only their caller finds them.
static void *find(const char *name, void *caller) {
    void *found = dlsym(RTLD_NEXT, name);
    Dl_info library;
    if (!found && dladdr(caller, &library)) {
        void *handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        found = handle ? dlsym(handle, name) : NULL;
    }
    return found;
}

#define CALLER __builtin_return_address(0)
#define LOAD(name) (*(void **)&ggml.name = find("ggml_" #name, caller))

static bool load(void *caller) {
    return ggml.backend_sched_synchronize
        || (LOAD(graph_n_nodes) && LOAD(graph_node) && LOAD(graph_get_tensor) && LOAD(get_name)
            && LOAD(op_name) && LOAD(type_name) && LOAD(nbytes) && LOAD(is_contiguous)
            && LOAD(backend_tensor_get) && LOAD(backend_sched_set_eval_callback)
            && LOAD(backend_sched_synchronize));
}

static bool open_records(void) {
    char path[PATH_MAX];
    const char *folder = getenv("BLOOMERY_CAPTURE");
    if (!records && folder) {
        snprintf(path, sizeof path, "%s/XXXXXX.records", folder);
        int file = mkstemps(path, strlen(".records"));
        records = file < 0 ? NULL : fdopen(file, "w");
    }
    return records;
}

static void put_string(const char *text) {
    fputc('"', records);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        fprintf(records, *c < ' ' || *c == '"' || *c == '\\' ? "\\u%04x" : "%c", *c);
    }
    fputc('"', records);
}

static void put_list(const char *key, const int64_t *values, int64_t count) {
    fprintf(records, "\"%s\":[", key);
    for (int64_t at = 0; at < count; at++) fprintf(records, "%s%" PRId64, at ? "," : "", values[at]);
    fputc(']', records);
}

static void put_fact(const char *key, const char *value) {
    pthread_mutex_lock(&lock);
    if (open_records()) {
        fprintf(records, "{\"fact\":[\"%s\",", key);
        put_string(value);
        fputs("]}\n", records);
        fflush(records);
    }
    pthread_mutex_unlock(&lock);
}

static void put_tensor(const char *name, int type, const int64_t *shape, int axes, const void *data, size_t bytes) {
    const char *limit = getenv("BLOOMERY_CAPTURE_BYTES");
    if (!is_full && limit && (written += bytes) > strtoull(limit, NULL, 10)) {
        put_fact("full", "");
        is_full = true;
    }
    if (is_full) return;
    fputs("{\"tensor\":{\"name\":", records);
    put_string(name);
    fprintf(records, ",\"ggml_type\":%d,\"bytes\":%zu,", type, bytes);
    put_list("shape", shape, axes);
    fputs("}}\n", records);
    fwrite(data, 1, bytes, records);
}

static void *fetch(const tensor *t, size_t start, size_t bytes) {
    void *data = malloc(bytes + 1);
    if (!data) abort();
    if (bytes) ggml.backend_tensor_get(t, data, start, bytes);
    return data;
}

// Whether a matrix has several rows for each token, as a rotation of each head leaves it.
static bool is_folded(const tensor *t, int64_t tokens) { return t->ne[2] * t->ne[3] == 1 && t->ne[1] % tokens == 0; }

static void put_node(const char *name, const tensor *t, int64_t tokens) {
    int64_t shape[] = {t->ne[3], t->ne[2], t->ne[1], t->ne[0]};
    if (t->ne[1] > tokens && is_folded(t, tokens)) shape[1] = tokens, shape[2] /= tokens;
    void *data = fetch(t, 0, ggml.nbytes(t));
    put_tensor(name, t->type, shape, 4, data, ggml.nbytes(t));
    free(data);
}

static bool is_op(const tensor *t, const char *op) { return t && !strcmp(ggml.op_name(t->op), op); }

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

// A GPU reads a copy of an input, `BACKEND#NAME#0`, which is filled only as the graph runs.
static const tensor *original(const pass *p, const tensor *t) {
    char name[NAME];
    const tensor *found = sscanf(t->name, "%*[^#]#%63[^#]", name) == 1 ? ggml.graph_get_tensor(p->graph, name) : NULL;
    return found ? found : t;
}

static bool is_integer_input(const tensor *t) { return is_op(t, "NONE") && (t->type == I32 || t->type == I64); }

static int64_t *integers(const pass *p, const tensor *t) {
    if (!t) return NULL;
    int64_t *values = calloc(t->ne[0] + 1, sizeof *values);
    void *data = fetch(original(p, t), 0, ggml.nbytes(t));
    for (int64_t at = 0; at < t->ne[0]; at++) values[at] = t->type == I32 ? ((int32_t *)data)[at] : ((int64_t *)data)[at];
    free(data);
    return values;
}

static bool is_computed(const pass *p, const tensor *t) { return !p->marks_nodes || t->flags & FLAG_COMPUTE; }

static bool keeps_layer(int layer) {
    char number[16];
    const char *layers = getenv("BLOOMERY_CAPTURE_LAYERS");
    snprintf(number, sizeof number, ",%d,", layer);
    return !layers || layer < 0 || strstr(layers, number);
}

static const tensor *weight_of(const pass *p, const tensor *t) {
    for (int at = 0; at < 2; at++) {
        const tensor *src = is_op(t->src[at], "NONE") ? original(p, t->src[at]) : NULL;
        if (src && (strstr(src->name, ".weight") || strstr(src->name, ".bias"))) return src;
    }
    return NULL;
}

// Most nodes have no name, or one that later steps repeat. A weight's name says more.
static void name_node(pass *p, const tensor *t) {
    const tensor *weight = weight_of(p, t);
    const char *dash = strrchr(t->name, '-');
    if (weight) {
        snprintf(p->name, NAME, "%s", weight->name);
        char *suffix = strstr(p->name, ".weight");
        strcpy(suffix ? suffix : p->name + strlen(p->name), ".out");
        if (sscanf(weight->name, "blk.%d", &p->layer) != 1) p->layer = -1;
    } else if (starts_with(t->name, "node_") || t->name[0] == ' ') {
        snprintf(p->name, NAME, p->layer < 0 ? "%s" : "%s-%d", ggml.op_name(t->op), p->layer);
    } else {
        snprintf(p->name, NAME, "%s", t->name);
        if (dash) sscanf(dash, "-%d", &p->layer);
    }
}

static bool is_worth_keeping(const pass *p, const tensor *t) {
    static const char *const dull[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "CPY", "SET_ROWS", "SOFT_MAX"};
    for (size_t at = 0; at < sizeof dull / sizeof *dull; at++) {
        if (is_op(t, dull[at])) return false;
    }
    bool is_float = t->type == F32 || t->type == F16 || t->type == BF16;
    bool has_tokens = t->ne[1] == p->tokens || t->ne[2] == p->tokens || is_folded(t, p->tokens);
    bool reads_cache = is_op(t, "MUL_MAT") && !is_op(t->src[0], "NONE");
    bool feeds_kept_layer = starts_with(t->name, "l_out") && keeps_layer(p->layer + 1);
    return is_float && has_tokens && !reads_cache && is_computed(p, t) && ggml.is_contiguous(t)
        && strcmp(t->name, "result_output") && (keeps_layer(p->layer) || feeds_kept_layer);
}

static bool visit(tensor *t, bool ask, void *data) {
    pass *p = data;
    if (ask) {
        name_node(p, t);
        p->is_wanted = !is_full && is_worth_keeping(p, t);
        p->is_wanted_by_program = own.sched == p->sched && own.call && own.call(t, true, own.data);
        return p->is_wanted || p->is_wanted_by_program;
    }
    if (p->is_wanted) put_node(p->name, t, p->tokens);
    return !p->is_wanted_by_program || own.call(t, false, own.data);
}

// The layer whose keys or values `t` stores, or -1.
static int cache_layer(const tensor *t) {
    int layer = -1;
    if (is_op(t, "SET_ROWS") && t->view_src && is_integer_input(t->src[1])) sscanf(t->view_src->name, "cache_%*[kv]_l%d", &layer);
    return layer;
}

// Reads back the `cells` that `t` has written. A transposed cache has a cell for each value.
static void put_cache(const pass *p, const tensor *t, const int64_t *cells) {
    int64_t count = t->src[1]->ne[0], first = cells[0], last = cells[0];
    for (int64_t at = 0; at < count; at++) {
        first = cells[at] < first ? cells[at] : first;
        last = cells[at] > last ? cells[at] : last;
    }
    size_t size = t->nb[1];
    char *all = fetch(t, first * size, (last + 1 - first) * size), *rows = malloc(count * size);
    for (int64_t at = 0; at < count; at++) memcpy(rows + at * size, all + (cells[at] - first) * size, size);
    int64_t shape[] = {p->tokens, count * t->ne[0] / p->tokens};
    put_tensor(t->view_src->name, t->type, shape, 2, rows, count * size);
    free(all);
    free(rows);
}

static void put_weight_type(int type) {
    static bool seen[TYPES];
    if (type < TYPES && !seen[type]) put_fact("ggml_weights", ggml.type_name(type));
    seen[type % TYPES] = true;
}

static int record(compute run, void *sched, void *graph) {
    pass p = {.sched = sched, .graph = graph, .layer = -1};
    int nodes = ggml.graph_n_nodes(graph);
    bool sums_in_f16 = false;
    const tensor *tokens = NULL, *positions = NULL, *outputs = NULL, *kept = NULL, *logits = NULL, *table = NULL;
    for (int at = 0; at < nodes; at++) {
        const tensor *t = ggml.graph_node(graph, at);
        if (ggml.get_name(t) != t->name) {
            put_fact("note", "this build of ggml lays its tensors out in a way that bloomery does not know");
            return run(sched, graph);
        }
        p.marks_nodes |= (t->flags & FLAG_COMPUTE) != 0;
    }
    for (int at = 0; at < nodes; at++) {
        const tensor *t = ggml.graph_node(graph, at), *weight = weight_of(&p, t);
        if (!is_computed(&p, t)) continue;
        if (!strcmp(t->name, "result_output")) logits = t;
        if (weight && starts_with(ggml.op_name(t->op), "MUL_MAT")) put_weight_type(weight->type);
        sums_in_f16 |= is_op(t, "FLASH_ATTN_EXT") && t->src[2]->type == F16;
        if (!is_integer_input(t->src[1])) continue;
        if (is_op(t, "ROPE") && !positions) positions = t->src[1];
        if (!is_op(t, "GET_ROWS")) continue;
        if (!weight) {
            outputs = t->src[1];
            if (tokens && t->src[0]->ne[1] == tokens->ne[0]) kept = outputs;
        } else if (starts_with(weight->name, "pos")) positions = t->src[1];
        else if (!tokens) tokens = t->src[1], table = weight;
    }
    if (!tokens || !tokens->ne[0]) {
        // An image, or a shift of the context: the cache no longer follows from the tokens.
        fputs("\"lost\"\n", records);
        return run(sched, graph);
    }

    if (sums_in_f16) put_fact("assume", "attention=f16");
    // The graph may reuse the memory of its inputs.
    p.tokens = tokens->ne[0];
    bool has_rows = logits && outputs && outputs->ne[0] == logits->ne[1];
    int64_t *ids = integers(&p, tokens), *places = integers(&p, positions), *rows = integers(&p, has_rows ? outputs : NULL);
    // Gemma 4 drops the tokens that have no logits before its last layers, and picks from the rest.
    int64_t *earlier = integers(&p, rows && kept != outputs ? kept : NULL);
    for (int64_t at = 0; earlier && at < outputs->ne[0]; at++) {
        if (rows[at] < kept->ne[0]) rows[at] = earlier[rows[at]];
    }
    int64_t **cells = calloc(nodes, sizeof *cells), *streams = NULL;
    for (int at = 0; at < nodes; at++) {
        const tensor *t = ggml.graph_node(graph, at);
        if (cache_layer(t) < 0) continue;
        if (keeps_layer(cache_layer(t))) cells[at] = integers(&p, t->src[1]);
        // A cache that is not unified has a stream of cells for each sequence.
        if (!streams && t->view_src->ne[2] > 1 && t->src[1]->ne[0] == p.tokens) {
            streams = integers(&p, t->src[1]);
            for (int64_t token = 0; token < p.tokens; token++) streams[token] /= t->view_src->ne[1];
        }
    }
    fputs("\"begin\"\n", records);
    bool is_light = getenv("BLOOMERY_CAPTURE_LIGHT"), has_own = own.sched == sched;
    if (!is_light) ggml.backend_sched_set_eval_callback(sched, visit, &p);
    int status = run(sched, graph);
    ggml.backend_sched_set_eval_callback(sched, has_own ? own.call : NULL, own.data);
    ggml.backend_sched_synchronize(sched);
    for (int at = 0; at < nodes; at++) {
        if (cells[at] && !status) put_cache(&p, ggml.graph_node(graph, at), cells[at]);
        free(cells[at]);
    }
    if (logits && !status) put_node("lm_head", logits, p.tokens);
    if (!status && !is_full) {
        fprintf(records, "{\"pass\":{\"model\":\"%" PRId64 " %p\",\"batch\":1,", table->ne[0], table->data);
        if (places) put_list("positions", places, p.tokens), fputc(',', records);
        if (streams) put_list("streams", streams, p.tokens), fputc(',', records);
        if (rows) put_list("logit_rows", rows, outputs->ne[0]), fputc(',', records);
        put_list("ids", ids, p.tokens);
        fputs("}}\n", records);
    }
    free(cells), free(ids), free(places), free(rows), free(earlier), free(streams);
    return status;
}

static int intercept(const char *name, void *caller, void *sched, void *graph) {
    // One of the two functions calls the other.
    static bool is_recording;
    compute run = (compute)find(name, caller);
    pthread_mutex_lock(&lock);
    bool is_outer = !is_recording && !is_full && load(caller) && open_records();
    is_recording |= is_outer;
    int status = is_outer ? record(run, sched, graph) : run(sched, graph);
    if (is_outer) is_recording = false, fflush(records);
    pthread_mutex_unlock(&lock);
    return status;
}

int ggml_backend_sched_graph_compute(void *sched, void *graph) { return intercept(__func__, CALLER, sched, graph); }

int ggml_backend_sched_graph_compute_async(void *sched, void *graph) { return intercept(__func__, CALLER, sched, graph); }

void ggml_backend_sched_set_eval_callback(void *sched, callback call, void *data) {
    if (call || own.sched == sched) own.sched = sched, own.call = call, own.data = data;
    ((void (*)(void *, callback, void *))find(__func__, CALLER))(sched, call, data);
}

typedef struct { bool no_alloc; void *context; } gguf_params;

void *gguf_init_from_file(const char *path, gguf_params params) {
    char *whole = realpath(path, NULL);
    if (whole) put_fact("checkpoint", whole);
    free(whole);
    return ((void *(*)(const char *, gguf_params))find(__func__, CALLER))(path, params);
}

// A server must not be started a second time.
int listen(int socket, int backlog) {
    put_fact("listens", "");
    return ((int (*)(int, int))find(__func__, CALLER))(socket, backlog);
}
