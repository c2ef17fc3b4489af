// Many rows times one matrix of (outputs, inputs), with a row in each lane.
//
// The dot products of matmul.cc load as much as they multiply, and end in a sum over the lanes.
// Here the rows are transposed once, and each weight then multiplies a whole register of them.
#pragma once

#include "tiles.h"

constexpr int TILE_OUTPUTS = 2 * TILE_ROWS;  // for each of which a tile has two registers of sums
constexpr int BLOCK_OUTPUTS = 8 * TILE_OUTPUTS;  // written together, so as to fill whole lines

// to[column][row] = from[row][column], for any values of 32 bits.
inline void transpose(const float* from, size_t from_stride, int rows, int columns, float* to,
                      size_t to_stride) {
  int whole_rows = rows - rows % 4, whole_columns = columns - columns % 4;
  for (int column = 0; column < whole_columns; column += 4) {
    for (int row = 0; row < whole_rows; row += 4) {
      FourFloats x[4];
      UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = load<FourFloats>(from + (row + i) * from_stride + column);
      }
      UNROLLED for (int round = 0; round < 2; round++) {
        FourFloats a = x[0], b = x[1], c = x[2], d = x[3];
        x[0] = FourFloats{a[0], c[0], a[1], c[1]}, x[1] = FourFloats{a[2], c[2], a[3], c[3]};
        x[2] = FourFloats{b[0], d[0], b[1], d[1]}, x[3] = FourFloats{b[2], d[2], b[3], d[3]};
      }
      UNROLLED for (int i = 0; i < 4; i++) store(to + (column + i) * to_stride + row, x[i]);
    }
  }
  for (int row = 0; row < rows; row++) {
    for (int column = row < whole_rows ? whole_columns : 0; column < columns; column++)
      memcpy(to + column * to_stride + row, from + row * from_stride + column, sizeof(float));
  }
}

// Rows whose elements have 32 bits: each is a float, or a `Pair` of bfloat16.
class TransposedRows {
 public:
  const int count, depth;

  TransposedRows(const float* x, int count, int depth)
      : count(count),
        depth(depth),
        values_(zeroed_scratch<TransposedRows>(size_t(ceil_div(count, LANES)) * LANES * depth)) {
    for (int row = 0; row < count; row += LANES) {
      size_t at = size_t(row) * depth;
      transpose(x + at, depth, std::min(LANES, count - row), depth, values_ + at, LANES);
    }
  }

  // A register for each input, of the rows that begin at a multiple of LANES.
  const Floats* from(int row) const { return (const Floats*)(values_ + size_t(row) * depth); }

 private:
  float* values_;
};

// The products of `REGISTERS` registers of rows with the weights of a tile's outputs.
template <int REGISTERS, typename Element>
void lanes_tile(const Floats* x, int depth, const Element* const (&w)[TILE_OUTPUTS],
                Prefetcher& ahead, Floats (*y)[2]) {
  Floats sums[TILE_OUTPUTS][REGISTERS] = {};
  Prefetcher prefetch = ahead;
  for (int k = 0; k < depth; k++, prefetch()) {
    UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) {
      Element weight = load<Element>(w[output] + k);
      UNROLLED for (int i = 0; i < REGISTERS; i++) {
        sums[output][i] = multiply_add(sums[output][i], weight, x[i * depth + k]);
      }
    }
  }
  UNROLLED for (int output = 0; output < TILE_OUTPUTS; output++) {
    UNROLLED for (int i = 0; i < REGISTERS; i++) y[output][i] = sums[output][i];
  }
  ahead = prefetch;
}

// The outputs from `begin` to `end`. Rows of y are `stride` apart.
template <typename Element>
void many_rows_band(const TransposedRows& rows, const Element* matrix, int begin, int end, float* y,
                    size_t stride) {
  size_t depth = rows.depth;
  size_t step = ceil_div(TILE_OUTPUTS * sizeof(Element), ceil_div(rows.count, 2 * LANES));
  for (int block = begin; block < end; block += BLOCK_OUTPUTS) {
    int outputs = std::min(BLOCK_OUTPUTS, end - block);
    // With one pass over a block, it asks for the next tile. With several, for the next block.
    int next = block + (rows.count <= 2 * LANES ? TILE_OUTPUTS : BLOCK_OUTPUTS);
    Prefetcher ahead{(uintptr_t)matrix + next * depth * sizeof(Element), step};
    for (int row = 0; row < rows.count; row += 2 * LANES) {
      int count = std::min(2 * LANES, rows.count - row);
      Floats sums[BLOCK_OUTPUTS][2];
      for (int first = 0; first < outputs; first += TILE_OUTPUTS) {
        const Element* w[TILE_OUTPUTS];
        for (int i = 0; i < TILE_OUTPUTS; i++)
          w[i] = matrix + std::min(block + first + i, end - 1) * depth;
        if (count > LANES)
          lanes_tile<2>(rows.from(row), depth, w, ahead, sums + first);
        else
          lanes_tile<1>(rows.from(row), depth, w, ahead, sums + first);
      }
      transpose((float*)sums, 2 * LANES, outputs, count, y + row * stride + block, stride);
    }
  }
}
