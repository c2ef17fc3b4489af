// The handlers that XLA calls. Each cuts its work into tasks, which the headers compute.
// products.py, attention/native.py and delta_rule/native.py have the arrays' shapes.

#include "attention.h"
#include "delta_rule.h"
#include "flash.h"
#include "many_rows.h"
#include "parallel.h"
#include "products.h"

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::DataType;
using Integers = ffi::Buffer<ffi::S32>;
using Float32s = ffi::Buffer<ffi::F32>;
using Result = ffi::Result<Float32s>;

namespace {

// For each thread, so that one which starts late still gets a share. Narrow bands of quantized
// weights would be scattered in memory.
constexpr int PLAIN_TASKS = 8, QUANTIZED_TASKS = 2;
constexpr int SLICES = 4, SLICE_WIDTH = 16384;  // see `one_row_product`
constexpr int SMALLEST_TASK = 1 << 16;          // in multiplications
constexpr int BAND_SUMS = 1 << 14;  // the most for quantized weights, so that they stay in a cache
constexpr int QUERY_TOKENS = 32;    // that one task attends for
constexpr int QUERY_HEADS = 32;     // likewise

template <typename T>
const T* data(const AnyBuffer& buffer) {
  return (const T*)buffer.untyped_data();
}

// The size of an axis, counted from the last.
template <typename Buffer>
int64_t size(const Buffer& buffer, int from_end) {
  return buffer.dimensions()[buffer.dimensions().size() - from_end];
}

// The number of the matrix that all rows take, as in a layer of a scan, or -1 if there is none.
int shared_matrix(Integers numbers, int matrices) {
  const int32_t *begin = numbers.typed_data(), *end = begin + numbers.element_count();
  if (begin == end) return 0;
  bool is_shared = std::count(begin, end, *begin) == end - begin;
  return is_shared && *begin >= 0 && *begin < matrices ? *begin : -1;
}

// Calls `band(rows, begin, end)` for bands of the outputs of each matrix that some row has chosen.
// A row whose number isn't a matrix's gets zeros. With no numbers, there is one matrix.
template <typename Input, typename Band>
void for_each_band(Threads threads, const Input* x, int64_t inputs, Integers numbers, int matrices,
                   Result y, int tasks_per_thread, int narrowest, int widest, Band band) {
  int64_t count = size(*y, 2), outputs = size(*y, 1);
  std::vector<Rows<Input>> groups;
  std::vector<int> group_of(matrices, -1);
  for (int64_t row = 0; row < count; row++) {
    int number = numbers.element_count() ? numbers.typed_data()[row] : 0;
    float* result = y->typed_data() + row * outputs;
    if (number < 0 || number >= matrices) {
      std::fill_n(result, outputs, 0);
      continue;
    }
    if (group_of[number] < 0) {
      group_of[number] = groups.size();
      groups.push_back({number, {}, {}});
    }
    groups[group_of[number]].x.push_back(x + row * inputs);
    groups[group_of[number]].y.push_back(result);
  }
  if (groups.empty() || !outputs) return;
  int64_t tasks = std::min<int64_t>(tasks_per_thread * threads.per_device,
                                    count * inputs * outputs / SMALLEST_TASK);
  int width = ceil_div(outputs, std::max(ceil_div(tasks, groups.size()), 1));
  width = ceil_div(std::min(width, widest), narrowest) * narrowest;
  int bands = ceil_div(outputs, width);
  parallel_for(threads, groups.size() * bands, [&](int task) {
    int begin = task % bands * width;
    band(groups[task / bands], begin, std::min<int>(begin + width, outputs));
  });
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

// Tasks share out the inputs too, so that each reads long runs of codes. They always do so in the
// same way, since the number of threads must not change the order of a sum.
template <typename Input, typename Code>
void one_row_product(Threads threads, const Input* x, const Quantized<Code>& w, float* y) {
  int unit = w.group < w.inputs ? w.group : 32;
  int depth = ceil_div(w.inputs, SLICES * unit) * unit, slices = ceil_div(w.inputs, depth);
  int bands = std::max(ceil_div(w.outputs, SLICE_WIDTH), ceil_div(threads.per_device, slices));
  int width = ceil_div(w.outputs, bands * COLUMNS) * COLUMNS;
  float* sums = zeroed_scratch<Quantized<Code>>(size_t(slices) * w.outputs);
  parallel_for(threads, ceil_div(w.outputs, width) * slices, [&](int task) {
    int start = task % slices * depth, begin = task / slices * width;
    Rows<Input> row{0, {x + start}, {sums + size_t(task % slices) * w.outputs}};
    quantized_band(row, w.slice(start, std::min(start + depth, w.inputs)), begin,
                   std::min(begin + width, w.outputs));
  });
  for (int at = 0; at < w.outputs; at += LANES) {
    Floats total = {};
    for (int i = 0; i < slices; i++)
      total += widen(sums + size_t(i) * w.outputs + at, w.outputs - at);
    store_some(y + at, total, w.outputs - at);
  }
}

ScaleType scale_type(const AnyBuffer& scales) {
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

template <typename Code, typename Input>
void quantized_product(Threads threads, const Input* x, Integers numbers, const StoredWeight& w,
                       Result y) {
  int rows = size(*y, 2), shared = shared_matrix(numbers, w.matrices);
  if (rows == 1 && shared >= 0 && int64_t(w.inputs) * size(*y, 1) >= SMALLEST_TASK)
    return one_row_product(threads, x, w.matrix<Code>(shared), y->typed_data());
  int widest =
      std::max(BAND_SUMS / std::max(shared >= 0 ? rows : ceil_div(rows, w.matrices), 1), 1);
  auto band = [&](auto& group, int begin, int end) {
    quantized_band(group, w.matrix<Code>(group.matrix), begin, end);
  };
  for_each_band(threads, x, w.inputs, numbers, w.matrices, y, QUANTIZED_TASKS, COLUMNS, widest,
                band);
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

// A task has some of one row's tokens, for one KV head. Queries that see nothing get zeros.
// Those that are wider than the keys score a latent.
ffi::Error paged_attention(ffi::ThreadPool pool, int32_t devices, AnyBuffer q, Integers ranges,
                           Integers table, Integers layer, AnyBuffer keys, AnyBuffer values,
                           AnyBuffer key_scales, AnyBuffer value_scales, Result y,
                           Result log_sum_exp, float scale, float softcap, int32_t page_size) {
  int rows = size(q, 5), seq = size(q, 4), kv_heads = size(q, 3), heads = size(q, 2);
  // A KV head's queries are shared among tasks too, where they are very many, as a latent's are.
  int chunks = ceil_div(seq, QUERY_TOKENS), parts = ceil_div(heads, QUERY_HEADS);
  int tasks = rows * chunks * kv_heads * parts;
  Scoring scoring{scale, softcap, size(q, 1) > size(keys, 1)};
  std::fill_n(y->typed_data(), y->element_count(), 0);
  std::fill_n(log_sum_exp->typed_data(), log_sum_exp->element_count(), 0);

  auto queries_of = [&](int row, int chunk, int kv_head, int part) {
    std::vector<Query> queries;
    int end = std::min(heads, (part + 1) * QUERY_HEADS);
    for (int at = chunk * QUERY_TOKENS; at < std::min(seq, (chunk + 1) * QUERY_TOKENS); at++) {
      Range sees = ((const Range*)ranges.typed_data())[row * seq + at];
      if (sees.is_empty()) continue;
      for (int head = part * QUERY_HEADS; head < end; head++) {
        size_t query = ((size_t)(row * seq + at) * kv_heads + kv_head) * heads + head;
        queries.push_back({data<float>(q) + query * size(q, 1), sees,
                           y->typed_data() + query * size(*y, 1),
                           log_sum_exp->typed_data() + query});
      }
    }
    return queries;
  };

  auto run = [&](auto stored) {
    using Stored = decltype(stored);
    parallel_for({pool, devices}, tasks, [&](int task) {
      task = tasks - 1 - task;  // a prompt's later tokens take longer, so they start first
      int part = task % parts;
      task /= parts;
      int kv_head = task % kv_heads;
      int chunk = task / kv_heads % chunks;
      int row = task / kv_heads / chunks;
      size_t first_slot = ((size_t)layer.typed_data()[0] * kv_heads + kv_head) * size(keys, 2);
      auto pages = [&](AnyBuffer numbers, AnyBuffer scales) {
        int head_dim = size(numbers, 1);
        return Pages<Stored>{data<Stored>(numbers) + first_slot * head_dim,
                             scales.element_count() ? data<float>(scales) + first_slot : nullptr,
                             table.typed_data() + row * size(table, 1), page_size, head_dim};
      };
      std::vector<Query> queries = queries_of(row, chunk, kv_head, part);
      if (!queries.empty())
        attend(queries, pages(keys, key_scales), pages(values, value_scales), scoring);
    });
    return ffi::Error::Success();
  };
  if (keys.element_type() == DataType::S8) return run(int8_t());
  if (keys.element_type() == DataType::U16) return run(Bfloat16());
  return keys.element_type() == DataType::F16 ? run(Float16()) : run(float());
}

// One side of attention, for all rows and KV heads. A `head` counts through those of all rows.
struct Sides {
  AnyBuffer scored, mixed;
  Integers ranges;

  int count() const { return size(scored, 2); }
  size_t offset(int head) const { return size_t(head) * count() * size(scored, 1); }

  Side of(int head) const {
    size_t row = head / size(scored, 3);
    return {data<float>(scored) + offset(head), data<float>(mixed) + offset(head),
            (const Range*)ranges.typed_data() + row * count(), count()};
  }
};

// Calls `work(strip, head)` for all the strips that `sides` is cut into.
template <typename Work>
void for_each_strip(Threads threads, Sides sides, Sides others, Work work) {
  int strips = ceil_div(sides.count(), COLUMNS);
  int heads = size(sides.scored, 4) * size(sides.scored, 3);
  parallel_for(threads, heads * strips, [&](int task) {
    int head = task / strips, first = task % strips * COLUMNS;
    work(Strip(sides.of(head), others.of(head), first, size(sides.scored, 1)), head);
  });
}

ffi::Error flash_attention(ffi::ThreadPool pool, int32_t devices, AnyBuffer q,
                           Integers query_ranges, Integers key_ranges, AnyBuffer keys,
                           AnyBuffer values, Result y, Result softmaxes, float softcap) {
  Sides queries{q, q, query_ranges}, kv{keys, values, key_ranges};
  for_each_strip({pool, devices}, queries, kv, [&](const Strip& strip, int head) {
    flash_forward(strip, softcap, y->typed_data() + queries.offset(head),
                  (Softmax*)softmaxes->typed_data() + size_t(head) * queries.count());
  });
  return ffi::Error::Success();
}

ffi::Error flash_gradients(ffi::ThreadPool pool, int32_t devices, AnyBuffer q,
                           Integers query_ranges, Integers key_ranges, AnyBuffer keys,
                           AnyBuffer values, AnyBuffer y, AnyBuffer softmaxes, AnyBuffer of_y,
                           AnyBuffer of_log_sum_exp, Result of_q, Result of_keys, Result of_values,
                           float softcap) {
  Sides queries{q, of_y, query_ranges}, kv{keys, values, key_ranges};
  std::vector<float> baselines(softmaxes.element_count() / 2);
  auto saved = [&](int head) {
    size_t first = size_t(head) * queries.count();
    return Saved{data<float>(y) + queries.offset(head), data<Softmax>(softmaxes) + first,
                 of_log_sum_exp.element_count() ? data<float>(of_log_sum_exp) + first : nullptr,
                 &baselines[first]};
  };
  for_each_strip({pool, devices}, queries, kv, [&](const Strip& strip, int head) {
    query_gradients(strip, softcap, saved(head), of_q->typed_data() + queries.offset(head));
  });
  for_each_strip({pool, devices}, kv, queries, [&](const Strip& strip, int head) {
    key_gradients(strip, softcap, saved(head), of_keys->typed_data() + kv.offset(head),
                  of_values->typed_data() + kv.offset(head));
  });
  return ffi::Error::Success();
}

// Calls `task(strip)` for every strip of the states. Those of one key head are one task's.
template <typename Task>
void for_each_delta_strip(Threads threads, const Float32s& state, const Float32s& keys, Task task) {
  delta::Sizes sizes{size(keys, 3), size(state, 4), size(state, 3), size(state, 2), size(state, 1)};
  parallel_for(threads, size(state, 5) * sizes.key_heads, [&](int head) {
    for (int member = 0; member < sizes.group; member++)
      for (int column = 0; column < sizes.value_dim; column += COLUMNS)
        task(delta::Strip{sizes, head / sizes.key_heads, head % sizes.key_heads, member, column});
  });
}

ffi::Error delta_rule(ffi::ThreadPool pool, int32_t devices, Float32s state, Float32s queries,
                      Float32s keys, Float32s values, Float32s decays, Float32s strengths,
                      Result last_state, Result outputs) {
  delta::Arrays<const float> in{state.typed_data(),  queries.typed_data(), keys.typed_data(),
                                values.typed_data(), decays.typed_data(),  strengths.typed_data()};
  for_each_delta_strip({pool, devices}, state, keys, [&](const delta::Strip& strip) {
    delta::forward(strip, in, last_state->typed_data(), outputs->typed_data());
  });
  return ffi::Error::Success();
}

ffi::Error delta_gradients(ffi::ThreadPool pool, int32_t devices, Float32s state, Float32s queries,
                           Float32s keys, Float32s values, Float32s decays, Float32s strengths,
                           Float32s of_last_state, Float32s of_outputs, Result of_state,
                           Result of_queries, Result of_keys, Result of_values, Result of_decays,
                           Result of_strengths) {
  delta::Arrays<const float> in{state.typed_data(),  queries.typed_data(), keys.typed_data(),
                                values.typed_data(), decays.typed_data(),  strengths.typed_data()};
  delta::Arrays<float> of{of_state->typed_data(),  of_queries->typed_data(),
                          of_keys->typed_data(),   of_values->typed_data(),
                          of_decays->typed_data(), of_strengths->typed_data()};
  for (Result sums : {of_queries, of_keys, of_decays, of_strengths})
    std::fill_n(sums->typed_data(), sums->element_count(), 0.0f);
  for_each_delta_strip({pool, devices}, state, keys, [&](const delta::Strip& strip) {
    delta::backward(strip, in, of_last_state.typed_data(), of_outputs.typed_data(), of);
  });
  return ffi::Error::Success();
}

auto like_delta_rule() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<int32_t>("devices")
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>();
}

// What the other handlers' parameters begin with.
auto on_the_pool() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<int32_t>("devices")
      .Arg<AnyBuffer>()
      .Arg<Integers>();
}

auto like_flash_attention() {
  return on_the_pool().Arg<Integers>().Arg<AnyBuffer>().Arg<AnyBuffer>();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_matmul, matmul,
                              on_the_pool().Arg<AnyBuffer>().Ret<Float32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_quantized_matmul, quantized_matmul,
                              on_the_pool()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Ret<Float32s>()
                                  .Attr<ffi::Span<const float>>("codebook"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_paged_attention, paged_attention,
                              on_the_pool()
                                  .Arg<Integers>()
                                  .Arg<Integers>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Attr<float>("scale")
                                  .Attr<float>("softcap")
                                  .Attr<int32_t>("page_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxmodels_flash_attention, flash_attention,
    like_flash_attention().Ret<Float32s>().Ret<Float32s>().Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_flash_gradients, flash_gradients,
                              like_flash_attention()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Arg<AnyBuffer>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Attr<float>("softcap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_delta_rule, delta_rule,
                              like_delta_rule().Ret<Float32s>().Ret<Float32s>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmodels_delta_gradients, delta_gradients,
                              like_delta_rule()
                                  .Arg<Float32s>()
                                  .Arg<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>()
                                  .Ret<Float32s>());
#pragma GCC visibility pop
