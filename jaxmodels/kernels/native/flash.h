// Attention without a cache, and its gradients, without writing out the scores (Dao, 2023).
//
// A task has a strip of queries, one in each lane, and goes through the keys that they see. For the
// gradients of keys and values, the two sides trade places. So no two tasks add to one sum.
//
// Every token has a `Range`: a query that of the slots it sees, and a key just its slot. A query
// and a key meet where those overlap, which is the same test from either side.
#pragma once

#include <cmath>

#include "attention.h"
#include "tiles.h"

struct Softmax {
  float top, inverse_total;
};

// What the backward pass knows of each query of one KV head.
struct Saved {
  const float* results;
  const Softmax* softmaxes;
  const float* log_sum_exp_gradients;  // or null, for zeros
  // A score's gradient is its weight times how far the weight's gradient is above this. Strips of
  // queries write it, and strips of keys read it.
  float* baselines;
};

// The queries or the keys of one KV head.
struct Side {
  const float* scored;  // the keys, or the scaled queries
  const float* mixed;   // the values, or the gradients of the queries' results
  const Range* ranges;  // a key that is padding has -1 and -1
  int count;
};

// A number for each of a strip's tokens.
union Lanes {
  Floats vectors[4];
  float at[COLUMNS];
};

// y[row] += the sum over k of x[row * row_step + k * step] * by[k].
inline void add_strided(const float* x, int rows, size_t row_step, int depth, size_t step,
                        const Lanes* by, Lanes* y) {
  auto entry = [=](int row, int k) { return x[row * row_step + k * step]; };
  add_product(entry, rows, depth, &by->vectors, y->at, COLUMNS);
}

// One task: the tokens of one `side` from `first` on, and those of the `other` that they meet.
class Strip {
 public:
  Strip(Side side, Side other, int first, int head_dim)
      : side(side), other(other), first(first), head_dim(head_dim) {
    count = std::min(COLUMNS, side.count - first);
    Range reach{INT32_MAX, -1};  // of all the strip's tokens together
    for (int lane = 0; lane < COLUMNS; lane++) {
      Range range = side.ranges[token(lane)];
      firsts[lane / LANES][lane % LANES] = range.first;
      lasts[lane / LANES][lane % LANES] = range.last;
      if (range.last < 0) continue;
      reach = {std::min(reach.first, range.first), std::max(reach.last, range.last)};
    }
    auto is_near = [&](Range range) {
      return range.last >= reach.first && range.first <= reach.last;
    };
    begin = 0;
    while (begin < other.count && !is_near(other.ranges[begin])) begin++;
    end = other.count;
    while (end > begin && !is_near(other.ranges[end - 1])) end--;
  }

  // Spare lanes repeat the last token.
  int token(int lane) const { return first + std::min(lane, count - 1); }

  // Which lanes of one of the strip's four vectors meet the other side's token `index`.
  INLINE Ints meets(int index, int vector) const {
    Range range = other.ranges[index];
    return (firsts[vector] <= range.last) & (lasts[vector] >= range.first);
  }

  // From (tokens, head_dim) to a `Lanes` for each channel.
  void read(const float* from, Lanes* channels) const {
    for (int lane = 0; lane < COLUMNS; lane++)
      for (int i = 0; i < head_dim; i++)
        channels[i].at[lane] = from[size_t(token(lane)) * head_dim + i];
  }

  void write(const Lanes* channels, float* to) const {
    for (int lane = 0; lane < count; lane++)
      for (int i = 0; i < head_dim; i++)
        to[size_t(first + lane) * head_dim + i] = channels[i].at[lane];
  }

  // The dot products of `channels` with each of `depth` of the other side's `tokens`.
  void dots(const float* tokens, int start, int depth, const Lanes* channels, Lanes* y) const {
    std::fill_n(y, depth, Lanes{});
    add_strided(tokens + size_t(start) * head_dim, depth, head_dim, head_dim, 1, channels, y);
  }

  // Adds `depth` of the other side's `tokens` to `channels`, by their `weights`.
  void add_weighted(const float* tokens, int start, int depth, const Lanes* weights,
                    Lanes* channels) const {
    add_strided(tokens + size_t(start) * head_dim, head_dim, 1, depth, head_dim, weights, channels);
  }

  const Side side, other;
  const int first, head_dim;
  int count;
  int begin, end;  // the other side's tokens outside these meet none of the strip's

 private:
  Ints firsts[4], lasts[4];
};

