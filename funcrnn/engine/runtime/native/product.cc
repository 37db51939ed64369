#include "product.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace funcrnn {
namespace {

constexpr Size kStripBytes = 4 * kPanelBytes, kLeftFactorBytes = 128 << 10;
// With several tiles of rows, a panel should stay in the first cache from one tile to the next.
constexpr Size kRowsOfOneTile = 6, kDepthForSeveralTiles = 256;

// How many rows of a left factor with this many columns stay in the cache while the panels pass by.
Size rows_in_cache(const Plan& plan, Size rows, Size depth) {
  if (rows <= 2 * kRowsOfOneTile) return rows;
  Size tiles = std::clamp(kLeftFactorBytes / plan.bytes(depth), 2 * kRowsOfOneTile, kMostProductRows) / kRowsOfOneTile;
  return round_up(divide_up(rows, divide_up(rows, tiles * kRowsOfOneTile)), kRowsOfOneTile);
}

}  // namespace

Range Share::of(Range whole, Size multiple) const {
  if (pieces == 1) return whole;
  Size units = divide_up(whole.size(), multiple);
  auto edge = [&](Size i) { return std::min(whole.end, whole.begin + divide_up(units * i, pieces) * multiple); };
  return {edge(piece), edge(piece + 1)};
}

// A narrow product is split in single panels, or some would get none of it.
Range Share::of_columns(const Plan& plan, Size width) const {
  Size bytes = plan.bytes(width) >= 8 * pieces * kStripBytes ? kStripBytes : kPanelBytes;
  return of({0, width}, plan.columns(bytes));
}

const Size* counting() {
  static const auto numbers = [] {
    std::array<Size, kCounted> all;
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  return numbers.data();
}

Product::Product(const Plan& plan, const Instruction& instruction, Size usual_rows, ThreadTeam& team, Arena& arena)
    : plan_(&plan), instruction_(&instruction) {
  if (!instruction.packs) return;
  const ProductKernels& format = *instruction.format;
  const Size deepest = usual_rows > kRowsOfOneTile ? kDepthForSeveralTiles : kCounted;
  // Each 8-bit term has scales of its own. The trailer of a left factor is for the whole of its row.
  const Size most_terms = format.stored == Type::kInt8 ? 1 : kMostTerms;
  Size all_rows = 0;
  for (Size m = 0; m < Size(instruction.matrices.size()); ++m) {
    const Size depth = format.panel_rows(instruction.matrices[m].depth());
    for (Size i = 0, count = format.trailer ? 1 : divide_up(depth, deepest); i < count; ++i) {
      Range rows = Share{i, count}.of({0, depth});
      bool joins = !passes_.empty() && passes_.back().count < most_terms &&
                   passes_.back().depth + rows.size() <= deepest * 3 / 2;
      Pass& pass = joins ? passes_.back() : passes_.emplace_back();
      pass.slices[pass.count++] = {m, rows, nullptr};
      pass.depth += rows.size();
    }
    all_rows += depth;
  }
  const Size row_bytes = divide_up(plan.bytes(instruction.width), kPanelBytes) * format.row_bytes;
  panels_ = Panels(plan, instruction, deepest, all_rows * row_bytes, team, arena);
  char* panels = panels_.data();
  for (Pass& pass : passes_) {
    for (Size s = 0, row = 0; s < pass.count; row += pass.slices[s++].rows.size())
      pass.slices[s].panels = panels + row * format.row_bytes;
    panels += pass.depth * row_bytes;
  }
}

char* Product::panel_at(const Pass& pass, const Slice& slice, Size column) const {
  return slice.panels + plan_->bytes(column) / kPanelBytes * panel_step(pass);
}

void Product::pack(Share share) const {
  if (!needs_packing()) return;
  for (const Pass& pass : passes_) {
    for (Size s = 0; s < pass.count; ++s) pack(pass, pass.slices[s], share.of_columns(*plan_, instruction_->width));
  }
}

void Product::pack(const Pass& pass, const Slice& slice, Range columns) const {
  const ProductKernels& format = *instruction_->format;
  const Matrix& matrix = instruction_->matrices[slice.matrix];
  const Size bytes = size_of(matrix.array->type), stride = bytes * matrix.array->shape[1];
  const Range rows = {slice.rows.begin * format.group, std::min(slice.rows.end * format.group, matrix.depth())};
  for (Size row = rows.begin; row < rows.end; row += kCounted) {
    for (Size column = columns.begin; column < columns.end; column += kCounted) {
      Size offset = matrix.transposed ? column * stride + row * bytes : row * stride + column * bytes;
      char* panels = panel_at(pass, slice, column) + (row - rows.begin) / format.group * format.row_bytes;
      (matrix.transposed ? format.pack_transposed : format.pack)(
          {matrix.array->data + offset, counting(), stride}, std::min(kCounted, rows.end - row),
          std::min(kCounted, columns.end - column), panels, panel_step(pass));
    }
  }
}

void Product::run(const View* views, Range rows, Share share, bool backwards, Prefetch prefetch) const {
  const std::vector<Operand>& operands = instruction_->operands;
  Range columns = share.of_columns(*plan_, instruction_->width);
  if (columns.size() == 0) return;
  Multiplication product;
  product.target = operands.front().in(views).shifted(plan_->bytes(columns.begin));
  bool adds = operands.size() > instruction_->matrices.size() + 1;
  product.addend = adds ? operands.back().in(views).shifted(plan_->bytes(columns.begin)) : View{};
  product.rows = rows;
  product.width = columns.size();
  product.backwards = backwards;
  product.prefetch = prefetch;
  instruction_->packs ? run_packed(views, columns.begin, product) : run_in_place(views, columns.begin, product);
}

void Product::run_in_place(const View* views, Size column, Multiplication& product) const {
  product.term_count = 1;
  for (size_t m = 0; m < instruction_->matrices.size(); ++m) {
    const Matrix& matrix = instruction_->matrices[m];
    const Size bytes = size_of(matrix.array->type), stride = bytes * matrix.array->shape[1];
    const char* right = matrix.array->data + column * (matrix.transposed ? stride : bytes);
    product.scales = matrix.scales ? matrix.scales + column : nullptr;
    product.terms[0] = {instruction_->operands[1 + m].in(views), plan_->bytes(1), right, stride, matrix.depth()};
    (matrix.transposed ? instruction_->format->multiply_transposed : instruction_->format->multiply_in_place)(product);
    product.addend = product.target;
  }
}

void Product::run_packed(const View* views, Size column, Multiplication& product) const {
  const Range rows = product.rows;
  for (size_t p = 0; p < passes_.size(); ++p) {
    const Pass& pass = passes_[product.backwards ? passes_.size() - 1 - p : p];
    product.term_count = pass.count;
    for (Size s = 0; s < pass.count; ++s) {
      const Slice& slice = pass.slices[s];
      View left = instruction_->operands[1 + slice.matrix].in(views).shifted(plan_->bytes(slice.rows.begin));
      product.terms[s] = {left, plan_->bytes(1), panel_at(pass, slice, column), panel_step(pass), slice.rows.size()};
    }
    const float* scales = instruction_->matrices[pass.slices[0].matrix].scales;
    product.scales = scales ? scales + column : nullptr;
    for (Size row = rows.begin, step = rows_in_cache(*plan_, rows.size(), pass.depth); row < rows.end; row += step) {
      product.rows = {row, std::min(rows.end, row + step)};
      instruction_->format->multiply(product);
      product.prefetch = {};
    }
    product.addend = product.target;
  }
}

}  // namespace funcrnn
