// The matrix product, one tile of registers at a time.
#pragma once

#include "pack.h"

namespace funcrnn {
namespace {

// A tile leaves a few of the 16 or 32 registers for its operands. It is 6 x 4 vectors on AVX-512 and NEON, and 6 x 2 on
// AVX2. F is a format, as formats.h describes.
template <class F>
constexpr int kUsualHeight = smaller(6, F::kAccumulators / kPanelVectors);

// Seven or eight rows are one tile if they fit. As two, they would each wait for the matrix: up to 19% slower.
template <class F>
constexpr int kTallest = F::kAccumulators >= 24 * kPanelVectors ? 8 : kUsualHeight<F>;

// A short tile spans more panels, since it takes eight independent sums to keep the multipliers busy.
template <class F>
constexpr int panels_of_tile(int height) {
  const int vectors = smaller(F::kAccumulators / height, 8);
  return smaller(height <= 2 ? 8 : 4, vectors / kPanelVectors);
}

// A Multiplication with the address of every row worked out, for all of its tiles to share.
template <class T>
struct Addresses {
  const Multiplication* product;
  const char* left[kMostProductRows];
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
template <class F, int kHeight, int kVectors>
FUNCRNN_INLINE void add_outer_product(typename F::Vector (&sums)[kHeight][kVectors], const char* const (&left)[kHeight],
                                      Size k, const char* right, Size panel_step) {
  auto from_left = [&](int i) FUNCRNN_LAMBDA { return F::left(left[i] + k); };
  auto from_right = [&](int j) FUNCRNN_LAMBDA {
    return F::right(right + j / kPanelVectors * panel_step + j % kPanelVectors * (F::kRowBytes / kPanelVectors));
  };
  // The shorter side of the tile stays in registers while the longer one passes by.
  constexpr bool kWide = kVectors > kHeight;
  constexpr int kHeld = kWide ? kHeight : kVectors, kPassing = kWide ? kVectors : kHeight;
  typename F::Vector held[kHeld];
  FUNCRNN_UNROLL
  for (int h = 0; h < kHeld; ++h) held[h] = kWide ? from_left(h) : from_right(h);
  FUNCRNN_UNROLL
  for (int p = 0; p < kPassing; ++p) {
    auto passing = kWide ? from_right(p) : from_left(p);
    // Or GCC loads it again for each of two or three rows, and the loads become the limit.
    if constexpr (kWide && kHeld > 1) keep_in_register(passing);
    FUNCRNN_UNROLL
    for (int h = 0; h < kHeld; ++h) {
      auto& sum = sums[kWide ? h : p][kWide ? p : h];
      sum = F::add_product(kWide ? held[h] : passing, kWide ? passing : held[h], sum);
    }
  }
}

template <class F, int kHeight, int kVectors>
FUNCRNN_INLINE void accumulate(typename F::Vector (&sums)[kHeight][kVectors], const Term& term, const char* const* rows,
                               Size panel, Lookahead& ahead) {
  const char* left[kHeight];
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) left[i] = rows[i];
  const Size left_step = term.left_step, panel_step = term.panel_step;
  const char* right = term.right + panel * panel_step;
  Size k = 0;
  if constexpr (kHeight > 3 && sizeof(typename F::Real) == 4) {
    for (Size end = (term.depth & -kRowsPerTurn) * left_step; k != end; right += kRowsPerTurn * F::kRowBytes) {
      FUNCRNN_UNROLL
      for (Size row = 0; row < kRowsPerTurn; ++row) {
        add_outer_product<F>(sums, left, k, right + row * F::kRowBytes, panel_step);
        k += left_step;
        asm volatile(
            ""
            : "+r"(k));  // Or the compiler keeps a pointer for every row and column, and runs out of registers.
      }
      FUNCRNN_UNROLL
      for (int line = 0; line < 2 * kVectors / kPanelVectors * F::kRowBytes / kPanelBytes; ++line)
        __builtin_prefetch(ahead.address + line * kPanelBytes, 0, 2);
      ahead.address += ahead.step;
    }
  }
  for (Size end = term.depth * left_step; k != end; k += left_step, right += F::kRowBytes) {
    add_outer_product<F>(sums, left, k, right, panel_step);
  }
}

template <class T>
__attribute__((noinline)) void write_ragged(const T* sums, Size count, const T* scales, const T* addend, T* target) {
  auto finished = [&](Size lane, auto read) FUNCRNN_LAMBDA {
    Register<T> sum = scales ? load(sums + lane) * read(scales + lane) : load(sums + lane);
    keep_rounded(sum);
    return addend ? sum + read(addend + lane) : sum;
  };
  Size lane = 0;
  for (; lane + kLanes<T> <= count; lane += kLanes<T>) store(target + lane, finished(lane, load<T>));
  if (lane == count) return;
  auto read_last = [&](const T* source) FUNCRNN_LAMBDA { return load_first(source, count - lane); };
  store_first(target + lane, finished(lane, read_last), count - lane);
}

template <class F, class T = typename F::Real>
FUNCRNN_INLINE const T* scales_from(const Multiplication& product, Size column) {
  if constexpr (F::kHasScales) return product.scales ? product.scales + column : nullptr;
  return nullptr;
}

template <class F, int kHeight, int kPanels, class T = typename F::Real>
void tile(const Addresses<T>& at, Size row, Size panel, Lookahead ahead) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const Multiplication& product = *at.product;
  const Size column = panel * kPanelWidth<T>;
  const bool adds = product.addend.base;
  typename F::Vector sums[kHeight][kVectors];
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) {
    FUNCRNN_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = F::start(at.left[row + i], product.term);
    FUNCRNN_UNROLL
    for (int p = 0; p < (kHeight > 3 ? kPanels : 0); ++p) {
      __builtin_prefetch(at.target[row + i] + column + p * kPanelWidth<T>);
      if (adds) __builtin_prefetch(at.addend[row + i] + column + p * kPanelWidth<T>);
    }
  }
  accumulate<F>(sums, product.term, at.left + row, panel, ahead);

