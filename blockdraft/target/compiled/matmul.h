// A matmul for few rows.
//
// A pass over a few tokens waits on memory. So each thread streams its share of the weights once,
// in the order in which they lie, and fetches the next panel while it multiplies the current one.
// Further rows are then almost free until the arithmetic takes as long as the reading.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstring>

#include "simd.h"

constexpr int PANEL = 2 * LANES;                  // outputs that are computed together
constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;   // as many as the registers hold sums for
constexpr int BLOCK_ROWS = 120;                   // a block of the inputs stays in the L2 cache
constexpr int BLOCK_DEPTH = 768;
constexpr int BLOCK_STRIDE = BLOCK_DEPTH + 16;    // so that rows fall into different cache sets
constexpr int MANY_TILES = 5;                     // from here on, a panel is converted only once

struct Matrix {
  const void* weights;  // for each block of the depth: [panels, depth, PANEL]
  const float* bias;    // or null
  int64_t inputs;
  int64_t outputs;
  int64_t is_half;
};

// Up to ROWS rows times one panel, into sums [rows, PANEL]. Meanwhile it fetches from `ahead` on,
// `pace` bytes for each step of the depth.
template <typename Weight, int ROWS = TILE_ROWS>
void multiply_tile(int rows, const float* inputs, const Weight* panel, int depth, float* sums,
                   const char* ahead, int pace) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) {
      return multiply_tile<Weight, ROWS - 1>(rows, inputs, panel, depth, sums, ahead, pace);
    }
  }
  Vector left[ROWS] = {};
  Vector right[ROWS] = {};
  for (int k = 0; k < depth; ++k) {
    for (unsigned line = 0; line < PANEL * sizeof(Weight); line += CACHE_LINE) {
      _mm_prefetch(ahead + line, _MM_HINT_T1);
    }
    ahead += pace;
    const Vector left_weights = load(panel + k * PANEL);
    const Vector right_weights = load(panel + k * PANEL + LANES);
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; ++row) {
      const float input = inputs[row * BLOCK_STRIDE + k];
      left[row] += input * left_weights;
      right[row] += input * right_weights;
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < ROWS; ++row) {
    store(sums + row * PANEL, left[row]);
    store(sums + row * PANEL + LANES, right[row]);
  }
}

inline void write_sums(const float* sums, const float* bias, int columns, bool adds, float* output) {
  int column = 0;
  for (; column + LANES <= columns; column += LANES) {
    const Vector sum = load(sums + column) + (bias ? load(bias + column) : Vector{});
    store(output + column, adds ? load(output + column) + sum : sum);
  }
  for (; column < columns; ++column) {
    const float sum = sums[column] + (bias ? bias[column] : 0);
    output[column] = adds ? output[column] + sum : sum;
  }
}

// This thread's panels, for one block of rows and of the depth.
template <typename Weight>
void multiply_block(const Matrix& matrix, const float* block, int rows, int64_t first_input,
                    int depth, float* outputs, bool adds) {
  const int64_t panels = (matrix.outputs + PANEL - 1) / PANEL;
  const int64_t first_panel = panels * omp_get_thread_num() / omp_get_num_threads();
  const int64_t end_panel = panels * (omp_get_thread_num() + 1) / omp_get_num_threads();
  const Weight* weights = static_cast<const Weight*>(matrix.weights) + first_input * panels * PANEL;
  const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const int pace = (PANEL * sizeof(Weight) + tiles - 1) / tiles;
  thread_local Scratch scratch;
  const bool converts_once = matrix.is_half && tiles >= MANY_TILES;
  float* converted = converts_once ? scratch.floats(BLOCK_DEPTH * PANEL) : nullptr;

  for (int64_t index = first_panel; index < end_panel; ++index) {
    const Weight* panel = weights + index * depth * PANEL;
    const char* next_panel = reinterpret_cast<const char*>(panel + depth * PANEL);
    const int columns = std::min<int64_t>(PANEL, matrix.outputs - index * PANEL);
    const float* bias = matrix.bias && first_input == 0 ? matrix.bias + index * PANEL : nullptr;
    if (converted) {
      for (int i = 0; i < depth * PANEL; i += LANES) store(converted + i, load(panel + i));
    }
    for (int tile = 0; tile < tiles; ++tile) {
      const int first_row = rows * tile / tiles;
      const int count = rows * (tile + 1) / tiles - first_row;
      alignas(CACHE_LINE) float sums[TILE_ROWS * PANEL];
      const float* inputs = block + first_row * BLOCK_STRIDE;
      const char* ahead = next_panel + tile * depth * pace;
      if (converted) {
        multiply_tile(count, inputs, converted, depth, sums, ahead, pace);
      } else {
        multiply_tile(count, inputs, panel, depth, sums, ahead, pace);
      }
      for (int row = 0; row < count; ++row) {
        float* output = outputs + (first_row + row) * matrix.outputs + index * PANEL;
        write_sums(sums + row * PANEL, bias, columns, adds, output);
      }
    }
  }
}

// outputs [rows, outputs] = inputs [rows, inputs] times the matrix, or with `adds` that much more.
// All threads call it together.
inline void multiply(const Matrix& matrix, const float* inputs, int64_t rows, float* outputs,
                     bool adds) {
  thread_local Scratch scratch;
  float* block = scratch.floats(BLOCK_ROWS * BLOCK_STRIDE);
  const auto run = matrix.is_half ? multiply_block<Half> : multiply_block<float>;
  const int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  for (int64_t index = 0; index < blocks; ++index) {
    const int64_t first_row = rows * index / blocks;
    const int count = rows * (index + 1) / blocks - first_row;
    for (int64_t first_input = 0; first_input < matrix.inputs; first_input += BLOCK_DEPTH) {
      const int depth = std::min<int64_t>(BLOCK_DEPTH, matrix.inputs - first_input);
      for (int row = 0; row < count; ++row) {
        const float* source = inputs + (first_row + row) * matrix.inputs + first_input;
        std::memcpy(block + row * BLOCK_STRIDE, source, depth * sizeof(float));
      }
      run(matrix, block, count, first_input, depth, outputs + first_row * matrix.outputs,
          adds || first_input > 0);
    }
  }
#pragma omp barrier
}
