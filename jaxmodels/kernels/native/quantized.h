// Quantized weights of (inputs, outputs), and the tasks of a product with them.
#pragma once

#include "bands.h"

constexpr int QUANTIZED_TASKS = 1;  // for each thread. Narrow bands would be scattered in memory
constexpr int SLICES = 4, SLICE_WIDTH = 65536;  // see `one_row_product`
constexpr int BAND_SUMS = 1 << 14;              // the most in a task, so that they stay in a cache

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

inline ScaleType scale_type(const AnyBuffer& scales) {
  switch (scales.element_type()) {
    case DataType::F32:
      return ScaleType::FLOAT32;
    case DataType::F16:
      return ScaleType::FLOAT16;
    case DataType::U8:
      return ScaleType::EXPONENT;
    default:
      return ScaleType::BFLOAT16;
  }
}

// The arrays of a quantized weight, which may hold several matrices.
struct StoredWeight {
  AnyBuffer codes, scales, zeros;
  ffi::Span<const float> codebook;  // empty for 8 bits
  int inputs, matrices;

  template <typename Code>
  Quantized<Code> matrix(int64_t number) const {
    auto own = [&](AnyBuffer stacked) {
      return data<char>(stacked) + stacked.size_bytes() / matrices * number;
    };
    return {(const Code*)own(codes),
            own(scales),
            zeros.element_count() ? (const int8_t*)own(zeros) : nullptr,
            codebook.begin(),
            scale_type(scales),
            inputs,
            int(size(codes, 1)),
            int(inputs / size(scales, 2)),
            codebook.size() ? codebook[1] == 1 : std::is_same_v<Code, int8_t>};
  }
};

// Tasks share out the inputs too, so that each reads long runs of codes. They always do so in the
// same way, since the number of threads must not change the order of a sum.
template <typename Input, typename Code>
void one_row_product(Threads threads, const Input* x, const Quantized<Code>& w, float* y) {
  int unit = w.group < w.inputs ? w.group : 32;
  int units = ceil_div(w.inputs, unit), slices = std::min(SLICES, units);
  int bands = std::max(ceil_div(w.outputs, SLICE_WIDTH), ceil_div(threads.per_device, slices));
  int width = ceil_div(w.outputs, bands * COLUMNS) * COLUMNS;
  float* sums = scratch<Quantized<Code>>(size_t(slices) * w.outputs);
  parallel_for(threads, ceil_div(w.outputs, width) * slices, [&](int task) {
    int slice = task % slices, begin = task / slices * width;
    int start = slice * units / slices * unit, stop = (slice + 1) * units / slices * unit;
    Rows<Input> row{0, {x + start / INPUTS_IN<Input>}, {sums + size_t(slice) * w.outputs}};
    quantized_band(row, w.slice(start, std::min(stop, w.inputs)), begin,
                   std::min(begin + width, w.outputs));
  });
  for (int at = 0; at < w.outputs; at += LANES) {
    Floats total = {};
    for (int i = 0; i < slices; i++)
      total += widen(sums + size_t(i) * w.outputs + at, w.outputs - at);
    store_some(y + at, total, w.outputs - at);
  }
}

template <typename Code, typename Input>
void quantized_product(Threads threads, const Input* x, Integers numbers, const StoredWeight& w,
                       Result y) {
  int rows = size(*y, 2), shared = shared_matrix(numbers, w.matrices);
  if (rows == 1 && shared >= 0 && int64_t(w.inputs) * size(*y, 1) >= SMALLEST_TASK)
    return one_row_product(threads, x, w.matrix<Code>(shared), y->typed_data());
  int widest =
      BAND_SUMS / std::clamp(shared >= 0 ? rows : ceil_div(rows, w.matrices), 1, TASK_ROWS);
  auto band = [&](auto& group, int begin, int end) {
    quantized_band(group, w.matrix<Code>(group.matrix), begin, end);
  };
  for_each_band(threads, x, w.inputs, numbers, w.matrices, y, QUANTIZED_TASKS, COLUMNS, widest,
                band);
}

inline auto like_quantized_matmul() {
  return on_the_pool()
      .Arg<AnyBuffer>()
      .Arg<Integers>()
      .Arg<AnyBuffer>()
      .Arg<AnyBuffer>()
      .Arg<AnyBuffer>()
      .Ret<Float32s>()
      .Attr<ffi::Span<const float>>("codebook");
}