  const T* scales = scales_from<F>(product, column);
  auto real = [&](int i, int j) FUNCRNN_LAMBDA { return F::real(sums[i][j], at.left[row + i], product.term); };
  if (Size present = product.width - column; present < kVectors * kLanes<T>) {
    T spilled[kHeight][kVectors * kLanes<T>];
    FUNCRNN_UNROLL
    for (int n = 0; n < kHeight * kVectors; ++n)
      store(spilled[n / kVectors] + n % kVectors * kLanes<T>, real(n / kVectors, n % kVectors));
    for (int i = 0; i < kHeight; ++i) {
      write_ragged<T>(spilled[i], present, scales, adds ? at.addend[row + i] + column : nullptr,
                      at.target[row + i] + column);
    }
    return;
  }
  FUNCRNN_UNROLL
  for (int i = 0; i < kHeight; ++i) {
    Register<T> results[kVectors];
    FUNCRNN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      results[j] = scales ? real(i, j) * load(scales + j * kLanes<T>) : real(i, j);
      if constexpr (F::kHasScales) keep_rounded(results[j]);
    }
    if (adds) {
      const T* addend = at.addend[row + i] + column;
      FUNCRNN_UNROLL
      for (int j = 0; j < kVectors; ++j) results[j] += load(addend + j * kLanes<T>);
    }
    T* target = at.target[row + i] + column;
    FUNCRNN_UNROLL
    for (int j = 0; j < kVectors; ++j) store(target + j * kLanes<T>, results[j]);
  }
}

template <class F>
struct Tiles {
  using Tile = void (*)(const Addresses<typename F::Real>&, Size row, Size panel, Lookahead);
  Tile of[kTallest<F> + 1][panels_of_tile<F>(1) + 1] = {};

  template <int kHeight = 1, int kPanels = 1>
  constexpr Tiles filled() {
    of[kHeight][kPanels] = tile<F, kHeight, kPanels>;
    if constexpr (kPanels < panels_of_tile<F>(kHeight)) {
      return filled<kHeight, kPanels + 1>();
    } else if constexpr (kHeight < kTallest<F>) {
      return filled<kHeight + 1, 1>();
    } else {
      return *this;
    }
  }
};

// Each strip of panels stays in the cache while every row passes over it, and the next strip is fetched meanwhile.
template <class F>
void multiply(const Multiplication& product) {
  using T = typename F::Real;
  static constexpr Tiles<F> kTiles = Tiles<F>().filled();
  const int rows = product.rows.size();
  Addresses<T> at;
  at.product = &product;
  for (int i = 0; i < rows; ++i) {
    Size row = product.rows.begin + i;
    at.left[i] = product.term.left.row(row);
    at.target[i] = reinterpret_cast<T*>(product.target.row(row));
    at.addend[i] = product.addend.base ? reinterpret_cast<T*>(product.addend.row(row)) : nullptr;
  }
  const int tiles = rows <= kTallest<F> ? 1 : (rows + kUsualHeight<F> - 1) / kUsualHeight<F>;
  const int height = rows / tiles, taller = rows % tiles;
  const int strip = panels_of_tile<F>(height + (taller > 0));
  const int panels = (product.width + kPanelWidth<T> - 1) / kPanelWidth<T>, strips = (panels + strip - 1) / strip;
  const Term& first = product.term;
  const Size share = strip * int(first.panel_step) / tiles,
             step = strip * int(kRowsPerTurn * F::kRowBytes) / (tiles > 2 ? tiles : 2);
  for (int s = 0; s < strips; ++s) {
    Size panel = (product.backwards ? strips - 1 - s : s) * strip, count = smaller(strip, panels - panel);
    Lookahead ahead = {first.right + (product.backwards ? panel - strip : panel + strip) * first.panel_step, step};
    for (int i = 0, row = 0; i < tiles; ++i, ahead.address += share) {
      int tall = height + (i < taller);
      kTiles.of[tall][count](at, row, panel, ahead);
      row += tall;
    }
  }
}

}  // namespace
}  // namespace funcrnn
