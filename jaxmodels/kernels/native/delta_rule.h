// The gated delta rule and its gradient, a token at a time.
//
// A state's columns never meet, so a strip of them goes through all the tokens while it stays in
// the first-level cache. For each token:
//
//     error = value - decay * key @ state
//     state = decay * state + outer(key, strength * error)
//     output = query @ state
#pragma once

#include <vector>

#include "tiles.h"

namespace delta {

constexpr int BLOCK = 16;  // tokens. The gradient keeps a state for each block, and redoes the rest

// One row of a strip of the state, or a token's values for those columns.
struct Row {
  Floats vectors[4] = {};

  static INLINE Row read(const float* from, int count) {
    Row row;
    for (int at = 0; at < count; at += LANES)
      row.vectors[at / LANES] = widen(from + at, count - at);
    return row;
  }

  INLINE void write(float* to, int count) const {
    for (int at = 0; at < count; at += LANES) store_some(to + at, vectors[at / LANES], count - at);
  }

  INLINE Row operator*(float factor) const {
    Row row;
    UNROLLED for (int v = 0; v < 4; v++) row.vectors[v] = vectors[v] * factor;
    return row;
  }

  INLINE Row operator+(const Row& other) const {
    Row row;
    UNROLLED for (int v = 0; v < 4; v++) row.vectors[v] = vectors[v] + other.vectors[v];
    return row;
  }

  // The dot product, before its lanes are summed.
  INLINE Floats products(const Row& other) const {
    Floats sum = {};
    UNROLLED for (int v = 0; v < 4; v++) sum += vectors[v] * other.vectors[v];
    return sum;
  }
};

struct Sizes {
  int64_t tokens, key_heads, group, key_dim, value_dim;
};

// The inputs, or their gradients. delta_rule/native.py has the shapes.
template <typename Float>
struct Arrays {
  Float *state, *queries, *keys, *values, *decays, *strengths;
};

// Where some columns of one value head's state, and that head's tokens, are in the arrays.
struct Strip {
  Sizes sizes;
  int64_t row, key_head, member, column;

  int columns() const { return std::min<int64_t>(COLUMNS, sizes.value_dim - column); }
  int64_t key(int64_t token) const { return head(token) * sizes.key_dim; }
  int64_t scalar(int64_t token) const { return head(token) * sizes.group + member; }
  int64_t value(int64_t token) const { return scalar(token) * sizes.value_dim + column; }
  int64_t head(int64_t token) const {
    return (row * sizes.tokens + token) * sizes.key_heads + key_head;
  }
  int64_t state(int i) const {
    int64_t value_head = (row * sizes.key_heads + key_head) * sizes.group + member;
    return (value_head * sizes.key_dim + i) * sizes.value_dim + column;
  }

