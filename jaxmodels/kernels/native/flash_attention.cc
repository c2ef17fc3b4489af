// The tasks of flash attention and of its gradients. attention/native.py has the arrays' shapes.

#include "flash.h"
#include "handlers.h"

namespace {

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

auto like_flash_attention() {
  return on_the_pool()
      .Arg<AnyBuffer>()
      .Arg<Integers>()
      .Arg<Integers>()
      .Arg<AnyBuffer>()
      .Arg<AnyBuffer>();
}

}  // namespace

EXPORT_HANDLER(flash_attention,
               like_flash_attention().Ret<Float32s>().Ret<Float32s>().Attr<float>("softcap"));

EXPORT_HANDLER(flash_gradients, like_flash_attention()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Arg<AnyBuffer>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Attr<float>("softcap"));
