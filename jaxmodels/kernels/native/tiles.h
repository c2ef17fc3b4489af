// The two inner loops, each of which keeps a tile of a product in registers.
#pragma once

#include <type_traits>
#include <vector>

#include "vectors.h"

constexpr int COLUMNS = 4 * LANES;  // of a panel
constexpr int DEPTH = 64;

// Part of a matrix that is stored with its inputs first, widened so that many rows can use it.
struct Panel {
  Floats at[DEPTH][4];
};

inline int ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `tile(size, first)` for runs of rows, whose size is a constant that the compiler knows.
template <int SIZE = TILE_ROWS, typename Tile>
INLINE void in_tiles(int rows, Tile tile, int first = 0) {
  for (; rows - first >= SIZE; first += SIZE) tile(std::integral_constant<int, SIZE>(), first);
  if constexpr (SIZE > 1) in_tiles<SIZE - 1>(rows, tile, first);
}

// Memory that each thread keeps, since a kernel runs for only microseconds.
template <typename Use>
float* scratch(size_t size) {
  thread_local std::vector<Floats> memory;
  if (memory.size() * LANES < size) memory.resize(ceil_div(size, LANES));
  return (float*)memory.data();
}

template <typename Use>
float* zeroed_scratch(size_t size) {
  return (float*)memset(scratch<Use>(size), 0, size * sizeof(float));
}

// Prefetches a line into the second-level cache. Into the first, memory is read more slowly.
INLINE void ask_for(uintptr_t address) { __builtin_prefetch((void*)address, 0, 2); }

// Asks for the weights that come next, evenly over the work on the present ones.
struct Prefetcher {
  uintptr_t address;
  size_t step;

  INLINE void operator()() {
    ask_for(address);
    address += step;
  }
};

// y[row] = the dot products of x[row] with four vectors, whose size is a multiple of `Dot`'s step.
template <int ROWS, typename Input, typename Weight>
void dot_tile(const Input* const* x, const Weight* const (&w)[4], int size, Prefetcher& ahead,
              FourFloats* y) {
  using D = Dot<Input>;
  Floats sums[ROWS][4] = {};
  Prefetcher prefetch = ahead;
  for (int at = 0; at < size; at += D::STEP) {
    decltype(D::read(w[0])) weights[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      weights[i] = D::read(w[i] + at);
      prefetch();
    }
    UNROLLED for (int row = 0; row < ROWS; row++) {
      auto input = D::read(x[row] + at);
      UNROLLED for (int i = 0; i < 4; i++) sums[row][i] = D::add(sums[row][i], input, weights[i]);
    }
  }
  UNROLLED for (int row = 0; row < ROWS; row++) y[row] = totals(sums[row]);
  ahead = prefetch;
}

// Adds the products of the inputs from `start` to `stop`, which are too few for `dot_tile`.
template <typename Input, typename Weight>
__attribute__((noinline)) void add_last_products(const Input* const* x, int rows,
                                                 const Weight* const (&w)[4], int start, int stop,
                                                 FourFloats* y) {
  using D = Dot<Input>;
  auto read = [&](auto* from) {
    return read_some<D::STEP>(from + start, stop - start,
                              [](auto* whole) { return D::read(whole); });
  };
  decltype(read(w[0])) weights[] = {read(w[0]), read(w[1]), read(w[2]), read(w[3])};
  for (int row = 0; row < rows; row++) {
    auto input = read(x[row]);
    Floats sums[4];
    UNROLLED for (int i = 0; i < 4; i++) sums[i] = D::add(Floats{}, input, weights[i]);
    y[row] += totals(sums);
  }
}

// y[row] = the dot products of x[row] with four vectors of any size, for up to TILE_ROWS rows.
template <typename Input, typename Weight>
INLINE void dot_products(const Input* const* x, int rows, const Weight* const (&w)[4], int size,
                         Prefetcher& ahead, FourFloats* y) {
  int whole = size - size % Dot<Input>::STEP;
  in_tiles(rows, [&](auto count, int) ALWAYS_INLINE { dot_tile<count>(x, w, whole, ahead, y); });
  if (whole < size) add_last_products(x, rows, w, whole, size, y);
}

// y[row] += the sum over k of x(first + row, k) * panel[k]. Rows of y are `stride` apart.
template <int ROWS, typename X>
void panel_tile(X x, int first, int depth, const Floats (*panel)[4], float* y, size_t stride) {
  Floats sums[ROWS][4];
  UNROLLED for (int row = 0; row < ROWS; row++) {
    UNROLLED for (int i = 0; i < 4; i++) sums[row][i] = widen(y + row * stride + i * LANES);
  }
  for (int k = 0; k < depth; k++) {
    UNROLLED for (int row = 0; row < ROWS; row++) {
      UNROLLED for (int i = 0; i < 4; i++) {
        sums[row][i] = multiply_add(sums[row][i], x(first + row, k), panel[k][i]);
      }
    }
  }
  UNROLLED for (int row = 0; row < ROWS; row++) {
    UNROLLED for (int i = 0; i < 4; i++) store(y + row * stride + i * LANES, sums[row][i]);
  }
}

template <typename X>
void add_product(X x, int rows, int depth, const Floats (*panel)[4], float* y, size_t stride) {
  in_tiles(rows, [&](auto size, int row) {
    panel_tile<size>(x, row, depth, panel, y + row * stride, stride);
  });
}

// y[row] += x[row][start : start + depth] times the panel.
inline void add_panel(const float* const* x, int rows, int start, int depth, const Panel& panel,
                      float* y, size_t stride) {
  add_product([=](int row, int k) { return x[row][start + k]; }, rows, depth, panel.at, y, stride);
}

#ifdef __AVX512BF16__
// The same at twice the speed, for an even depth. It rounds the panel to bfloat16, in place.
inline void add_panel(const Bfloat16* const* x, int rows, int start, int depth, Panel& panel,
                      float* y, size_t stride) {
  for (int k = 0; k < depth; k += 2)
    for (int i = 0; i < 4; i++) panel.at[k / 2][i] = paired(panel.at[k][i], panel.at[k + 1][i]);
  auto pair = [=](int row, int k) { return load<Pair>(x[row] + start + 2 * k); };
  add_product(pair, rows, depth / 2, panel.at, y, stride);
}
#endif
