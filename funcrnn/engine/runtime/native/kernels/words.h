// What the formats of the matrix units share: both factors are 32-bit words, each a group of neighbours in k.
#pragma once

#include "multiply.h"

namespace funcrnn {
namespace {

typedef uint32_t Word __attribute__((aligned(1), may_alias));
typedef Words UnalignedWords __attribute__((aligned(1), may_alias));

struct InWords {
  using Real = float;
  using Vector = Words;
  static constexpr Size kRowBytes = kPanelBytes;
  static constexpr int kAccumulators = FUNCRNN_ACCUMULATORS;

  static FUNCRNN_INLINE Words left(const char* source) { return Words{} + *reinterpret_cast<const Word*>(source); }
  static FUNCRNN_INLINE Words right(const char* source) { return *reinterpret_cast<const UnalignedWords*>(source); }
};

// Packs a matrix of Source. `bits` gives a vector of its numbers, each in the low bits of a word. The bits of kFlipped
// are flipped in every word.
template <class Source, Size kGroup, uint32_t kFlipped, Words (*bits)(const Source*)>
void pack_words(View from, Size depth, Size width, char* panels, Size panel_step) {
  constexpr Size kWidth = kPanelWidth<float>;
  auto write = [](const char* const* sources, Size column, Size count, char* target) FUNCRNN_LAMBDA {
    Words words[kPanelVectors] = {};
    FUNCRNN_UNROLL
    for (Size g = 0; g < kGroup; ++g) {
      if (!sources[g]) break;
      const Source* source = reinterpret_cast<const Source*>(sources[g]) + column;
      Source padded[kWidth];
      if (count < kWidth) copy_padded<sizeof(padded)>(source, count * sizeof(Source), padded);
      FUNCRNN_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        words[v] |= bits((count < kWidth ? padded : source) + v * kLanes<float>) << (32 / kGroup * g);
    }
    FUNCRNN_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) reinterpret_cast<UnalignedWords*>(target)[v] = words[v] ^ kFlipped;
  };
  fill_panels<kWidth, kPanelBytes, kGroup>(from, depth, width, panels, panel_step, write);
}

template <class S>
FUNCRNN_INLINE Words stored_bits(const S* source) {
  return (Words)load_extended(source);
}

// In a transposed matrix the numbers of a word lie side by side already.
template <Size kGroup, uint32_t kFlipped>
void pack_words_transposed(View from, Size depth, Size width, char* panels, Size panel_step) {
  constexpr Size kWidth = kPanelWidth<float>;
  const Size whole = depth / kGroup, rest = depth % kGroup * (sizeof(Word) / kGroup);
  pack_transposed<uint32_t, kWidth>(from, whole, width, panels, panel_step);
  for (Size column = 0; column < width; column += kWidth, panels += panel_step) {
    Word* words = reinterpret_cast<Word*>(panels);
    for (Size i = 0; rest && i < kWidth; ++i) {
      uint32_t last = 0;
      if (column + i < width) __builtin_memcpy(&last, from.row(column + i) + whole * sizeof(Word), rest);
      words[whole * kWidth + i] = last;
    }
    for (Size i = 0; kFlipped && i < (whole + (rest > 0)) * kWidth; ++i) words[i] ^= kFlipped;
  }
}

// Writes a row of `width` real numbers as words, padded with zeros. `narrowed` makes a short vector of a whole one.
template <Size kGroup, class Narrowed>
FUNCRNN_INLINE void write_words(const float* source, Size width, char* target, Narrowed narrowed) {
  Size column = 0;
  for (; column + kLanes<float> <= width; column += kLanes<float>, target += kVectorBytes / kGroup) {
    auto words = narrowed(load(source + column));
    __builtin_memcpy(target, &words, kVectorBytes / kGroup);
  }
  if (column == width) return;
  auto words = narrowed(load_first(source + column, width - column));
  __builtin_memcpy(target, &words, (width - column + kGroup - 1) / kGroup * sizeof(Word));
}

}  // namespace
}  // namespace funcrnn
