// Attention over the KV cache, for chains and trees.
//
// Each row reads only its own length, so a batch has no padding to read. Queries that share their
// keys go through them together, a few keys at a time, so that memory is read once for all.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "simd.h"

constexpr int TILE_QUERIES = 16;

// Where the tokens of a pass lie.
struct Span {
  const int64_t* slots;      // [batch, width], consecutive
  const int64_t* positions;  // [batch, width]
  const bool* ancestors;     // [batch, width, width], or null for chains
  int64_t batch;
  int64_t width;
};

struct Heads {
  int64_t count;
  int64_t kv_count;
  int64_t dim;
  int64_t window;  // or 0
  float scaling;
};

// One layer's, from the pass's first row on. Each [batch, kv heads, capacity, dim].
struct Cache {
  float* keys;
  float* values;
  int64_t capacity;
};

// Memory to fetch meanwhile. The queries of a tile share that work.
struct Ahead {
  const float* start;
  int pace;  // floats for each key

  void fetch(int key) const { _mm_prefetch(start + key * pace, _MM_HINT_T1); }
};

// The scores of one query for up to LANES keys.
template <int DIM>
Vector score_keys(const float* query, const float* keys, int count, Ahead ahead) {
  Vector sums[LANES];
#pragma GCC unroll 16
  for (int key = 0; key < LANES; ++key) {
    ahead.fetch(key);
    const float* own = keys + std::min(key, count - 1) * DIM;
    sums[key] = load(query) * load(own);
    for (int i = LANES; i < DIM; i += LANES) sums[key] += load(query + i) * load(own + i);
  }
  return sum_each(sums);
}

// Adds `count` weighted values to `mixed`.
template <int DIM>
void mix_values(const float* weights, const float* values, int count, Ahead ahead, float* mixed) {
  Vector sums[DIM / LANES];
  for (int i = 0; i < DIM / LANES; ++i) sums[i] = load(mixed + i * LANES);
  for (int key = 0; key < count; ++key) {
    ahead.fetch(key);
#pragma GCC unroll 16
    for (int i = 0; i < DIM / LANES; ++i) {
      sums[i] += weights[key] * load(values + key * DIM + i * LANES);
    }
  }
  for (int i = 0; i < DIM / LANES; ++i) store(mixed + i * LANES, sums[i]);
}

// In place, over a multiple of LANES.
inline void softmax(float* scores, int64_t count) {
  Vector highest = load(scores);
  for (int64_t i = LANES; i < count; i += LANES) {
    highest = load(scores + i) > highest ? load(scores + i) : highest;
  }
  float top = highest[0];
  for (int lane = 1; lane < LANES; ++lane) top = std::max(top, highest[lane]);

  Vector totals = {};
  for (int64_t i = 0; i < count; i += LANES) {
    const Vector weights = exponential(load(scores + i) - top);
    store(scores + i, weights);
    totals += weights;
  }
  float total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += totals[lane];
  for (int64_t i = 0; i < count; i += LANES) store(scores + i, load(scores + i) * (1 / total));
}

// Hides the slots that a token may not see. `scores` are those from `first_slot` to `end_slot`.
inline void mask(const Span& span, int64_t row, int64_t token, int64_t window, int64_t first_slot,
                 int64_t end_slot, float* scores) {
  const int64_t start = span.slots[row * span.width];
  const int64_t* positions = span.positions + row * span.width;
  const int64_t oldest = window ? positions[token] - window + 1 : 0;
  const auto hide = [&](int64_t slot) { scores[slot - first_slot] = -INFINITY; };

  for (int64_t slot = start + token + 1; slot < end_slot; ++slot) hide(slot);
  if (!span.ancestors) {
    for (int64_t slot = first_slot; slot < oldest; ++slot) hide(slot);
    return;
  }
  // Among a tree's nodes, each sees only its ancestors, and its slot is not its position.
  const bool* ancestors = span.ancestors + (row * span.width + token) * span.width;
  for (int64_t slot = first_slot; slot < std::min(oldest, start); ++slot) hide(slot);
  for (int64_t node = 0; node < token; ++node) {
    if (!ancestors[node] || positions[node] < oldest) hide(start + node);
  }
}

