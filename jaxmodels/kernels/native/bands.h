// Cutting a product into tasks, each of which has some rows and a band of one matrix's outputs.
#pragma once

#include "handlers.h"
#include "tiles.h"

constexpr int SMALLEST_TASK = 1 << 16;  // in multiplications
constexpr int TASK_ROWS = 128;          // the most in a task

// How many of a row's inputs one element holds.
template <typename Input>
constexpr int INPUTS_IN = 1;

// The rows that share a matrix: all of them, or those that chose one expert.
template <typename Input>
struct Rows {
  int64_t matrix;
  std::vector<const Input*> x;
  std::vector<float*> y;
};

// The number of the matrix that all rows take, as in a layer of a scan, or -1 if there is none.
inline int shared_matrix(Integers numbers, int matrices) {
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
    if (group_of[number] < 0 || groups[group_of[number]].x.size() == TASK_ROWS) {
      group_of[number] = groups.size();
      groups.push_back({number, {}, {}});
    }
    groups[group_of[number]].x.push_back(x + row * inputs / INPUTS_IN<Input>);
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