  void read_state(const float* from, Row* to) const {
    for (int i = 0; i < sizes.key_dim; i++) to[i] = Row::read(from + state(i), columns());
  }
  void write_state(const Row* from, float* to) const {
    for (int i = 0; i < sizes.key_dim; i++) from[i].write(to + state(i), columns());
  }
};

INLINE Row weighted_sum(const float* weights, const Row* rows, int count) {
  Row even, odd;  // two sums, since each addition waits for the one before
  for (int i = 0; i + 1 < count; i += 2) {
    even = even + rows[i] * weights[i];
    odd = odd + rows[i + 1] * weights[i + 1];
  }
  return count % 2 ? even + odd + rows[count - 1] * weights[count - 1] : even + odd;
}

// Takes a state through one token, and returns the error. `after` may be `before`.
inline Row advance(const Strip& strip, const Arrays<const float>& in, int64_t token,
                   const Row* before, Row* after) {
  int key_dim = strip.sizes.key_dim;
  const float* key = in.keys + strip.key(token);
  float decay = in.decays[strip.scalar(token)];
  Row value = Row::read(in.values + strip.value(token), strip.columns());
  Row error = value + weighted_sum(key, before, key_dim) * -decay;
  Row correction = error * in.strengths[strip.scalar(token)];
  for (int i = 0; i < key_dim; i++) after[i] = before[i] * decay + correction * key[i];
  return error;
}

inline void forward(const Strip& strip, const Arrays<const float>& in, float* last_state,
                    float* outputs) {
  int key_dim = strip.sizes.key_dim;
  std::vector<Row> state(key_dim);
  strip.read_state(in.state, state.data());
  for (int64_t token = 0; token < strip.sizes.tokens; token++) {
    advance(strip, in, token, state.data(), state.data());
    Row output = weighted_sum(in.queries + strip.key(token), state.data(), key_dim);
    output.write(outputs + strip.value(token), strip.columns());
  }
  strip.write_state(state.data(), last_state);
}

// Takes `of_state` back through one token, and adds this strip's part of the token's gradients.
inline void retreat(const Strip& strip, const Arrays<const float>& in, const Arrays<float>& of,
                    int64_t token, const Row* before, const Row* after, const Row& error,
                    const Row& of_output, Row* of_state) {
  int key_dim = strip.sizes.key_dim;
  int64_t at_key = strip.key(token), at_scalar = strip.scalar(token);
  const float *query = in.queries + at_key, *key = in.keys + at_key;
  float decay = in.decays[at_scalar], strength = in.strengths[at_scalar];

  for (int i = 0; i < key_dim; i++) {
    of.queries[at_key + i] += sum_of(after[i].products(of_output));
    of_state[i] = of_state[i] + of_output * query[i];
  }
  Row of_correction = weighted_sum(key, of_state, key_dim);
  Row of_error = of_correction * strength;
  of.strengths[at_scalar] += sum_of(of_correction.products(error));
  of_error.write(of.values + strip.value(token), strip.columns());

  Row correction = error * strength, of_recalled = of_error * -decay;
  Floats of_decay = {};
  for (int i = 0; i < key_dim; i++) {
    Floats of_key = of_state[i].products(correction) + before[i].products(of_recalled);
    of.keys[at_key + i] += sum_of(of_key);
    Row of_decayed = of_state[i] + of_error * -key[i];
    of_decay += of_decayed.products(before[i]);
    of_state[i] = of_decayed * decay;
  }
  of.decays[at_scalar] += sum_of(of_decay);
}

// The strips of one key head add to the same gradients, so they must run one after another.
inline void backward(const Strip& strip, const Arrays<const float>& in, const float* of_last_state,
                     const float* of_outputs, const Arrays<float>& of) {
  int64_t tokens = strip.sizes.tokens, key_dim = strip.sizes.key_dim;
  int64_t blocks = ceil_div(tokens, BLOCK);
  Row* firsts = (Row*)zeroed_scratch<Row>((blocks + BLOCK + 3) * key_dim * COLUMNS);
  Row* states = firsts + (blocks + 1) * key_dim;  // before and after each token of a block
  Row* of_state = states + (BLOCK + 1) * key_dim;

  strip.read_state(in.state, states);
  for (int64_t token = 0; token < tokens; token++) {
    if (token % BLOCK == 0) std::copy_n(states, key_dim, firsts + token / BLOCK * key_dim);
    advance(strip, in, token, states, states);
  }

  strip.read_state(of_last_state, of_state);
  for (int64_t block = blocks - 1; block >= 0; block--) {
    int64_t first = block * BLOCK, count = std::min<int64_t>(BLOCK, tokens - first);
    Row errors[BLOCK];
    std::copy_n(firsts + block * key_dim, key_dim, states);
    for (int i = 0; i < count; i++)
      errors[i] = advance(strip, in, first + i, states + i * key_dim, states + (i + 1) * key_dim);
    for (int i = count - 1; i >= 0; i--) {
      Row of_output = Row::read(of_outputs + strip.value(first + i), strip.columns());
      retreat(strip, in, of, first + i, states + i * key_dim, states + (i + 1) * key_dim, errors[i],
              of_output, of_state);
    }
  }
  strip.write_state(of_state, of.state);
}

}  // namespace delta
