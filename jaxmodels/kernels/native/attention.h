// Attention of some queries over one KV head's pages, a block of keys at a time.
#pragma once

#include <cmath>

#include "tiles.h"

struct Scoring {
  float scale;
  float softcap;   // 0 for none
  bool is_latent;  // whether a query goes on past the keys' channels, to score the values too
};

// The slots that a query sees. One that sees nothing has `last` below `first`.
struct Range {
  int32_t first, last;

  bool is_empty() const { return last < first; }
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

// One head of one token.
struct Query {
  const float* channels;
  Range sees;
  float *result, *log_sum_exp;
  float top = -1e30f, total = 0;  // of the online softmax
};

// Turns a query's scores for the keys from `start` on into weights. Returns what the older weights
// shrink by.
inline float weigh(Query& query, const Scoring& scoring, int start,
                   Floats (&scores)[DEPTH / LANES]) {
  Ints slots;
  for (int lane = 0; lane < LANES; lane++) slots[lane] = start + lane;
  Floats tops = Floats{} + query.top;
  for (Floats& score : scores) {
    Ints is_seen = (slots >= query.sees.first) & (slots <= query.sees.last);
    score = is_seen ? capped(score * scoring.scale, scoring.softcap) : Floats{} - INFINITY;
    tops = score > tops ? score : tops;
    slots += LANES;
  }

  float top = largest(tops);
  Floats totals = {};
  for (Floats& score : scores) {
    score = exponential(score - top);
    totals += score;
  }
  float shrink = top == query.top ? 1 : std::exp(query.top - top);
  query.top = top;
  query.total = query.total * shrink + sum_of(totals);
  return shrink;
}

// Writes each query's result and log-sum-exp. Every query must see some key.
template <typename Stored>
void attend(std::vector<Query>& queries, const Pages<Stored>& keys, const Pages<Stored>& values,
            const Scoring& scoring) {
  int count = queries.size();
  int key_vectors = ceil_div(keys.head_dim, LANES);
  int latent_vectors = scoring.is_latent ? ceil_div(values.head_dim, LANES) : 0;
  int width = ceil_div(values.head_dim, COLUMNS) * COLUMNS;  // of a query's sums
  int block_size = DEPTH * std::max(key_vectors, latent_vectors) * LANES;
  float* sums = zeroed_scratch<Query>(count * (width + DEPTH) + block_size);
  auto* scores = (Floats(*)[DEPTH / LANES])(sums + count * width);
  Floats* key_block = (Floats*)(scores + count);

  std::vector<const float*> weights(count);
  int begin = INT32_MAX, end = 0;
  for (int i = 0; i < count; i++) {
    weights[i] = (float*)scores[i];
    begin = std::min(begin, queries[i].sees.first);
    end = std::max(end, queries[i].sees.last + 1);
  }

  // The products of a block of `pages` with each query's channels from `first` on.
  auto score = [&](const Pages<Stored>& pages, int start, int depth, int first, auto adds) {
    int vectors = ceil_div(pages.head_dim, LANES);
    pages.read(start, depth, 0, vectors, key_block);
    in_tiles(count, [&](auto size, int query) {
      const float* channels[size];
      for (int i = 0; i < size; i++) channels[i] = queries[query + i].channels + first;
      for (int key = 0; key < depth; key += 4) {
        const float* four_keys[4];
        for (int i = 0; i < 4; i++) four_keys[i] = (float*)(key_block + (key + i) * vectors);
        Prefetcher nothing{(uintptr_t)key_block, 0};
        FourFloats products[size];
        dot_tile<size>(channels, four_keys, pages.head_dim, nothing, products);
        for (int i = 0; i < size; i++) {
          float* four_scores = (float*)scores[query + i] + key;
          if constexpr (decltype(adds)::value)
            for (int at = 0; at < 4; at++) products[i][at] += four_scores[at];
          store(four_scores, products[i]);
        }
      }
    });
  };

  keys.prefetch(begin, std::min(begin + DEPTH, end));
  for (int start = begin; start < end; start += DEPTH) {
    int depth = std::min(DEPTH, end - start);
    values.prefetch(start, start + depth);
    score(keys, start, depth, 0, std::false_type());
    if (scoring.is_latent) score(values, start, depth, keys.head_dim, std::true_type());
    keys.prefetch(start + depth, std::min(start + depth + DEPTH, end));
    for (int i = 0; i < count; i++) {
      float shrink = weigh(queries[i], scoring, start, scores[i]);
      for (int at = 0; at < width; at += LANES) *(Floats*)(sums + i * width + at) *= shrink;
    }
    for (int channel = 0; channel < values.head_dim; channel += COLUMNS) {
      Panel panel;
      values.read(start, depth, channel, 4, panel.at[0]);
      add_panel(weights.data(), count, 0, depth, panel, sums + channel, width);
    }
  }

  for (int i = 0; i < count; i++) {
    const Query& query = queries[i];
    for (int at = 0; at < values.head_dim; at++)
      query.result[at] = sums[i * width + at] / query.total;
    *query.log_sum_exp = query.top + std::log(query.total);
  }
}
