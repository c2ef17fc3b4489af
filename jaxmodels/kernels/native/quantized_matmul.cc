// Rows of floats times quantized weights, which are widened in registers.
// products.py has the arrays' shapes.

#include <numeric>

#include "quantized.h"

// Some of one row's inputs times their levels. Decoding those to a panel would take longer.
template <typename Code>
INLINE void row_times(const float* x, const Quantized<Code>& w, int start, int stop, int output,
                      BandPrefetcher& prefetch, Floats (&sums)[4]) {
  for (int k = start; k < stop; k += w.PER_BYTE, prefetch()) {
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats levels[Quantized<Code>::PER_BYTE];
      w.levels(k, output + i * LANES, LANES, levels);
      UNROLLED for (int half = 0; half < w.PER_BYTE; half++) {
        sums[i] += x[k - start + half] * levels[half];
      }
    }
  }
}

// The weights that the inputs from `start` to `stop`, all of one group, have for a panel's outputs.
template <typename Code>
INLINE void decode(const Quantized<Code>& w, int start, int stop, int output,
                   BandPrefetcher& prefetch, Floats (*panel)[4]) {
  Floats scales[4], offsets[4], levels[Quantized<Code>::PER_BYTE];
  for (int i = 0; i < 4; i++) {
    scales[i] = w.scale(start / w.group, output + i * LANES);
    offsets[i] = -w.zero(start / w.group, output + i * LANES) * scales[i];
  }
  for (int k = start; k < stop; k += w.PER_BYTE, prefetch()) {
    UNROLLED for (int i = 0; i < 4; i++) {
      w.levels(k, output + i * LANES, w.outputs - output - i * LANES, levels);
      UNROLLED for (int half = 0; half < w.PER_BYTE; half++) {
        panel[k - start + half][i] = levels[half] * scales[i] + offsets[i];
      }
    }
  }
}

// For one row, and a band of whole panels.
template <typename Input, typename Code>
void one_row_band(const Input* row, const Quantized<Code>& w, int begin, int end, float* y) {
  constexpr int PER_BYTE = Quantized<Code>::PER_BYTE;
  constexpr int STREAMS = 16;  // rows of codes that are read side by side
  size_t stride = w.outputs;
  BandPrefetcher prefetch{(uintptr_t)w.codes + STREAMS * stride + begin, stride,
                          size_t(end - begin)};
  std::fill(y + begin, y + end, 0);
  for (int start = 0, stop; start < w.inputs; start = stop) {
    int number = start / w.group;
    stop = std::min(start + STREAMS * PER_BYTE, (number + 1) * w.group);
    float x[STREAMS * PER_BYTE];
    for (int at = start; at < stop; at += LANES) store(x + at - start, widen(row + at, stop - at));
    float total = w.zeros ? std::accumulate(x, x + stop - start, 0.0f) : 0;
    for (int output = begin; output < end; output += COLUMNS) {
      Floats sums[4] = {};
      w.prefetch_scales(number + 2, output);
      row_times(x, w, start, stop, output, prefetch, sums);
      UNROLLED for (int i = 0; i < 4; i++) {
        int at = output + i * LANES;
        if (w.zeros) sums[i] -= total * w.zero(number, at);
        store(y + at, widen(y + at) + sums[i] * w.scale(number, at));
      }
    }
  }
}

// For codes of (inputs, outputs). A band is a whole number of panels wide, except at the end.
template <typename Input, typename Code>
void quantized_band(const Rows<Input>& rows, const Quantized<Code> w, int begin, int end) {
  int count = rows.x.size(), whole = end - (end - begin) % COLUMNS;
  if (count == 1 && begin < whole) {
    one_row_band(rows.x[0], w, begin, whole, rows.y[0]);
    if (whole == end) return;
    begin = whole;
  }
  size_t stride = w.outputs, width = ceil_div(end - begin, COLUMNS) * COLUMNS + LANES;
  BandPrefetcher prefetch{(uintptr_t)w.codes + DEPTH / w.PER_BYTE * stride + begin, stride,
                          size_t(end - begin)};
  float* sums = zeroed_scratch<Code>(count * width);
  Panel panel;
  for (int start = 0; start < w.inputs; start += DEPTH) {
    int stop = std::min(start + DEPTH, w.inputs);
    for (int output = begin; output < end; output += COLUMNS) {
      for (int k = start, next; k < stop; k = next) {
        next = std::min(stop, (k / w.group + 1) * w.group);
        decode(w, k, next, output, prefetch, panel.at + (k - start));
      }
      add_panel(rows.x.data(), count, start, stop - start, panel, sums + output - begin, width);
    }
  }
  for (int row = 0; row < count; row++)
    memcpy(rows.y[row] + begin, sums + row * width, (end - begin) * sizeof(float));
}

ffi::Error quantized_matmul(ffi::ThreadPool pool, int32_t devices, AnyBuffer x, Integers numbers,
                            AnyBuffer codes, AnyBuffer scales, AnyBuffer zeros, Result y,
                            ffi::Span<const float> codebook) {
  Threads threads{pool, devices};
  int matrices = numbers.element_count() ? size(codes, 3) : 1;
  StoredWeight w{codes, scales, zeros, codebook, int(size(x, 1)), matrices};
  auto run = [&](auto* rows) {
    if (codebook.size())
      quantized_product<Nibbles>(threads, rows, numbers, w, y);
    else if (codes.element_type() == DataType::S8)
      quantized_product<int8_t>(threads, rows, numbers, w, y);
    else
      quantized_product<Float8>(threads, rows, numbers, w, y);
    return ffi::Error::Success();
  };
#ifdef __AVX512BF16__
  if (x.element_type() == DataType::BF16) return run(data<Bfloat16>(x));
#endif
  return run(data<float>(x));
}

EXPORT_HANDLER(quantized_matmul, like_quantized_matmul());
