// Attention of some queries over one KV head's pages, a block of keys at a time.
#pragma once

#include <cmath>
#include <utility>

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

// Where in the pool each token of a block is, for one row.
struct Slots {
  int32_t at[DEPTH];
  int count;

  Slots(const int32_t* table, int page_size, int start, int end)
      : count(std::clamp(end - start, 0, DEPTH)) {
    for (int i = 0, page = start / page_size, place = start % page_size; i < count;
         page++, place = 0) {
      for (int first = table[page] * page_size; place < page_size && i < count; place++)
        at[i++] = first + place;
    }
  }
};

// One head's keys or values.
struct Pages {
  const char* pool;
  const float* scales;  // or null
  int head_dim;
  size_t token_bytes;
  // Widens a panel's width of channels from `channel` on, into rows that are `stride` apart.
  void (*read)(Pages pages, const Slots& slots, int channel, Floats* to, int stride);

  INLINE void prefetch(const Slots& slots, int first, int count) const {
    for (int i = first; i < std::min(first + count, slots.count); i++) {
      uintptr_t token = (uintptr_t)pool + slots.at[i] * token_bytes;
      for (size_t at = 0; at < token_bytes; at += 64) ask_for(token + at);
    }
  }
};

template <typename Stored>
void read_pages(Pages pages, const Slots& slots, int channel, Floats* to, int stride) {
  int left = pages.head_dim - channel;
  for (int token = 0, count = slots.count; token < count; token++, to += stride) {
    const Stored* from =
        (const Stored*)(pages.pool + slots.at[token] * pages.token_bytes) + channel;
    float scale = pages.scales ? pages.scales[slots.at[token]] : 1;
    if (left >= COLUMNS) {
      UNROLLED for (int i = 0; i < 4; i++) to[i] = widen(from + i * LANES) * scale;
    } else {
      for (int i = 0; i < 4; i++) to[i] = widen(from + i * LANES, left - i * LANES) * scale;
    }
  }
}

// One head of one token.
struct Query {
  const float* channels;
  Range sees;
  float *result, *log_sum_exp;
  const float* bias;  // or null. For each distance back from `slot`, up to `farthest`
  int slot, farthest;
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
    score = capped(score * scoring.scale, scoring.softcap);
    for (int lane = 0; query.bias && lane < LANES; lane++)
      score[lane] += query.bias[std::clamp(query.slot - slots[lane], 0, query.farthest)];
    Ints is_seen = (slots >= query.sees.first) & (slots <= query.sees.last);
    score = is_seen ? score : Floats{} - INFINITY;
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

using Scores = Floats[DEPTH / LANES];  // one query's, for a block of keys

// Adds the products of a widened `block` with each query's channels from `first` on.
// It calls `meanwhile(key)` once for each fourth key.
template <typename Meanwhile>
void add_scores(const std::vector<Query>& queries, int first, int channels, const Floats* block,
                int stride, int depth, Scores* scores, Meanwhile meanwhile) {
  for (int query = 0, count = queries.size(); query < count; query += TILE_ROWS) {
    int size = std::min(TILE_ROWS, count - query);
    const float* own[TILE_ROWS];
    for (int i = 0; i < size; i++) own[i] = queries[query + i].channels + first;
    for (int key = 0; key < depth; key += 4) {
      if (query == 0) meanwhile(key);
      const float* four_keys[4];
      UNROLLED for (int i = 0; i < 4; i++) four_keys[i] = (float*)(block + (key + i) * stride);
      Prefetcher nothing{(uintptr_t)block, 0};
      FourFloats products[TILE_ROWS];
      dot_products(own, size, four_keys, channels, nothing, products);
      for (int i = 0; i < size; i++) ((FourFloats*)scores[query + i])[key / 4] += products[i];
    }
  }
}

// Writes each query's result and log-sum-exp. Every query must see some key.
inline void attend(std::vector<Query>& queries, const Pages& keys, const Pages& values,
                   const int32_t* table, int page_size, const Scoring& scoring) {
  int count = queries.size();
  int width = ceil_div(values.head_dim, COLUMNS) * COLUMNS;  // of a query's sums
  int key_width =
      std::max(ceil_div(keys.head_dim, COLUMNS) * COLUMNS, scoring.is_latent ? width : 0);
  float* sums = zeroed_scratch<Query>(count * (width + DEPTH) + DEPTH * key_width);
  Scores* scores = (Scores*)(sums + count * width);
  Floats* key_block = (Floats*)(scores + count);

  std::vector<const float*> weights(count);
  int begin = INT32_MAX, end = 0;
  for (int i = 0; i < count; i++) {
    weights[i] = (float*)scores[i];
    begin = std::min(begin, queries[i].sees.first);
    end = std::max(end, queries[i].sees.last + 1);
  }

  Slots next(table, page_size, begin, end);
  keys.prefetch(next, 0, DEPTH);
  for (int start = begin; start < end; start += DEPTH) {
    Slots slots = std::exchange(next, Slots(table, page_size, start + DEPTH, end));
    // Memory is asked a little at a time, so that it works while the scores are computed.
    auto prefetch = [&](int key) ALWAYS_INLINE {
      values.prefetch(slots, key, 4);
      keys.prefetch(next, key, 4);
    };
    memset(scores, 0, count * sizeof(Scores));
    for (int side = 0; side <= scoring.is_latent; side++) {
      const Pages& scored = side ? values : keys;
      for (int channel = 0; channel < scored.head_dim; channel += COLUMNS)
        scored.read(scored, slots, channel, key_block + channel / LANES, key_width / LANES);
      add_scores(queries, side * keys.head_dim, scored.head_dim, key_block, key_width / LANES,
                 slots.count, scores, prefetch);
    }
    for (int i = 0; i < count; i++) {
      float shrink = weigh(queries[i], scoring, start, scores[i]);
      for (int at = 0; at < width; at += LANES) *(Floats*)(sums + i * width + at) *= shrink;
    }
    for (int channel = 0; channel < values.head_dim; channel += COLUMNS) {
      Panel panel;
      values.read(values, slots, channel, panel.at[0], 4);
      add_panel(weights.data(), count, 0, slots.count, panel, sums + channel, width);
    }
  }

  for (int i = 0; i < count; i++) {
    const Query& query = queries[i];
    for (int at = 0; at < values.head_dim; at++)
      query.result[at] = sums[i * width + at] / query.total;
    *query.log_sum_exp = query.top + std::log(query.total);
  }
}
