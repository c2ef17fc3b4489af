// Rows times float weights of (outputs, inputs), which are read once and widened in registers.
// products.py has the arrays' shapes.

#include "bands.h"
#include "many_rows.h"

namespace {

constexpr int PLAIN_TASKS = 8;  // for each thread, so that one which starts late still gets a share

// One row times `4 * quarter` outputs' weights. Memory serves a few long streams fastest, so each
// quarter is read as one. The CPU foresees those, and prefetching them would only slow it down.
template <typename Input, typename Weight>
void one_row_products(const Input* x, const Weight* w, int inputs, int quarter, float* y) {
  using D = Dot<Input>;
  size_t stream_gap = size_t(quarter) * inputs;
  for (int output = 0; output < quarter; output++, w += inputs) {
    Floats sums[2][4] = {};
    for (int at = 0; at < inputs; at += 2 * D::STEP) {
      UNROLLED for (int stream = 0; stream < 4; stream++) {
        UNROLLED for (int i = 0; i < 2; i++) {
          auto weights = D::read(w + stream * stream_gap + at + i * D::STEP);
          sums[i][stream] = D::add(sums[i][stream], D::read(x + at + i * D::STEP), weights);
        }
      }
    }
    UNROLLED for (int stream = 0; stream < 4; stream++) sums[0][stream] += sums[1][stream];
    FourFloats results = totals(sums[0]);
    UNROLLED for (int stream = 0; stream < 4; stream++) {
      y[stream * quarter + output] = results[stream];
    }
  }
}

// For a matrix of (outputs, inputs).
template <typename Input, typename Weight>
void plain_band(const Rows<Input>& rows, const Weight* matrix, int inputs, int begin, int end) {
  if (rows.x.size() == 1 && inputs % (2 * Dot<Input>::STEP) == 0) {
    int quarter = (end - begin) / 4;
    const Weight* w = matrix + size_t(begin) * inputs;
    one_row_products(rows.x[0], w, inputs, quarter, rows.y[0] + begin);
    begin += 4 * quarter;
  }
  int count = rows.x.size(), passes = ceil_div(count, TILE_ROWS);
  // With many rows, a tile of them stays in the nearest cache while several outputs pass by.
  int block = count <= TILE_ROWS ? 4 : 16;
  for (int first = begin; first < end; first += block) {
    size_t next = (size_t)(first + block) * inputs * sizeof(Weight);
    Prefetcher ahead{(uintptr_t)matrix + next,
                     (size_t)ceil_div(Dot<Input>::STEP * sizeof(Weight), passes)};
    for (int row = 0; row < count; row += TILE_ROWS) {
      int size = std::min(TILE_ROWS, count - row);
      for (int output = first; output < std::min(first + block, end); output += 4) {
        const Weight* w[4];
        for (int i = 0; i < 4; i++) w[i] = matrix + (size_t)std::min(output + i, end - 1) * inputs;
        FourFloats y[TILE_ROWS];
        dot_products(&rows.x[row], size, w, inputs, ahead, y);
        for (int i = 0; i < size; i++) store_some(rows.y[row + i] + output, y[i], end - output);
      }
    }
  }
}

template <typename Element>
ffi::Error many_rows_product(Threads threads, AnyBuffer x, AnyBuffer w, int number, int depth,
                             Result y) {
  int64_t count = size(x, 2), outputs = size(w, 2);
  const Element* matrix = data<Element>(w) + number * outputs * depth;
  TransposedRows rows(data<float>(x), count, depth);
  int64_t tasks = std::clamp<int64_t>(count * depth * outputs / SMALLEST_TASK, 1,
                                      PLAIN_TASKS * threads.per_device);
  int width = ceil_div(outputs, tasks * TILE_OUTPUTS) * TILE_OUTPUTS;
  parallel_for(threads, ceil_div(outputs, width), [&](int task) {
    int end = std::min<int>((task + 1) * width, outputs);
    many_rows_band(rows, matrix, task * width, end, y->typed_data(), outputs);
  });
  return ffi::Error::Success();
}

ffi::Error matmul(ffi::ThreadPool pool, int32_t devices, AnyBuffer x, Integers numbers, AnyBuffer w,
                  Result y) {
  // With few inputs, as LoRA's second matrix has, a dot product is nearly all overhead.
  bool fills_lanes = size(x, 2) > LANES / 2 || size(x, 1) < 2 * LANES;
  int matrices = numbers.element_count() ? size(w, 3) : 1;
  int shared = shared_matrix(numbers, matrices);
  if (fills_lanes && shared >= 0 && y->element_count()) {
    if (w.element_type() == DataType::F32)
      return many_rows_product<float>({pool, devices}, x, w, shared, size(x, 1), y);
#ifdef __AVX512BF16__
    if (x.element_type() == DataType::BF16 && size(x, 1) % 2 == 0)
      return many_rows_product<Pair>({pool, devices}, x, w, shared, size(x, 1) / 2, y);
#endif
  }
  auto run = [&](auto input, auto weight) {
    using Input = decltype(input);
    int64_t inputs = size(w, 1), outputs = size(w, 2);
    auto band = [&](auto& rows, int begin, int end) {
      auto* matrix = data<decltype(weight)>(w) + rows.matrix * outputs * inputs;
      plain_band(rows, matrix, inputs, begin, end);
    };
    for_each_band({pool, devices}, data<Input>(x), inputs, numbers, matrices, y, PLAIN_TASKS, 16,
                  outputs, band);
    return ffi::Error::Success();
  };
#ifdef __AVX512BF16__
  if (x.element_type() == DataType::BF16) return run(Bfloat16(), Bfloat16());
#endif
  if (w.element_type() == DataType::BF16) return run(float(), Bfloat16());
  return w.element_type() == DataType::F16 ? run(float(), Float16()) : run(float(), float());
}

}  // namespace

EXPORT_HANDLER(matmul,
               on_the_pool().Arg<AnyBuffer>().Arg<Integers>().Arg<AnyBuffer>().Ret<Float32s>());
