// The matrix product, one tile of registers at a time.
#pragma once

#include "pack.h"

namespace funcrnn {
namespace {

// A tile leaves a few of the 16 or 32 registers for its operands. It is 6 x 4 vectors on AVX-512 and NEON, and 6 x 2 on
// AVX2.
constexpr int kAccumulators = FUNCRNN_ACCUMULATORS;
constexpr int kTallest = smaller(6, kAccumulators / kPanelVectors);

// A short tile spans more panels, since it takes eight independent sums to keep the multipliers busy.
constexpr int panels_of_tile(int height) {
  return height == 1 ? 8 / kPanelVectors : smaller(4, smaller(kAccumulators / height, 8) / kPanelVectors);
}

// A Multiplication with the address of every row worked out, for all of its tiles to share.
template <class T>
struct Addresses {
  const Multiplication* product;
  const char* left[kMostTerms][kMostProductRows];
  T* target[kMostProductRows];
  const T* addend[kMostProductRows];
};

// A tall tile takes this many rows of its panels in one turn of its loop: on a core that is shared with another thread,
// every instruction counts.
constexpr Size kRowsPerTurn = 4;

// The memory that a tall tile fetches into the cache while it works: `step` bytes in each turn, at most two lines a
// panel.
struct Lookahead {
  const char* address;
  Size step;
};

// Adds the outer product of one column of the left and one row of the right.
template <class T, int kHeight, int kVectors>
FUNCRNN_INLINE void add_outer_product(Register<T> (&sums)[kHeight][kVectors], const char* const (&left)[kHeight],
                                      Size k, const char* right, Size panel_step) {
  auto from_left = [&](int i) FUNCRNN_LAMBDA { return splat(*reinterpret_cast<const T*>(left[i] + k)); };
  auto from_right = [&](int j) FUNCRNN_LAMBDA {
    return load(reinterpret_cast<const T*>(right + j / kPanelVectors * panel_step + j % kPanelVectors * kVectorBytes));
  };
  // The shorter side of the tile stays in registers while the longer one passes by.
  constexpr bool kWide = kVectors > kHeight;
  constexpr int kHeld = kWide ? kHeight : kVectors, kPassing = kWide ? kVectors : kHeight;
  Register<T> held[kHeld];
  FUNCRNN_UNROLL
  for (int h = 0; h < kHeld; ++h) held[h] = kWide ? from_left(h) : from_right(h);
  FUNCRNN_UNROLL
  for (int p = 0; p < kPassing; ++p) {
    Register<T> passing = kWide ? from_right(p) : from_left(p);
    FUNCRNN_UNROLL
    for (int h = 0; h < kHeld; ++h) {
      Register<T>& sum = sums[kWide ? h : p][kWide ? p : h];
      sum = multiply_add(held[h], passing, sum);
    }
  }
}

template <class T, int kHeight, int kVectors>
FUNCRNN_INLINE void accumulate(Register<T> (&sums)[kHeight][kVectors], const Term& term, const char* const* rows,
                               Size panel, Lookahead& ahead) {
  const char* left[kHeight];
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) left[i] = rows[i];
  const Size left_step = term.left_step, panel_step = term.panel_step;
  const char* right = term.right + panel * panel_step;
  Size k = 0;
  if constexpr (kHeight > 3 && sizeof(T) == 4) {
    for (Size end = (term.depth & -kRowsPerTurn) * left_step; k != end; right += kRowsPerTurn * kPanelBytes) {
      FUNCRNN_UNROLL
      for (Size row = 0; row < kRowsPerTurn; ++row) {
        add_outer_product<T>(sums, left, k, right + row * kPanelBytes, panel_step);
        k += left_step;
        asm volatile(
            ""
            : "+r"(k));  // Or the compiler keeps a pointer for every row and column, and runs out of registers.
      }
      FUNCRNN_UNROLL
      for (int line = 0; line < 2 * kVectors / kPanelVectors; ++line)
        __builtin_prefetch(ahead.address + line * kPanelBytes, 0, 2);
      ahead.address += ahead.step;
    }
  }
  for (Size end = term.depth * left_step; k != end; k += left_step, right += kPanelBytes) {
    add_outer_product<T>(sums, left, k, right, panel_step);
  }
}

template <class T>
__attribute__((noinline)) void write_ragged(const T* sums, Size count, const T* addend, T* target) {
  Size lane = 0;
  for (; lane + kLanes<T> <= count; lane += kLanes<T>) {
    store(target + lane, addend ? load(sums + lane) + load(addend + lane) : load(sums + lane));
  }
  if (lane == count) return;
  Register<T> last = addend ? load(sums + lane) + load_first(addend + lane, count - lane) : load(sums + lane);
  store_first(target + lane, last, count - lane);
}

template <class T, int kHeight, int kPanels>
void tile(const Addresses<T>& at, Size row, Size panel, Lookahead ahead) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const Multiplication& product = *at.product;
  const Size column = panel * kPanelWidth<T>;
  const bool adds = product.addend.base;
  Register<T> sums[kHeight][kVectors];
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) {
    FUNCRNN_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Register<T>{};
    FUNCRNN_UNROLL
    for (int p = 0; p < (kHeight > 3 ? kPanels : 0); ++p) {
      __builtin_prefetch(at.target[row + i] + column + p * kPanelWidth<T>);
      if (adds) __builtin_prefetch(at.addend[row + i] + column + p * kPanelWidth<T>);
    }
  }
  Size t = 0;
  do accumulate<T>(sums, product.terms[t], at.left[t] + row, panel, ahead);
  while (++t < product.term_count);

  if (Size present = product.width - column; present < kVectors * kLanes<T>) {
    T spilled[kHeight][kVectors * kLanes<T>];
    FUNCRNN_UNROLL
    for (int n = 0; n < kHeight * kVectors; ++n)
      store(spilled[n / kVectors] + n % kVectors * kLanes<T>, sums[n / kVectors][n % kVectors]);
    for (int i = 0; i < kHeight; ++i) {
      write_ragged<T>(spilled[i], present, adds ? at.addend[row + i] + column : nullptr, at.target[row + i] + column);
    }
    return;
  }
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) {
    T* target = at.target[row + i] + column;
    if (adds) {
      const T* addend = at.addend[row + i] + column;
      FUNCRNN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] += load(addend + j * kLanes<T>);
    }
    FUNCRNN_UNROLL
    for (int j = 0; j < kVectors; ++j) store(target + j * kLanes<T>, sums[i][j]);
  }
}

