// Some rows times a band of one matrix's outputs. Weights are read once, and widened in registers.
#pragma once

#include <numeric>
#include <optional>

#include "integers.h"
#include "tiles.h"

// The rows that share a matrix: all of them, or those that chose one expert.
template <typename Input>
struct Rows {
  int64_t matrix;
  std::vector<const Input*> x;
  std::vector<float*> y;
};

// It reads the weights in the order in which they are stored, which memory serves fastest.
template <typename Input, typename Weight>
INLINE Floats products(const Input* x, const Weight* w, int size) {
  using D = Dot<Input>;
  constexpr int AHEAD = 2048;  // bytes
  Floats sums[2] = {};
  for (int at = 0; at < size; at += 2 * D::STEP) {
    UNROLLED for (int i = 0; i < 2; i++) {
      ask_for((uintptr_t)(w + at + i * D::STEP) + AHEAD);
      sums[i] = D::add(sums[i], D::read(x + at + i * D::STEP), D::read(w + at + i * D::STEP));
    }
  }
  return sums[0] + sums[1];
}

// For a matrix of (outputs, inputs).
template <typename Input, typename Weight>
void plain_band(const Rows<Input>& rows, const Weight* matrix, int inputs, int begin, int end) {
  if (rows.x.size() == 1 && inputs % (2 * Dot<Input>::STEP) == 0) {
    for (; begin + 4 <= end; begin += 4) {
      Floats sums[4];
      UNROLLED for (int i = 0; i < 4; i++) {
        sums[i] = products(rows.x[0], matrix + size_t(begin + i) * inputs, inputs);
      }
      store(rows.y[0] + begin, totals(sums));
    }
  }
  int count = rows.x.size(), passes = ceil_div(count, TILE_ROWS);
  // With many rows, a tile of them stays in the nearest cache while several outputs pass by.
  int block = count <= TILE_ROWS ? 4 : 16;
  for (int first = begin; first < end; first += block) {
    size_t next = (size_t)(first + block) * inputs * sizeof(Weight);
    Prefetcher ahead{(uintptr_t)matrix + next,
                     (size_t)ceil_div(Dot<Input>::STEP * sizeof(Weight), passes)};
    in_tiles(count, [&](auto size, int row) {
      for (int output = first; output < std::min(first + block, end); output += 4) {
        const Weight* w[4];
        for (int i = 0; i < 4; i++) w[i] = matrix + (size_t)std::min(output + i, end - 1) * inputs;
        FourFloats y[size];
        dot_tile<size>(&rows.x[row], w, inputs, ahead, y);
        for (int i = 0; i < size; i++) store_some(rows.y[row + i] + output, y[i], end - output);
      }
    });
  }
}

struct Nibbles {
  int8_t bits;
};  // two inputs' codes, the first in the low half
enum class ScaleType { FLOAT32, BFLOAT16, FLOAT16, EXPONENT };

// weight[i, o] = (level(codes[i, o]) - zeros[i / group, o]) * scales[i / group, o]
template <typename Code>
struct Quantized {
  static constexpr int PER_BYTE = std::is_same_v<Code, Nibbles> ? 2 : 1;
  const Code* codes;
  const char* scales;
  const int8_t* zeros;  // or null
  const float* codebook;
  ScaleType scale_type;
  int inputs, outputs, group;
  bool is_linear;  // whether each code is its own level

  // The inputs from `start` to `stop`, which must not cut a group, unless there is only one.
  Quantized slice(int start, int stop) const {
    Quantized sliced = *this;
    size_t first_scale = size_t(start / group) * outputs;
    sliced.codes += size_t(start) / PER_BYTE * outputs;
    sliced.scales += first_scale * scale_bytes();
    if (zeros) sliced.zeros += first_scale;
    sliced.inputs = stop - start;
    sliced.group = std::min(group, sliced.inputs);
    return sliced;
  }

  INLINE int scale_bytes() const {
    return scale_type == ScaleType::FLOAT32 ? 4 : scale_type == ScaleType::EXPONENT ? 1 : 2;
  }

  // The levels of the inputs that share a byte, for `count` outputs.
  INLINE void levels(int input, int output, int count, Floats (&to)[PER_BYTE]) const {
    const Code* bytes = codes + (size_t)input / PER_BYTE * outputs + output;
    if constexpr (PER_BYTE == 1) {
      to[0] = widen(bytes, count);
    } else {
      Ints both =
          read_some<LANES>(bytes, count, [](const Code* from) { return extend<int8_t>(from); });
      if (LANES < 16 && is_linear) {  // only AVX-512 looks a level up in one instruction
        to[0] = to_floats(both << 28 >> 28);
        to[1] = to_floats(both >> 4);
      } else {
        to[0] = look_up(codebook, both);
        to[1] = look_up(codebook, both >> 4);
      }
    }
  }

  INLINE Floats scale(int number, int output) const {
    size_t at = (size_t)number * outputs + output;
    if (scale_type == ScaleType::FLOAT32) return widen((const float*)scales + at, outputs - output);
    if (scale_type == ScaleType::FLOAT16)
      return widen((const Float16*)scales + at, outputs - output);
    if (scale_type == ScaleType::EXPONENT)
      return widen((const Exponent*)scales + at, outputs - output);
    return widen((const Bfloat16*)scales + at, outputs - output);
  }

  INLINE void prefetch_scales(int number, int output) const {
    size_t at = ((size_t)number * outputs + output) * scale_bytes();
    for (int line : {0, 64}) ask_for((uintptr_t)scales + at + line);
  }

  INLINE Floats zero(int number, int output) const {
    return zeros ? widen(zeros + (size_t)number * outputs + output, outputs - output) : Floats{};
  }
};

// Asks for a band's next codes in the order in which they are stored, a line at each call.
struct BandPrefetcher {
  uintptr_t row;
  size_t stride, width, at = 0;

  INLINE void operator()() {
    ask_for(row + at);
    at += COLUMNS;
    if (at >= width) {
      at = 0;
      row += stride;
    }
  }
};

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
#ifdef __AVX2__
    using Integers = IntegerInputs<PER_BYTE, sizeof(Input) == 2 ? 2 : 3>;
    std::optional<Integers> integers;
    if (Integers::HAS_ROOM && w.is_linear && w.group % 16 == 0) integers.emplace(x, stop - start);
#endif
    for (int output = begin; output < end; output += COLUMNS) {
      Floats sums[4] = {};
      w.prefetch_scales(number + 2, output);
#ifdef __AVX2__
      const int8_t* codes = (const int8_t*)w.codes + start / w.PER_BYTE * stride + output;
      if (integers)
        integers->times(codes, stride, prefetch, sums);
      else
#endif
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
