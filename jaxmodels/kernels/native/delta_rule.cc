// The tasks of the delta rule and of its gradients. delta_rule/native.py has the arrays' shapes.

#include "delta_rule.h"

#include "handlers.h"

namespace {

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
  return on_the_pool()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>()
      .Arg<Float32s>();
}

}  // namespace

EXPORT_HANDLER(delta_rule, like_delta_rule().Ret<Float32s>().Ret<Float32s>());

EXPORT_HANDLER(delta_gradients, like_delta_rule()
                                    .Arg<Float32s>()
                                    .Arg<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>()
                                    .Ret<Float32s>());
