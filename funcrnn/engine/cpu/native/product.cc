#include "product.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace funcrnn {
namespace {

constexpr Size kStripBytes = 4 * kPanelBytes, kLeftFactorBytes = 128 << 10;
// With many rows, a panel should stay in the first cache. A matrix that is not packed is read a few rows at a time.
constexpr Size kPassForManyRows = 256, kPassInPlace = 16;
constexpr Size kMostRowsForDots = 8;

}  // namespace

Range Share::of(Range whole, Size multiple) const {
  if (pieces == 1) return whole;
  Size units = divide_up(whole.size(), multiple);
  auto edge = [&](Size i) { return std::min(whole.end, whole.begin + divide_up(units * i, pieces) * multiple); };
  return {edge(piece), edge(piece + 1)};
}

Range Share::of_columns(const Plan& plan, Size width) const { return of({0, width}, kStripBytes / plan.bytes(1)); }

Size rows_in_cache(const Plan& plan, Size rows, Size depth) {
  if (rows <= 12) return rows;
  Size most = std::clamp<Size>(kLeftFactorBytes / plan.bytes(depth), 12, kMostProductRows) / 6 * 6;
  return round_up(divide_up(rows, divide_up(rows, most)), 6);
}

const Size* counting() {
  static const auto numbers = [] {
    std::array<Size, kDeepestPass> all;
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  return numbers.data();
}

Product::Product(const Plan& plan, const Instruction& instruction, Size usual_rows, Arena& arena)
    : plan_(&plan), instruction_(&instruction) {
  const Size row_bytes = plan.bytes(instruction.width), padded_bytes = round_up(row_bytes, kPanelBytes);
  for (Size m = 0; m < Size(instruction.matrices.size()); ++m) {
    const Matrix& matrix = instruction.matrices[m];
    if (matrix.transposed && !plan.tuning.packs && plan.rows * plan.steps <= kMostRowsForDots) {
      passes_.push_back({{{m, {0, matrix.depth()}, nullptr, 0}}, 1, matrix.depth(), kInPlaceTransposed});
      continue;
    }
    // The last panel of a row runs on into the rows below. So the last rows, which have none below, are always packed.
    Size in_place = std::max<Size>(0, matrix.depth() - divide_up(padded_bytes - row_bytes, row_bytes));
    if (plan.tuning.packs || matrix.transposed) in_place = 0;
    append(m, {0, in_place}, kInPlace, kPassInPlace);
    append(m, {in_place, matrix.depth()}, kPacked, usual_rows > 6 ? kPassForManyRows : kDeepestPass);
  }
  Size packed_rows = 0;
  for (const Pass& pass : passes_) packed_rows += pass.reading == kPacked ? pass.depth : 0;
  char* panels = arena.take(packed_rows * padded_bytes);
  for (Pass& pass : passes_) {
    if (pass.reading != kPacked) continue;
    for (Size s = 0, row = 0; s < pass.count; row += pass.slices[s++].rows.size()) {
      pass.slices[s].panels = panels + row * kPanelBytes;
      pass.slices[s].panel_step = pass.depth * kPanelBytes;
    }
    panels += pass.depth * padded_bytes;
  }
}

void Product::append(Size matrix, Range rows, Reading reading, Size deepest) {
  for (Size i = 0, count = divide_up(rows.size(), deepest); i < count; ++i) {
    Range part = Share{i, count}.of(rows);
    bool joins = !passes_.empty() && passes_.back().reading == reading && passes_.back().count < kMostTerms &&
                 passes_.back().depth + part.size() <= deepest * 3 / 2;
    if (!joins) passes_.push_back({{}, 0, 0, reading});
    Pass& pass = passes_.back();
    pass.slices[pass.count++] = {matrix, part, nullptr, kPanelBytes};
    pass.depth += part.size();
  }
}

void Product::pack(Share share) const {
  for (const Pass& pass : passes_) {
    Range columns = share.of_columns(*plan_, instruction_->width);
    for (Size s = 0; pass.reading == kPacked && s < pass.count; ++s) {
      const Slice& slice = pass.slices[s];
      const Matrix& matrix = instruction_->matrices[slice.matrix];
      Size stride = plan_->bytes(matrix.array->shape[1]);
      for (Size column = columns.begin; column < columns.end; column += kDeepestPass) {
        Size offset = matrix.transposed ? column * stride + plan_->bytes(slice.rows.begin)
                                        : slice.rows.begin * stride + plan_->bytes(column);
        (matrix.transposed ? plan_->kernels->pack_transposed : plan_->kernels->pack)(
            {matrix.array->data + offset, counting(), stride}, slice.rows.size(),
            std::min(kDeepestPass, columns.end - column),
            slice.panels + plan_->bytes(column) / kPanelBytes * slice.panel_step, slice.panel_step);
      }
    }
  }
}

Term Product::term(const Slice& slice, const View* views, Size column) const {
  View left = instruction_->operands[1 + slice.matrix].in(views).shifted(plan_->bytes(slice.rows.begin));
  const Matrix& matrix = instruction_->matrices[slice.matrix];
  if (matrix.transposed && !slice.panels) {
    return {
        left,          0, matrix.array->data + column * plan_->bytes(matrix.depth()), plan_->bytes(matrix.depth()), 0,
        matrix.depth()};
  }
  Size right_step = slice.panels ? kPanelBytes : plan_->bytes(instruction_->width);
  const char* right = slice.panels ? slice.panels : matrix.array->data + slice.rows.begin * right_step;
  right += plan_->bytes(column) / kPanelBytes * slice.panel_step;
  return {left, plan_->bytes(1), right, right_step, slice.panel_step, slice.rows.size()};
}

void Product::run(const View* views, Range rows, Share share, bool backwards, Wanted wanted) const {
  const std::vector<Operand>& operands = instruction_->operands;
  Range columns = share.of_columns(*plan_, instruction_->width);
  if (columns.size() == 0) return;
  Multiplication product;
  product.target = operands.front().in(views).shifted(plan_->bytes(columns.begin));
  bool adds = operands.size() > instruction_->matrices.size() + 1;
  product.addend = adds ? operands.back().in(views).shifted(plan_->bytes(columns.begin)) : View{};
  product.width = columns.size();
  product.backwards = backwards;
  product.wanted = wanted;
  for (const Pass& pass : passes_) {
    product.term_count = pass.count;
    for (Size s = 0; s < pass.count; ++s) product.terms[s] = term(pass.slices[s], views, columns.begin);
    for (Size row = rows.begin, step = rows_in_cache(*plan_, rows.size(), pass.depth); row < rows.end; row += step) {
      product.rows = {row, std::min(rows.end, row + step)};
      (pass.reading == kInPlaceTransposed ? plan_->kernels->multiply_transposed : plan_->kernels->multiply)(product);
      product.wanted = {};
    }
    product.addend = product.target;
  }
}

}  // namespace funcrnn
