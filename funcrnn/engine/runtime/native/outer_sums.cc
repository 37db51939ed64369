#include "outer_sums.h"

#include <algorithm>
#include <cstring>

#include "memory.h"
#include "task.h"

namespace funcrnn {
namespace {

// A strip of four panels of this depth fills a first cache of 32 KB.
constexpr Size kDepth = 128;
// An odd number of lines, so that the same row of each panel falls in another set of the cache.
constexpr Size kPanelStep = (kDepth | 1) * kPanelBytes;
constexpr Size kLeftColumns = 96;  // Whole tiles and whole panels.

char* panels_for(Task& task, const ProductKernels& kernels, Size width) {
  return task.run.take(divide_up(width, kernels.panel_columns()) * kPanelStep);
}

}  // namespace

OuterSums::OuterSums(Task& task, const ProductKernels& kernels, std::vector<Size> heights, Size width)
    : kernels_(kernels), heights_(std::move(heights)), width_(width), right_panels_(panels_for(task, kernels, width)) {
  for (const Size height : heights_) left_panels_.push_back(panels_for(task, kernels, height));
  totals_.resize(heights_.size());
}

void OuterSums::begin(char* const* totals, Size stride) {
  std::copy_n(totals, totals_.size(), totals_.begin());
  stride_ = stride;
  filled_ = 0;
  has_terms_ = false;
}

void OuterSums::add(Task& task, const View* lefts, View right, Size rows, Size pieces) {
  for (Size row = 0; row < rows;) {
    const Size count = std::min(rows - row, (kDepth - filled_) * kernels_.group), offset = filled_ * kPanelBytes;
    kernels_.pack_reals(right.from_row(row), count, width_, right_panels_ + offset, kPanelStep);
    for (size_t i = 0; i < heights_.size(); ++i)
      kernels_.pack_reals(lefts[i].from_row(row), count, heights_[i], left_panels_[i] + offset, kPanelStep);
    filled_ += kernels_.panel_rows(count);
    row += count;
    if (filled_ == kDepth) finish(task, pieces);
  }
}

void OuterSums::finish(Task& task, Size pieces) {
  if (has_terms_ && !filled_) return;
  task.share(pieces, [&](Size piece) { multiply({piece, pieces}); });
  filled_ = 0;
  has_terms_ = true;
}

// With no rows gathered, this writes zeros.
void OuterSums::multiply(Share share) const {
  const Range columns = share.of_columns(kernels_, width_);
  if (columns.size() == 0) return;
  const Size bytes = kernels_.real_bytes, panel = kernels_.panel_columns();
  Size left_index[kLeftColumns];  // A column of the left factor is a row to the kernel.
  for (Size i = 0; i < kLeftColumns; ++i) left_index[i] = i / panel * kPanelStep + i % panel * bytes;

  Multiplication product = {};
  product.width = columns.size();
  const char* right = right_panels_ + columns.begin / panel * kPanelStep;
  for (size_t i = 0; i < heights_.size(); ++i) {
    for (Size first = 0; first < heights_[i]; first += kLeftColumns) {
      const View left = {left_panels_[i] + first / panel * kPanelStep, left_index, 1};
      product.term = {left, kPanelBytes, right, kPanelStep, filled_};
      product.rows = {0, std::min(kLeftColumns, heights_[i] - first)};
      product.target = {totals_[i] + first * stride_ + columns.begin * bytes, counting(), stride_};
      product.addend = has_terms_ ? product.target : View{};
      kernels_.multiply(product);
    }
  }
}

}  // namespace funcrnn
