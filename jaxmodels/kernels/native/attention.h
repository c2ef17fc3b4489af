// Causal attention of some queries over one KV head's pages, a block of keys at a time.
#pragma once

#include <cmath>

#include "tiles.h"

struct Scoring {
  float scale, softcap;  // 0 for none
  int window;            // likewise
};

// One head's keys or values, as one row's table orders them.
template <typename Stored>
struct Pages {
  const Stored* pool;
  const float* scales;  // or null
  const int32_t* table;
  int page_size, head_dim;

  void prefetch(int token, int end) const {
    for (int count; token < end; token += count) {
      count = std::min(page_size - token % page_size, end - token);
      size_t slot = (size_t)table[token / page_size] * page_size + token % page_size;
      for (size_t at = 0; at < count * head_dim * sizeof(Stored); at += 64)
        ask_for((uintptr_t)(pool + slot * head_dim) + at);
    }
  }

  // Widens `count` tokens' channels from `channel` on, into rows of `vectors` registers.
  void read(int token, int count, int channel, int vectors, Floats* to) const {
    for (int page = token / page_size, at = token % page_size; count > 0; page++, at = 0) {
      for (; at < page_size && count > 0; at++, count--) {
        size_t slot = (size_t)table[page] * page_size + at;
        const Stored* from = pool + slot * head_dim + channel;
        float scale = scales ? scales[slot] : 1;
        for (int i = 0; i < vectors; i++)
          *to++ = widen(from + i * LANES, head_dim - channel - i * LANES) * scale;
      }
    }
  }
};

struct Query {
  const float* channels;
  int position;
  float* result;
  float top = -1e30f, total = 0;  // of the online softmax
};

// Turns a query's scores for the keys from `start` on into weights. Returns what the older ones
// shrink by.
inline float weigh(Query& query, const Scoring& scoring, int start,
                   Floats (&scores)[DEPTH / LANES]) {
  Ints keys;
  for (int lane = 0; lane < LANES; lane++) keys[lane] = start + lane;
  int oldest = scoring.window ? query.position - scoring.window + 1 : 0;
  Floats tops = Floats{} + query.top, totals = {};
  for (Floats& own : scores) {
    own = capped(own * scoring.scale, scoring.softcap);
    own = (keys >= oldest) & (keys <= query.position) ? own : Floats{} - INFINITY;
    tops = own > tops ? own : tops;
    keys += LANES;
  }
  float top = largest(tops);
  for (Floats& own : scores) totals += own = exponential(own - top);
  float shrink = top == query.top ? 1 : std::exp(query.top - top);
  query.top = top, query.total = query.total * shrink + sum_of(totals);
  return shrink;
}

// `queries` are in the order of their positions.
template <typename Stored>
void attend(std::vector<Query>& queries, const Pages<Stored>& keys, const Pages<Stored>& values,
            const Scoring& scoring) {
  int count = queries.size(), head_dim = keys.head_dim, vectors = ceil_div(head_dim, LANES);
  int width = ceil_div(head_dim, COLUMNS) * COLUMNS;
  float* sums = zeroed_scratch<Query>(count * (width + DEPTH) + DEPTH * width);
  auto* scores = (Floats(*)[DEPTH / LANES])(sums + count * width);
  Floats* block = (Floats*)(scores + count);
  std::vector<const float*> channels(count), weights(count);
  for (int i = 0; i < count; i++) channels[i] = queries[i].channels, weights[i] = (float*)scores[i];

  int first = scoring.window ? std::max(queries.front().position - scoring.window + 1, 0) : 0;
  for (int start = first, end = queries.back().position + 1; start < end; start += DEPTH) {
    int depth = std::min(DEPTH, end - start);
    if (start == first) keys.prefetch(start, start + depth);
    values.prefetch(start, start + depth);
    keys.read(start, depth, 0, vectors, block);
    in_tiles(count, [&](auto size, int query) {
      for (int key = 0; key < depth; key += 4) {
        const float* four[4];
        for (int i = 0; i < 4; i++) four[i] = (float*)(block + (key + i) * vectors);
        Prefetcher nothing{(uintptr_t)block, 0};
        FourFloats found[size];
        dot_tile<size>(&channels[query], four, head_dim, nothing, found);
        for (int i = 0; i < size; i++) store((float*)scores[query + i] + key, found[i]);
      }
    });
    keys.prefetch(start + depth, std::min(start + depth + DEPTH, end));
    for (int i = 0; i < count; i++) {
      float shrink = weigh(queries[i], scoring, start, scores[i]);
      for (int at = 0; at < width; at += LANES) *(Floats*)(sums + i * width + at) *= shrink;
    }
    for (int channel = 0; channel < head_dim; channel += COLUMNS) {
      Panel panel;
      values.read(start, depth, channel, 4, panel.at[0]);
      add_panel(weights.data(), count, 0, depth, panel, sums + channel, width);
    }
  }
  for (int i = 0; i < count; i++)
    for (int at = 0; at < head_dim; at++)
      queries[i].result[at] = sums[i * width + at] / queries[i].total;
}
