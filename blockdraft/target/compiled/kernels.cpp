// One layer of a Llama-like target in one call. `library.py` mirrors the structs.

#include "attention.h"
#include "matmul.h"
#include "simd.h"

struct Layer {
  Matrix qkv;
  Matrix out;
  Matrix gate_up;
  Matrix down;
  Heads heads;
  const float* attention_norm;
  const float* mlp_norm;
  const float* qk_norm;  // [heads + kv heads, dim], or null
  float eps;
};

// What all layers of a pass share.
struct Pass {
  Span span;
  const float* cos;  // [tokens, dim]
  const float* sin;
  float* states;     // [tokens, hidden], which each layer adds to
  float* inputs;     // room for any matmul's inputs
  float* outputs;    // and for its outputs
};

static void rms_norm(const float* inputs, const float* weight, int64_t size, float eps,
                     float* outputs) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < size; ++i) squares += inputs[i] * inputs[i];
  const float scale = 1 / std::sqrt(squares / size + eps);
  for (int64_t i = 0; i < size; ++i) outputs[i] = inputs[i] * scale * weight[i];
}

static void norm_states(const Layer& layer, const Pass& pass, const float* weight) {
  const int64_t hidden = layer.qkv.inputs;
#pragma omp for
  for (int64_t token = 0; token < pass.span.batch * pass.span.width; ++token) {
    rms_norm(pass.states + token * hidden, weight, hidden, layer.eps, pass.inputs + token * hidden);
  }
}

// RoPE, in its rotate-half form.
static void rotate(float* head, const float* cos, const float* sin, int64_t dim) {
  const int64_t half = dim / 2;
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

// Norms and rotates the queries and keys in place, and writes keys and values to the cache.
static void rotate_and_cache(const Layer& layer, const Pass& pass, const Cache& cache) {
  const Heads& heads = layer.heads;
  const int64_t dim = heads.dim;
#pragma omp for
  for (int64_t token = 0; token < pass.span.batch * pass.span.width; ++token) {
    float* qkv = pass.outputs + token * layer.qkv.outputs;
    for (int64_t index = 0; index < heads.count + heads.kv_count; ++index) {
      float* head = qkv + index * dim;
      if (layer.qk_norm) rms_norm(head, layer.qk_norm + index * dim, dim, layer.eps, head);
      rotate(head, pass.cos + token * dim, pass.sin + token * dim, dim);
    }
    const float* keys = qkv + heads.count * dim;
    const float* values = keys + heads.kv_count * dim;
    const int64_t row = token / pass.span.width;
    for (int64_t head = 0; head < heads.kv_count; ++head) {
      const int64_t slot = (row * heads.kv_count + head) * cache.capacity + pass.span.slots[token];
      std::memcpy(cache.keys + slot * dim, keys + head * dim, dim * sizeof(float));
      std::memcpy(cache.values + slot * dim, values + head * dim, dim * sizeof(float));
    }
  }
}

static void swiglu(const Layer& layer, const Pass& pass) {
  const int64_t size = layer.down.inputs;
#pragma omp for
  for (int64_t token = 0; token < pass.span.batch * pass.span.width; ++token) {
    const float* gates = pass.outputs + token * 2 * size;
    const float* ups = gates + size;
    float* products = pass.inputs + token * size;
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
      const Vector gate = load(gates + i);
      store(products + i, gate / (1 + exponential(-gate)) * load(ups + i));
    }
    for (; i < size; ++i) products[i] = gates[i] / (1 + std::exp(-gates[i])) * ups[i];
  }
}

extern "C" {

int panel_width() { return PANEL; }

int block_depth() { return BLOCK_DEPTH; }

void linear(const Matrix* matrix, const float* inputs, int64_t rows, float* outputs, int threads) {
#pragma omp parallel num_threads(threads)
  multiply(*matrix, inputs, rows, outputs, false);
}

void layer(const Layer* layer, const Pass* pass, const Cache* cache, int threads) {
  const int64_t tokens = pass->span.batch * pass->span.width;
#pragma omp parallel num_threads(threads)
  {
    norm_states(*layer, *pass, layer->attention_norm);
    multiply(layer->qkv, pass->inputs, tokens, pass->outputs, false);
    rotate_and_cache(*layer, *pass, *cache);
    attend(layer->heads, pass->span, *cache, pass->outputs, layer->qkv.outputs, pass->inputs);
    multiply(layer->out, pass->inputs, tokens, pass->states, true);

    norm_states(*layer, *pass, layer->mlp_norm);
    multiply(layer->gate_up, pass->inputs, tokens, pass->outputs, false);
    swiglu(*layer, *pass);
    multiply(layer->down, pass->inputs, tokens, pass->states, true);
  }
}
}