// For a strip of queries. One that sees nothing gives zeros.
inline void flash_forward(const Strip& strip, float softcap, float* results, Softmax* softmaxes) {
  int head_dim = strip.head_dim;
  Lanes* queries = (Lanes*)zeroed_scratch<Strip>(2 * head_dim * COLUMNS);
  Lanes* sums = queries + head_dim;
  Lanes scores[DEPTH], tops, totals = {};
  std::fill_n(tops.at, COLUMNS, -1e30f);
  strip.read(strip.side.scored, queries);

  for (int start = strip.begin; start < strip.end; start += DEPTH) {
    int depth = std::min(DEPTH, strip.end - start);
    strip.dots(strip.other.scored, start, depth, queries, scores);
    for (int v = 0; v < 4; v++) {
      Floats top = tops.vectors[v];
      for (int i = 0; i < depth; i++) {
        Floats& score = scores[i].vectors[v];
        score = strip.meets(start + i, v) ? capped(score, softcap) : Floats{} - INFINITY;
        top = score > top ? score : top;
      }
      Floats total = {};
      for (int i = 0; i < depth; i++) {
        Floats& weight = scores[i].vectors[v];
        weight = exponential(weight - top);
        total += weight;
      }
      Floats shrink = exponential(tops.vectors[v] - top);
      tops.vectors[v] = top;
      totals.vectors[v] = totals.vectors[v] * shrink + total;
      for (int i = 0; i < head_dim; i++) sums[i].vectors[v] *= shrink;
    }
    strip.add_weighted(strip.other.mixed, start, depth, scores, sums);
  }

  Lanes inverse_totals;
  for (int v = 0; v < 4; v++) {
    Floats total = totals.vectors[v];
    inverse_totals.vectors[v] = total == 0 ? total : 1 / total;
    for (int i = 0; i < head_dim; i++) sums[i].vectors[v] *= inverse_totals.vectors[v];
  }
  strip.write(sums, results);
  for (int lane = 0; lane < strip.count; lane++)
    softmaxes[strip.token(lane)] = {tops.at[lane], inverse_totals.at[lane]};
}

// Turns a product of queries and keys into its `weight`, and that weight's `gradient` into the
// product's.
INLINE void pull_back(Floats& weight, Floats& gradient, Ints meets, Floats top,
                      Floats inverse_total, Floats baseline, float softcap) {
  Floats score = capped(weight, softcap);
  weight = meets ? exponential(score - top) * inverse_total : Floats{};
  gradient = weight * (gradient - baseline);
  if (softcap) gradient *= 1 - score * score * (1 / (softcap * softcap));
}

// For a strip of queries. All of these must have run before any strip of keys does.
inline void query_gradients(const Strip& strip, float softcap, Saved saved, float* of_queries) {
  int head_dim = strip.head_dim;
  Lanes* queries = (Lanes*)zeroed_scratch<Strip>(4 * head_dim * COLUMNS);
  Lanes *results = queries + head_dim, *of_results = results + head_dim;
  Lanes* sums = of_results + head_dim;
  strip.read(strip.side.scored, queries);
  strip.read(strip.side.mixed, of_results);
  strip.read(saved.results, results);

  Lanes tops, inverse_totals, baselines = {};
  for (int i = 0; i < head_dim; i++)
    for (int v = 0; v < 4; v++)
      baselines.vectors[v] += results[i].vectors[v] * of_results[i].vectors[v];
  for (int lane = 0; lane < COLUMNS; lane++) {
    int query = strip.token(lane);
    tops.at[lane] = saved.softmaxes[query].top;
    inverse_totals.at[lane] = saved.softmaxes[query].inverse_total;
    // The derivative of the log-sum-exp by a score is that score's weight.
    if (saved.log_sum_exp_gradients) baselines.at[lane] -= saved.log_sum_exp_gradients[query];
    saved.baselines[query] = baselines.at[lane];
  }

  Lanes weights[DEPTH], gradients[DEPTH];
  for (int start = strip.begin; start < strip.end; start += DEPTH) {
    int depth = std::min(DEPTH, strip.end - start);
    strip.dots(strip.other.scored, start, depth, queries, weights);
    strip.dots(strip.other.mixed, start, depth, of_results, gradients);
    for (int i = 0; i < depth; i++)
      for (int v = 0; v < 4; v++)
        pull_back(weights[i].vectors[v], gradients[i].vectors[v], strip.meets(start + i, v),
                  tops.vectors[v], inverse_totals.vectors[v], baselines.vectors[v], softcap);
    strip.add_weighted(strip.other.scored, start, depth, gradients, sums);
  }
  strip.write(sums, of_queries);
}

// For a strip of keys.
inline void key_gradients(const Strip& strip, float softcap, Saved saved, float* of_keys,
                          float* of_values) {
  int head_dim = strip.head_dim;
  Lanes* keys = (Lanes*)zeroed_scratch<Strip>(4 * head_dim * COLUMNS);
  Lanes *values = keys + head_dim, *key_sums = values + head_dim, *value_sums = key_sums + head_dim;
  strip.read(strip.side.scored, keys);
  strip.read(strip.side.mixed, values);

  Lanes weights[DEPTH], gradients[DEPTH];
  for (int start = strip.begin; start < strip.end; start += DEPTH) {
    int depth = std::min(DEPTH, strip.end - start);
    strip.dots(strip.other.scored, start, depth, keys, weights);
    strip.dots(strip.other.mixed, start, depth, values, gradients);
    for (int i = 0, query = start; i < depth; i++, query++) {
      Floats top = Floats{} + saved.softmaxes[query].top;
      Floats inverse_total = Floats{} + saved.softmaxes[query].inverse_total;
      Floats baseline = Floats{} + saved.baselines[query];
      for (int v = 0; v < 4; v++)
        pull_back(weights[i].vectors[v], gradients[i].vectors[v], strip.meets(query, v), top,
                  inverse_total, baseline, softcap);
    }
    strip.add_weighted(strip.other.scored, start, depth, gradients, key_sums);
    strip.add_weighted(strip.other.mixed, start, depth, weights, value_sums);
  }
  strip.write(key_sums, of_keys);
  strip.write(value_sums, of_values);
}
