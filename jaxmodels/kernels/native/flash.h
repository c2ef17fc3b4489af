// Causal attention within a row, and its gradients, without writing out the scores (Dao, 2023).
//
// A task has some queries, one in each lane, and goes through the keys that they see. For the
// gradients of keys and values, the two sides trade places. So no two tasks add to one sum.
#pragma once

#include <cmath>

#include "tiles.h"

struct Place {
  int32_t slot, document;  // both -1 for a key that is padding
};

struct Softmax {
  float top, inverse_total;
};

// What the backward pass knows of each query of one KV head.
struct Saved {
  const float* results;
  const Softmax* softmaxes;
  float* means;  // of its weights' gradients. Strips of queries write them for those of keys
};

// The queries or the keys of one KV head.
struct Side {
  const float *scored, *mixed;  // keys and values, or scaled queries and their results' gradients
  const Place* places;
  int count;
};

// A number for each of a task's tokens.
union Lanes {
  Floats parts[4];
  float at[COLUMNS];
};

// y[row] += the sum over k of x[row * row_step + k * step] * by[k].
inline void add_strided(const float* x, int rows, size_t row_step, int depth, size_t step,
                        const Lanes* by, Lanes* y) {
  auto entry = [=](int row, int k) { return x[row * row_step + k * step]; };
  add_product(entry, rows, depth, &by->parts, y->at, COLUMNS);
}

// One task: the tokens of its `own` side from `first` on, and those of the other that they meet.
class Strip {
 public:
  Strip(Side own, Side other, bool has_queries, int first, int head_dim, int window)
      : own(own), other(other), first(first), head_dim(head_dim) {
    count = std::min(COLUMNS, own.count - first);
    window = window ? window : INT32_MAX / 2;
    Place least{INT32_MAX, INT32_MAX}, most{-1, -1};
    for (int lane = 0; lane < COLUMNS; lane++) {
      auto [slot, document] = own.places[token(lane)];
      int low = has_queries ? slot - window + 1 : slot, part = lane / LANES, at = lane % LANES;
      lows[part][at] = low, highs[part][at] = low + window - 1, documents[part][at] = document;
      if (document < 0) continue;
      least = {std::min(least.slot, low), std::min(least.document, document)};
      most = {std::max(most.slot, low + window - 1), std::max(most.document, document)};
    }
    auto is_near = [&](Place place) {
      return place.slot >= least.slot && place.slot <= most.slot &&
             place.document >= least.document && place.document <= most.document;
    };
    for (begin = 0; begin < other.count && !is_near(other.places[begin]);) begin++;
    for (end = other.count; end > begin && !is_near(other.places[end - 1]);) end--;
  }

  int count, begin, end;

  // Spare lanes repeat the last token.
  int token(int lane) const { return first + std::min(lane, count - 1); }

  INLINE Ints meets(int index, int part) const {
    auto [slot, document] = other.places[index];
    return (lows[part] <= slot) & (highs[part] >= slot) & (documents[part] == document);
  }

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

  // The dot products of `channels` with each of `depth` vectors.
  void dots(const float* vectors, int start, int depth, const Lanes* channels, Lanes* y) const {
    std::fill_n(y, depth, Lanes{});
    add_strided(vectors + size_t(start) * head_dim, depth, head_dim, head_dim, 1, channels, y);
  }

  void add_weighted(const float* vectors, int start, int depth, const Lanes* weights,
                    Lanes* channels) const {
    add_strided(vectors + size_t(start) * head_dim, head_dim, 1, depth, head_dim, weights,
                channels);
  }

  const Side own, other;
  const int first, head_dim;

 private:
  Ints lows[4], highs[4], documents[4];
};

