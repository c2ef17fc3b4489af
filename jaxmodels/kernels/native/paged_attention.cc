// The tasks of attention over pages. attention/native.py has the arrays' shapes.

#include "attention.h"
#include "handlers.h"

namespace {

constexpr int QUERY_TOKENS = 32;  // that one task attends for
constexpr int QUERY_HEADS = 32;   // likewise, since a latent has very many
constexpr int SEGMENT = 512;  // keys of one task in a decode step, which would have too few tasks

// The results and log-sum-exps of all queries, over some of their keys.
struct Partial {
  float *results, *log_sum_exps;
};

// Adds later keys' part to one query's total, each by its share of the softmax.
void merge(Partial total, Partial part, size_t query, int width) {
  float &own = total.log_sum_exps[query], other = part.log_sum_exps[query],
        top = std::max(own, other);
  float own_share = std::exp(own - top), other_share = std::exp(other - top);
  float both = own_share + other_share;
  for (size_t at = query * width; at < (query + 1) * width; at++)
    total.results[at] = (total.results[at] * own_share + part.results[at] * other_share) / both;
  own = top + std::log(both);
}

Pages pages_from(size_t slot, AnyBuffer numbers, AnyBuffer scales) {
  int head_dim = size(numbers, 1);
  auto of = [&](auto stored) {
    size_t bytes = head_dim * sizeof stored;
    const float* own_scales = scales.element_count() ? data<float>(scales) + slot : nullptr;
    return Pages{data<char>(numbers) + slot * bytes, own_scales, head_dim, bytes,
                 read_pages<decltype(stored)>};
  };
  if (numbers.element_type() == DataType::S8) return of(int8_t());
  if (numbers.element_type() == DataType::U16) return of(Bfloat16());
  return numbers.element_type() == DataType::F16 ? of(Float16()) : of(float());
}

// Some of one row's tokens, and some of the heads that share one KV head.
struct Task {
  int row, first_token, kv_head, first_head, segment;
};

// Queries that see nothing get zeros. Those that are wider than the keys score a latent.
ffi::Error paged_attention(ffi::ThreadPool pool, int32_t devices, AnyBuffer q, Integers ranges,
                           Integers table, Integers layer, AnyBuffer keys, AnyBuffer values,
                           AnyBuffer key_scales, AnyBuffer value_scales, AnyBuffer distance_bias,
                           Result y, Result log_sum_exp, float scale, float softcap,
                           int32_t page_size) {
  int rows = size(q, 5), seq = size(q, 4), kv_heads = size(q, 3), heads = size(q, 2),
      width = size(*y, 1);
  size_t count = log_sum_exp->element_count();
  int distances = distance_bias.element_count() / (kv_heads * heads);
  const Range* seen = (const Range*)ranges.typed_data();
  Scoring scoring{scale, softcap, size(q, 1) > size(keys, 1)};
  std::fill_n(y->typed_data(), y->element_count(), 0);
  std::fill_n(log_sum_exp->typed_data(), count, 0);

  auto segments_of = [&](int row) {
    return seq > 1 ? 1 : ceil_div(std::max(seen[row].last + 1 - seen[row].first, 0), SEGMENT);
  };
  std::vector<Task> tasks;
  int most_segments = 1;
  for (int row = rows - 1; row >= 0;
       row--) {  // a prompt's later tokens take longer, so they start first
    most_segments = std::max(most_segments, segments_of(row));
    for (int chunk = ceil_div(seq, QUERY_TOKENS) - 1; chunk >= 0; chunk--)
      for (int kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int head = 0; head < heads; head += QUERY_HEADS)
          for (int segment = 0; segment < segments_of(row); segment++)
            tasks.push_back({row, chunk * QUERY_TOKENS, kv_head, head, segment});
  }
  std::unique_ptr<float[]> later(new float[(most_segments - 1) * count * (width + 1)]);
  auto partial = [&](int segment) {
    if (segment == 0) return Partial{y->typed_data(), log_sum_exp->typed_data()};
    float* own = later.get() + (segment - 1) * count * (width + 1);
    return Partial{own, own + count * width};
  };

  auto queries_of = [&](const Task& task) {
    std::vector<Query> queries;
    Partial to = partial(task.segment);
    for (int at = task.first_token; at < std::min(seq, task.first_token + QUERY_TOKENS); at++) {
      Range sees = seen[task.row * seq + at];
      int slot = sees.last;
      if (seq == 1) {
        sees.first += task.segment * SEGMENT;
        sees.last = std::min(sees.last, sees.first + SEGMENT - 1);
      }
      if (sees.is_empty()) continue;
      for (int head = task.first_head; head < std::min(heads, task.first_head + QUERY_HEADS);
           head++) {
        size_t query = ((size_t)(task.row * seq + at) * kv_heads + task.kv_head) * heads + head;
        const float* bias = data<float>(distance_bias) + (task.kv_head * heads + head) * distances;
        queries.push_back({data<float>(q) + query * size(q, 1), sees, to.results + query * width,
                           to.log_sum_exps + query, distances ? bias : nullptr, slot,
                           distances - 1});
      }
    }
    return queries;
  };

  parallel_for({pool, devices}, tasks.size(), [&](int number) {
    const Task& task = tasks[number];
    std::vector<Query> queries = queries_of(task);
    if (queries.empty()) return;
    size_t first_slot = ((size_t)layer.typed_data()[0] * kv_heads + task.kv_head) * size(keys, 2);
    attend(queries, pages_from(first_slot, keys, key_scales),
           pages_from(first_slot, values, value_scales),
           table.typed_data() + task.row * size(table, 1), page_size, scoring);
  });

  for (int row = 0, row_queries = kv_heads * heads; row < rows; row++)
    for (int segment = 1; segment < segments_of(row); segment++)
      for (int query = row * row_queries; query < (row + 1) * row_queries; query++)
        merge(partial(0), partial(segment), query, width);
  return ffi::Error::Success();
}

}  // namespace

EXPORT_HANDLER(paged_attention, on_the_pool()
                                    .Arg<AnyBuffer>()
                                    .Arg<Integers>()
                                    .Arg<Integers>()
                                    .Arg<Integers>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Attr<float>("scale")
                                    .Attr<float>("softcap")
                                    .Attr<int32_t>("page_size"));