template <class T>
using Tile = void (*)(const Addresses<T>&, Size row, Size panel, Lookahead);

template <class T>
struct Tiles {
  Tile<T> of[kTallest + 1][panels_of_tile(1) + 1] = {};

  template <int kHeight = 1, int kPanels = 1>
  constexpr Tiles filled() {
    of[kHeight][kPanels] = tile<T, kHeight, kPanels>;
    if constexpr (kPanels < panels_of_tile(kHeight)) {
      return filled<kHeight, kPanels + 1>();
    } else if constexpr (kHeight < kTallest) {
      return filled<kHeight + 1, 1>();
    } else {
      return *this;
    }
  }
};

FUNCRNN_INLINE void fetch_some(Prefetch& prefetch, Size count) {
  for (; count && prefetch.count; --count, --prefetch.count, ++prefetch.ranges) {
    for (Size offset = 0; offset < prefetch.ranges->bytes; offset += kPanelBytes) {
      __builtin_prefetch(prefetch.ranges->start + offset, 0, 2);
    }
  }
}

// Each strip of panels stays in the cache while every row passes over it, and the next strip is fetched meanwhile.
template <class T>
void multiply(const Multiplication& product) {
  static constexpr Tiles<T> kTiles = Tiles<T>().filled();
  const int rows = product.rows.size();
  Addresses<T> at;
  at.product = &product;
  for (int i = 0; i < rows; ++i) {
    Size row = product.rows.begin + i;
    for (Size t = 0; t < product.term_count; ++t) at.left[t][i] = product.terms[t].left.row(row);
    at.target[i] = reinterpret_cast<T*>(product.target.row(row));
    at.addend[i] = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) : nullptr;
  }
  const int tiles = (rows + kTallest - 1) / kTallest, height = rows / tiles, taller = rows % tiles;
  const int strip = panels_of_tile(height + (taller > 0));
  const int panels = (product.width + kPanelWidth<T> - 1) / kPanelWidth<T>, strips = (panels + strip - 1) / strip;
  const Term& first = product.terms[0];
  const Size share = strip * int(first.panel_step) / tiles,
             step = strip * int(kRowsPerTurn * kPanelBytes) / (tiles > 2 ? tiles : 2);
  Prefetch prefetch = product.prefetch;
  const int ranges_per_tile = prefetch.count ? int(prefetch.count - 1) / (strips * tiles) + 1 : 0;
  for (int s = 0; s < strips; ++s) {
    Size panel = (product.backwards ? strips - 1 - s : s) * strip, count = smaller(strip, panels - panel);
    Lookahead ahead = {first.right + (product.backwards ? panel - strip : panel + strip) * first.panel_step, step};
    for (int i = 0, row = 0; i < tiles; ++i, ahead.address += share) {
      int tall = height + (i < taller);
      fetch_some(prefetch, ranges_per_tile);
      kTiles.of[tall][count](at, row, panel, ahead);
      row += tall;
    }
  }
}

}  // namespace
}  // namespace funcrnn