// For a strip of queries. One that sees nothing gives zeros.
inline void flash_forward(const Strip& strip, float softcap, float* results, Softmax* softmaxes) {
  int head_dim = strip.head_dim;
  Lanes* queries = (Lanes*)zeroed_scratch<Strip>(2 * head_dim * COLUMNS);
  Lanes *sums = queries + head_dim, scores[DEPTH], tops, totals = {};
  std::fill_n(tops.at, COLUMNS, -1e30f);
  strip.read(strip.own.scored, queries);
  for (int start = strip.begin; start < strip.end; start += DEPTH) {
    int depth = std::min(DEPTH, strip.end - start);
    strip.dots(strip.other.scored, start, depth, queries, scores);
    for (int part = 0; part < 4; part++) {
      Floats top = tops.parts[part], total = {};
      for (int i = 0; i < depth; i++) {
        Floats& score = scores[i].parts[part];
        score = strip.meets(start + i, part) ? capped(score, softcap) : Floats{} - INFINITY;
        top = score > top ? score : top;
      }
      for (int i = 0; i < depth; i++)
        total += scores[i].parts[part] = exponential(scores[i].parts[part] - top);
      Floats shrink = exponential(tops.parts[part] - top);
      tops.parts[part] = top, totals.parts[part] = totals.parts[part] * shrink + total;
      for (int i = 0; i < head_dim; i++) sums[i].parts[part] *= shrink;
    }
    strip.add_weighted(strip.other.mixed, start, depth, scores, sums);
  }
  for (int part = 0; part < 4; part++) {
    Floats& total = totals.parts[part];
    total = total == 0 ? total : 1 / total;
    for (int i = 0; i < head_dim; i++) sums[i].parts[part] *= total;
  }
  strip.write(sums, results);
  for (int lane = 0; lane < strip.count; lane++)
    softmaxes[strip.token(lane)] = {tops.at[lane], totals.at[lane]};
}

// The gradients of a strip of keys and their values or, without `of_values`, of one of queries.
inline void flash_backward(const Strip& strip, float softcap, Saved saved, float* of_scored,
                           float* of_values) {
  int head_dim = strip.head_dim;
  Lanes* scored = (Lanes*)zeroed_scratch<Strip>(4 * head_dim * COLUMNS);
  Lanes *mixed = scored + head_dim, *sums = mixed + head_dim, *value_sums = sums + head_dim;
  Lanes weights[DEPTH], gradients[DEPTH], tops, inverses, means = {};
  strip.read(strip.own.scored, scored), strip.read(strip.own.mixed, mixed);
  if (!of_values) {
    Lanes* results = value_sums;  // which are spare
    strip.read(saved.results, results);
    for (int i = 0; i < head_dim; i++)
      for (int part = 0; part < 4; part++)
        means.parts[part] += results[i].parts[part] * mixed[i].parts[part];
    for (int lane = 0; lane < COLUMNS; lane++) {
      auto [top, inverse] = saved.softmaxes[strip.token(lane)];
      tops.at[lane] = top, inverses.at[lane] = inverse;
      saved.means[strip.token(lane)] = means.at[lane];
    }
  }
  for (int start = strip.begin; start < strip.end; start += DEPTH) {
    int depth = std::min(DEPTH, strip.end - start);
    strip.dots(strip.other.scored, start, depth, scored, weights);
    strip.dots(strip.other.mixed, start, depth, mixed, gradients);
    for (int i = 0, at = start; i < depth; i++, at++) {
      for (int part = 0; part < 4; part++) {
        Floats top = of_values ? Floats{} + saved.softmaxes[at].top : tops.parts[part];
        Floats inverse =
            of_values ? Floats{} + saved.softmaxes[at].inverse_total : inverses.parts[part];
        Floats mean = of_values ? Floats{} + saved.means[at] : means.parts[part];
        Floats &weight = weights[i].parts[part], &gradient = gradients[i].parts[part];
        Floats score = capped(weight, softcap);
        weight = strip.meets(at, part) ? exponential(score - top) * inverse : Floats{};
        gradient = weight * (gradient - mean);
        if (softcap) gradient *= 1 - score * score * (1 / (softcap * softcap));
      }
    }
    strip.add_weighted(strip.other.scored, start, depth, gradients, sums);
    if (of_values) strip.add_weighted(strip.other.mixed, start, depth, weights, value_sums);
  }
  strip.write(sums, of_scored);
  if (of_values) strip.write(value_sums, of_values);
}
