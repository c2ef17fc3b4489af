// Rows that are rounded to 8 bits, times integer codes. No code is ever widened to a float.
// products.py has the arrays' shapes.

#include "integers.h"
#include "quantized.h"

constexpr int BYTE_TILE_ROWS = LANES == 8 ? 2 : 4;   // AVX2 has half as many registers
constexpr int LONE_ROW_WORDS = LANES == 16 ? 2 : 4;  // see `add_band`

// Neighbouring inputs of one row, which share a scale.
struct Block {
  static constexpr int SIZE = 32, WORDS = SIZE / 4;
  static_assert(8 * 127 * SIZE <= INT16_MAX, "Without VNNI, sums of 4-bit codes have 16 bits");
  int8_t levels[SIZE];
  float scale;
  int32_t level_sum;

  INLINE int32_t word(int number) const { return load<int32_t>(levels + 4 * number); }
};

template <>
constexpr int INPUTS_IN<Block> = Block::SIZE;

// For weights of which `PER_BYTE` share a byte.
template <int PER_BYTE>
INLINE void round_block(const float* x, Block& block) {
  Floats sizes = Floats{} + 1e-30f, level_sums = {}, nans = {};
  UNROLLED for (int at = 0; at < Block::SIZE; at += LANES) {
    Floats inputs = widen(x + at), own_sizes = inputs < 0 ? -inputs : inputs;
    sizes = own_sizes > sizes ? own_sizes : sizes;
    nans += inputs * 0;  // so that an input which isn't finite spoils the result
  }
  float size = largest(sizes);
  UNROLLED for (int at = 0; at < Block::SIZE; at += LANES) {
    Floats shifted = widen(x + at) * (127 / size) + 0x1.8p23f;  // its low bits are the level
    Ints levels = (Ints)shifted << 24 >> 24;
    store_bytes(block.levels + at, levels);
    level_sums += to_floats(levels);
  }
  for (int at = 0; PER_BYTE == 2 && at < Block::SIZE; at += 16) order_by_halves(block.levels + at);
  block.scale = size / 127 + sum_of(nans);
  block.level_sum = sum_of(level_sums);
}

// The codes of `WORDS` words of inputs for a panel's outputs. Reading them asks for the next.
template <int BITS, int WORDS>
struct StoredCodes {
  static constexpr int PER_BYTE = 8 / BITS, ROWS = 4 * WORDS / PER_BYTE;
  const int8_t* codes;
  size_t stride;
  BandPrefetcher prefetch;

  // For a matrix's last `count` outputs, which don't fill a panel.
  void pad(int count) {
    int8_t* copy = (int8_t*)zeroed_scratch<StoredCodes>(ROWS * COLUMNS / sizeof(float));
    for (int row = 0; row < ROWS; row++) memcpy(copy + row * COLUMNS, codes + row * stride, count);
    codes = copy;
    stride = COLUMNS;
  }

  // Calls `use(word, codes)` for each four inputs, with their codes as `ByteProduct` takes them.
  template <typename Use>
  INLINE void for_each_word(Use use) {
    ROLLED for (int word = 0; word < WORDS; word += PER_BYTE) {
      Bytes rows[4], fours[4];
      UNROLLED for (int i = 0; i < 4; i++, codes += stride) rows[i] = load<Bytes>(codes);
      UNROLLED for (int i = 0; i < 4; i++) prefetch();
      interleave(rows, fours);
      UNROLLED for (int half = 0; half < PER_BYTE; half++) {
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = ByteProduct<BITS>::codes(fours[i], half);
        use(word + half, rows);
      }
    }
  }
};

// A block's codes after that work, which is then done once for all the rows.
struct UnpackedCodes {
  Bytes words[Block::WORDS][4];

  template <typename Use>
  INLINE void for_each_word(Use use) const {
    ROLLED for (int word = 0; word < Block::WORDS; word++) use(word, words[word]);
  }
};