// Some of the queries of one row and one KV head. They are counted by token, and then by head.
template <int DIM>
void attend_tile(const Heads& heads, const Span& span, const Cache& cache, int64_t row,
                 int64_t kv_head, int64_t first_query, int count, const float* queries,
                 int64_t stride, float* outputs) {
  const int64_t sharing = heads.count / heads.kv_count;
  int64_t tokens[TILE_QUERIES];
  const float* query_of[TILE_QUERIES];
  float* output_of[TILE_QUERIES];
  for (int i = 0; i < count; ++i) {
    tokens[i] = (first_query + i) / sharing;
    const int64_t head = kv_head * sharing + (first_query + i) % sharing;
    query_of[i] = queries + (row * span.width + tokens[i]) * stride + head * DIM;
    output_of[i] = outputs + ((row * span.width + tokens[i]) * heads.count + head) * DIM;
  }

  const int64_t start = span.slots[row * span.width];
  const int64_t lowest_position = span.ancestors ? start : start + tokens[0];
  int64_t first_slot = 0;
  if (heads.window) first_slot = std::max<int64_t>(0, lowest_position - heads.window + 1);
  const int64_t length = start + tokens[count - 1] + 1 - first_slot;
  const int64_t padded = (length + LANES - 1) / LANES * LANES;
  const int64_t offset = ((row * heads.kv_count + kv_head) * cache.capacity + first_slot) * DIM;
  const float* keys = cache.keys + offset;
  const float* values = cache.values + offset;
  const float* next_keys = keys + cache.capacity * DIM;
  const int pace = DIM / count;
  thread_local Scratch scratch;
  float* scores = scratch.floats(count * padded);

  for (int64_t slot = 0; slot < length; slot += LANES) {
    const int run = std::min<int64_t>(LANES, length - slot);
    for (int i = 0; i < count; ++i) {
      const Ahead ahead = {values + slot * DIM + i * LANES * pace, pace};
      const Vector found = score_keys<DIM>(query_of[i], keys + slot * DIM, run, ahead);
      store(scores + i * padded + slot, found * heads.scaling);
    }
  }
  for (int i = 0; i < count; ++i) {
    mask(span, row, tokens[i], heads.window, first_slot, first_slot + padded, scores + i * padded);
    softmax(scores + i * padded, padded);
    std::fill_n(output_of[i], DIM, 0.0f);
  }
  for (int64_t slot = 0; slot < length; slot += LANES) {
    const int run = std::min<int64_t>(LANES, length - slot);
    for (int i = 0; i < count; ++i) {
      const Ahead ahead = {next_keys + slot * DIM + i * LANES * pace, pace};
      mix_values<DIM>(scores + i * padded + slot, values + slot * DIM, run, ahead, output_of[i]);
    }
  }
}

// For a size of heads, or null. `HEAD_SIZES` in decoder.py lists the same.
inline auto tile_kernel(int64_t dim) -> decltype(&attend_tile<64>) {
  switch (dim) {
    case 16: return attend_tile<16>;
    case 32: return attend_tile<32>;
    case 64: return attend_tile<64>;
    case 96: return attend_tile<96>;
    case 128: return attend_tile<128>;
    default: return nullptr;
  }
}

// queries [tokens, stride] -> outputs [tokens, heads * dim]. All threads call it together.
inline void attend(const Heads& heads, const Span& span, const Cache& cache, const float* queries,
                   int64_t stride, float* outputs) {
  const auto kernel = tile_kernel(heads.dim);
  const int64_t sharers = heads.count / heads.kv_count * span.width;
  const int64_t tiles = (sharers + TILE_QUERIES - 1) / TILE_QUERIES;
  // A thread takes neighbours, so that it can fetch ahead.
  const int64_t run = 1 + span.batch * heads.kv_count * tiles / (8 * omp_get_num_threads());

#pragma omp for collapse(3) schedule(dynamic, run)
  for (int64_t row = 0; row < span.batch; ++row) {
    for (int64_t kv_head = 0; kv_head < heads.kv_count; ++kv_head) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = sharers * tile / tiles;
        const int count = sharers * (tile + 1) / tiles - first;
        kernel(heads, span, cache, row, kv_head, first, count, queries, stride, outputs);
      }
    }
  }
}
