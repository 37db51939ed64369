#include "product.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "memory.h"

namespace funcrnn {
namespace {

constexpr Size kStripPanels = 4;    // The widest tile of several rows.
constexpr Size kRowsOfOneTile = 6;  // As a rule.
// With several tiles of rows, a panel should stay in the first cache from one tile to the next: 256 rows are 16 KB.
constexpr Size kDepthForSeveralTiles = 256;
// The left factor should stay in the second cache while the panels pass by. This is a quarter of the smallest in use.
constexpr Size kLeftFactorBytes = 128 << 10;

Size rows_in_cache(Size rows, Size row_bytes) {
  if (rows <= 2 * kRowsOfOneTile) return rows;
  const Size most = std::clamp(kLeftFactorBytes / row_bytes, 2 * kRowsOfOneTile, kMostProductRows);
  const Size blocks = divide_up(rows, most / kRowsOfOneTile * kRowsOfOneTile);
  return round_up(divide_up(rows, blocks), kRowsOfOneTile);
}

}  // namespace

Range Share::of(Range whole, Size multiple) const {
  if (pieces == 1) return whole;
  Size units = divide_up(whole.size(), multiple);
  auto edge = [&](Size i) { return std::min(whole.end, whole.begin + divide_up(units * i, pieces) * multiple); };
  return {edge(piece), edge(piece + 1)};
}

// A narrow product is split in single panels, or some would get none of it.
Range Share::of_columns(const ProductKernels& kernels, Size width) const {
  const Size panel = kernels.panel_columns(), strip = kStripPanels * panel;
  return of({0, width}, width >= 8 * pieces * strip || width % (pieces * strip) == 0 ? strip : panel);
}

const Size* counting() {
  static const auto numbers = [] {
    std::array<Size, kCounted> all;
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  return numbers.data();
}

Size Product::packed_bytes(const ProductKernels& kernels, const Matrix& matrix) {
  return kernels.panel_rows(matrix.depth) * divide_up(matrix.width, kernels.panel_columns()) * kernels.row_bytes;
}

Product::Product(const ProductKernels& kernels, const Matrix& matrix, Size usual_rows, char* panels)
    : kernels_(kernels), matrix_(matrix) {
  if (!panels) return;
  const Size depth = kernels.panel_rows(matrix.depth), bytes_per_row = packed_bytes(kernels, matrix) / depth;
  const Size deepest = usual_rows > kRowsOfOneTile ? kDepthForSeveralTiles : kCounted;
  const Size count = kernels.trailer ? 1 : divide_up(depth, deepest);  // A trailer is for the whole of its row.
  for (Size i = 0; i < count; ++i) {
    const Range rows = Share{i, count}.of({0, depth});
    passes_.push_back({rows, panels + rows.begin * bytes_per_row});
  }
}

char* Product::panel_at(const Pass& pass, Size column) const {
  return pass.panels + column / kernels_.panel_columns() * panel_step(pass);
}

void Product::pack(Share share) const {
  const Range columns = share.of_columns(kernels_, matrix_.width);
  const Size bytes = kernels_.stored_bytes, stride = matrix_.stride;
  const PackFunction pack_block = matrix_.transposed ? kernels_.pack_transposed : kernels_.pack;
  for (const Pass& pass : passes_) {
    const Range rows = {pass.rows.begin * kernels_.group, std::min(pass.rows.end * kernels_.group, matrix_.depth)};
    for (Size row = rows.begin; row < rows.end; row += kCounted) {
      for (Size column = columns.begin; column < columns.end; column += kCounted) {
        const Size offset = matrix_.transposed ? column * stride + row * bytes : row * stride + column * bytes;
        const View source = {const_cast<char*>(matrix_.data) + offset, counting(), stride};
        char* panels = panel_at(pass, column) + (row - rows.begin) / kernels_.group * kernels_.row_bytes;
        pack_block(source, std::min(kCounted, rows.end - row), std::min(kCounted, columns.end - column), panels,
                   panel_step(pass));
      }
    }
  }
}

// An odd number of lines, so that the rows of a tile fall in different sets of the cache.
Size Product::narrowed_stride() const {
  const Size words = kernels_.panel_rows(matrix_.depth) + kernels_.trailer;
  return (divide_up(words * kernels_.real_bytes, kPanelBytes) | 1) * kPanelBytes;
}

Size Product::workspace_bytes() const {
  if (!kernels_.narrow) return 0;
  return kMostProductRows * narrowed_stride() + round_up(matrix_.depth * kernels_.real_bytes, kPanelBytes);
}

void Product::run(View left, View target, Size rows, Share share, bool backwards, char* workspace) const {
  const Range columns = share.of_columns(kernels_, matrix_.width);
  if (columns.size() == 0 || rows == 0) return;
  Multiplication product = {};
  product.target = target.shifted(columns.begin * kernels_.real_bytes);
  product.scales = matrix_.scales ? matrix_.scales + columns.begin : nullptr;
  product.rows = {0, rows};
  product.width = columns.size();
  product.backwards = backwards;
  if (kernels_.narrow) return run_narrowed(left, columns.begin, product, workspace);
  if (passes_.empty()) return run_in_place(left, columns.begin, product);
  run_packed(left, kernels_.real_bytes, columns.begin, product);
}

void Product::run_strided(View left, Size left_step, View target, Size rows) const {
  Multiplication product = {};
  product.target = target;
  product.scales = matrix_.scales;
  product.rows = {0, rows};
  product.width = matrix_.width;
  run_packed(left, left_step, 0, product);
}

void Product::run_in_place(View left, Size column, Multiplication& product) const {
  const char* right = matrix_.data + column * (matrix_.transposed ? matrix_.stride : kernels_.stored_bytes);
  product.term = {left, kernels_.real_bytes, right, matrix_.stride, matrix_.depth};
  (matrix_.transposed ? kernels_.multiply_transposed : kernels_.multiply_in_place)(product);
}

void Product::run_packed(View left, Size left_step, Size column, Multiplication& product) const {
  const Size rows = product.rows.end, bytes = kernels_.real_bytes;
  for (size_t p = 0; p < passes_.size(); ++p) {
    const Pass& pass = passes_[product.backwards ? passes_.size() - 1 - p : p];
    const Size depth = pass.rows.size(), at_once = rows_in_cache(rows, depth * bytes);
    product.term = {left.shifted(pass.rows.begin * left_step), left_step, panel_at(pass, column), panel_step(pass),
                    depth};
    for (Size row = 0; row < rows; row += at_once) {
      product.rows = {row, std::min(rows, row + at_once)};
      kernels_.multiply(product);
    }
    product.addend = product.target;
  }
}

// The parts of a row are rows of their own to the kernel, which all add to the same row of the target.
void Product::run_narrowed(View left, Size column, Multiplication product, char* workspace) const {
  const View target = product.target;
  const Size rows = product.rows.end, stride = narrowed_stride();
  float* spare = reinterpret_cast<float*>(workspace + kMostProductRows * stride);
  const bool adds = kernels_.most_parts > 1;
  Size target_rows[kMostProductRows];
  for (Size row = 0; row < rows;) {
    Size count = 0;
    for (; row < rows && count + kernels_.most_parts <= kMostProductRows; ++row) {
      const float* source = reinterpret_cast<const float*>(left.row(row));
      const Size parts = kernels_.narrow(source, matrix_.depth, workspace + count * stride, stride, spare);
      std::fill_n(target_rows + count, parts, target.index[row]);
      count += parts;
      if (adds) std::memset(target.row(row), 0, product.width * kernels_.real_bytes);
    }
    product.target = {target.base, target_rows, target.stride};
    product.addend = adds ? product.target : View{};
    product.rows = {0, count};
    run_packed({workspace, counting(), stride}, kernels_.real_bytes, column, product);
  }
}

}  // namespace funcrnn