// A group's scales and zeros for a panel's outputs, in the order that `interleave` leaves.
struct GroupPanel {
  Floats scales[4], zeros[4];

  template <typename Code>
  INLINE void read(const Quantized<Code>& w, int number, int output) {
    Floats in_order[4];
    w.prefetch_scales(number + 2, output);
    UNROLLED for (int i = 0; i < 4; i++) in_order[i] = w.scale(number, output + i * LANES);
    shuffle_order(in_order, scales);
    if (!w.zeros) return;
    for (int i = 0; i < 4; i++) in_order[i] = w.zero(number, output + i * LANES);
    shuffle_order(in_order, zeros);
  }
};

// sums[row] += the words of x[row] from `first` on, times the codes and any `scales`.
template <int ROWS, int BITS, typename Codes>
INLINE void add_tile(const Block* const* x, unsigned first, Codes& codes, const Floats* scales,
                     Floats (*sums)[4]) {
  using Product = ByteProduct<BITS>;
  unsigned first_in_block = first % Block::WORDS;
  const Block* blocks[ROWS];
  Bytes dots[ROWS][4];
  UNROLLED for (int row = 0; row < ROWS; row++) {
    blocks[row] = x[row] + first / Block::WORDS;
    // A block may come in parts, of which the first takes all of its correction.
    Bytes start = Product::start(first_in_block ? 0 : blocks[row]->level_sum);
    UNROLLED for (int i = 0; i < 4; i++) dots[row][i] = start;
  }
  codes.for_each_word([&](int word, const Bytes(&fours)[4]) ALWAYS_INLINE {
    UNROLLED for (int row = 0; row < ROWS; row++) {
      int32_t inputs = blocks[row]->word(first_in_block + word);
      UNROLLED for (int i = 0; i < 4; i++) dots[row][i] =
          Product::add(dots[row][i], fours[i], inputs);
    }
  });
  UNROLLED for (int row = 0; row < ROWS; row++) {
    float scale = blocks[row]->scale;
    UNROLLED for (int i = 0; i < 4; i++) {
      Floats dot = to_floats(Product::total(dots[row][i]));
      sums[row][i] += (scales ? dot * scales[i] : dot) * scale;
    }
  }
}

inline void subtract_zeros(const Block* const* x, int rows, int block, const GroupPanel& group,
                           Floats (*sums)[4]) {
  for (int row = 0; row < rows; row++) {
    float total = x[row][block].level_sum * x[row][block].scale;
    for (int i = 0; i < 4; i++) sums[row][i] -= group.zeros[i] * group.scales[i] * total;
  }
}

// Sums of (panels, rows), for a band. Unless `IS_GROUPED`, the weights' scales are left out.
template <bool IS_ONE_ROW, bool IS_GROUPED, typename Code>
void add_band(const Block* const* x, int rows, const Quantized<Code> w, int begin, int end,
              Floats (*sums)[4]) {
  constexpr int BITS = 8 / Quantized<Code>::PER_BYTE;
  // One row waits for memory, which is faster when fewer rows of codes are read side by side.
  // That has a group's scales applied several times, for which only AVX-512 has time to spare.
  constexpr int WORDS = IS_ONE_ROW && (!IS_GROUPED || LANES == 16) ? LONE_ROW_WORDS : Block::WORDS;
  using Stored = StoredCodes<BITS, WORDS>;
  size_t stride = w.outputs, step = Stored::ROWS * stride;
  const int8_t* codes = (const int8_t*)w.codes;
  BandPrefetcher prefetch{uintptr_t(codes + step + begin), stride, size_t(end - begin)};
  for (int first = 0; first < w.inputs / 4; first += WORDS, codes += step) {
    int number = 4 * first / w.group;
    Floats(*own_sums)[4] = sums;
    for (int output = begin; output < end; output += COLUMNS, own_sums += rows) {
      GroupPanel group;
      if (IS_GROUPED) group.read(w, number, output);
      const Floats* scales = IS_GROUPED ? group.scales : nullptr;
      Stored stored{codes + output, stride, prefetch};
      if (end - output < COLUMNS) stored.pad(end - output);
      if constexpr (IS_ONE_ROW) {
        add_tile<1, BITS>(x, first, stored, scales, own_sums);
      } else {
        UnpackedCodes unpacked;
        stored.for_each_word([&](int word, const Bytes(&fours)[4]) ALWAYS_INLINE {
          UNROLLED for (int i = 0; i < 4; i++) unpacked.words[word][i] = fours[i];
        });
        in_tiles<BYTE_TILE_ROWS>(rows, [&](auto size, int row) ALWAYS_INLINE {
          add_tile<size, BITS>(x + row, first, unpacked, scales, own_sums + row);
        });
      }
      if (IS_GROUPED && w.zeros && first % Block::WORDS == 0)
        subtract_zeros(x, rows, first / Block::WORDS, group, own_sums);
      prefetch = stored.prefetch;
    }
  }
}

// As for rows of floats. Each of the weights' groups must be whole blocks.
template <typename Code>
void quantized_band(const Rows<Block>& rows, const Quantized<Code>& w, int begin, int end) {
  constexpr bool HAS_NIBBLES = Quantized<Code>::PER_BYTE == 2;
  int count = rows.x.size(), panels = ceil_div(end - begin, COLUMNS);
  auto* sums = (Floats(*)[4])zeroed_scratch<Block>(count * panels * COLUMNS);
  // Four-bit codes nearly always have groups, so their other form isn't worth compiling.
  bool is_grouped = HAS_NIBBLES || w.group < w.inputs || w.zeros;
  auto for_one = is_grouped ? add_band<true, true, Code> : add_band<true, HAS_NIBBLES, Code>;
  auto for_many = is_grouped ? add_band<false, true, Code> : add_band<false, HAS_NIBBLES, Code>;
  (count == 1 ? for_one : for_many)(rows.x.data(), count, w, begin, end, sums);

  for (int output = begin; output < end; output += COLUMNS) {
    for (int row = 0; row < count; row++, sums++) {
      Floats results[4];
      restore_order(*sums, results);
      for (int i = 0, at = output; i < 4 && at < end; i++, at += LANES)
        store_some(rows.y[row] + at, is_grouped ? results[i] : results[i] * w.scale(0, at),
                   end - at);
    }
  }
}

template <typename Code>
void rounded_product(Threads threads, AnyBuffer x, Integers numbers, const StoredWeight& w,
                     Result y) {
  constexpr int64_t TASK_BLOCKS = 512;
  int64_t count = x.element_count() / Block::SIZE;
  std::unique_ptr<Block[]> blocks(new Block[count]);
  parallel_for(threads, ceil_div(count, TASK_BLOCKS), [&](int task) {
    for (int64_t i = task * TASK_BLOCKS; i < std::min(count, (task + 1) * TASK_BLOCKS); i++)
      round_block<Quantized<Code>::PER_BYTE>(data<float>(x) + i * Block::SIZE, blocks[i]);
  });
  quantized_product<Code>(threads, (const Block*)blocks.get(), numbers, w, y);
}

ffi::Error rounded_matmul(ffi::ThreadPool pool, int32_t devices, AnyBuffer x, Integers numbers,
                          AnyBuffer codes, AnyBuffer scales, AnyBuffer zeros, Result y,
                          ffi::Span<const float> codebook) {
  int matrices = numbers.element_count() ? size(codes, 3) : 1;
  StoredWeight w{codes, scales, zeros, codebook, int(size(x, 1)), matrices};
  if (codebook.size())
    rounded_product<Nibbles>({pool, devices}, x, numbers, w, y);
  else
    rounded_product<int8_t>({pool, devices}, x, numbers, w, y);
  return ffi::Error::Success();
}

EXPORT_HANDLER(rounded_matmul, like_quantized_matmul());
