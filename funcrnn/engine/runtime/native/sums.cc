#include "sums.h"

#include <algorithm>
#include <cstring>

namespace funcrnn {
namespace {

constexpr Size kLeftColumns = 96;  // Whole tiles and whole panels.

template <class T>
void add_into(char* target, const char* source, Size bytes) {
  for (Size i = 0; i < bytes / Size(sizeof(T)); ++i)
    reinterpret_cast<T*>(target)[i] += reinterpret_cast<const T*>(source)[i];
}

// An odd number of lines, so that the same row of each panel falls in another set of the cache.
Size panel_step_for(Size rows) { return (rows | 1) * kPanelBytes; }

}  // namespace

Sums::Sums(const Plan& plan, bool first, Arena& arena) : plan_(plan), accumulators_(plan.instruction_count) {
  Size widest = 0;
  for (const std::vector<Instruction>& phase : plan.phases) {
    for (const Instruction& instruction : phase) {
      Accumulator& accumulator = accumulators_[instruction.number];
      for (Size member = 0; instruction.kind == Instruction::kTotal && member < plan.tuning.members; ++member) {
        if (plan.tuning.members > 1) arena.fence();
        accumulator.totals.push_back(arena.take_array<double>(instruction.width));
        std::fill_n(accumulator.totals.back(), instruction.width, 0.0);
      }
      if (instruction.kind != Instruction::kOuterProducts) continue;
      widest = std::max(widest, instruction.width);
      for (const Matrix& matrix : instruction.matrices) {
        accumulator.matrices.push_back(first ? matrix.array->data
                                             : arena.take(matrix.depth() * plan.bytes(instruction.width)));
      }
    }
  }
  if (!widest) return;
  auto panels = [&](Size width) {
    return arena.take(divide_up(plan.bytes(width), kPanelBytes) * panel_step_for(plan.tuning.block_rows));
  };
  right_panels_ = panels(widest);
  while (Size(left_panels_.size()) < std::max<Size>(plan.tuning.members, 2))
    left_panels_.push_back(panels(kLeftColumns));
}

void Sums::add_total(const Instruction& instruction, const View* views, Range rows, Size member) {
  plan_.kernels->add_rows(instruction.operands[0].in(views), rows, instruction.width,
                          accumulators_[instruction.number].totals[member]);
}

// The sum over rows of left ⊗ right is the product left.T @ right, with both factors packed into panels.
void Sums::add_outer_products(const Instruction& instruction, const View* views, Range rows, Share share) {
  Range columns = share.of_columns(plan_, instruction.width);
  if (columns.size() == 0) return;
  const Accumulator& accumulator = accumulators_[instruction.number];

  const ProductKernels& format = *instruction.format;
  const Size panel_rows = format.panel_rows(rows.size());
  const Size step = panel_step_for(panel_rows), row_bytes = plan_.bytes(instruction.width);
  char *left = left_panels_[share.piece], *right = right_panels_ + plan_.bytes(columns.begin) / kPanelBytes * step;
  auto pack = [&](const Operand& operand, Range part, char* target) {
    View source = operand.in(views).shifted(plan_.bytes(part.begin));
    format.pack_reals({source.base, source.index + rows.begin, source.stride}, rows.size(), part.size(), target, step);
  };
  pack(instruction.operands[0], columns, right);

  Size left_index[kLeftColumns];
  for (Size i = 0; i < kLeftColumns; ++i)
    left_index[i] = plan_.bytes(i) / kPanelBytes * step + plan_.bytes(i) % kPanelBytes;
  Multiplication product = {};
  product.terms[0] = {{left, left_index, 1}, kPanelBytes, right, step, panel_rows};
  product.term_count = 1;
  product.width = columns.size();
  for (size_t m = 0; m < accumulator.matrices.size(); ++m) {
    for (Size first = 0, depth = instruction.matrices[m].depth(); first < depth; first += kLeftColumns) {
      product.rows = {0, std::min(kLeftColumns, depth - first)};
      pack(instruction.operands[1 + m], {first, first + product.rows.end}, left);
      product.target = {accumulator.matrices[m] + first * row_bytes + plan_.bytes(columns.begin), counting(),
                        row_bytes};
      product.addend = accumulator.begun ? product.target : View{};
      format.multiply(product);
    }
  }
}

void Sums::gather(const Plan& plan, const std::vector<const Sums*>& groups, Share share) {
  for (const std::vector<Instruction>& phase : plan.phases) {
    for (const Instruction& instruction : phase) {
      if (instruction.kind == Instruction::kTotal) gather_total(plan, instruction, groups, share);
      for (size_t m = 0; instruction.kind == Instruction::kOuterProducts && m < instruction.matrices.size(); ++m) {
        gather_matrix(plan, instruction, m, groups, share);
      }
    }
  }
}

void Sums::gather_total(const Plan& plan, const Instruction& instruction, const std::vector<const Sums*>& groups,
                        Share share) {
  char* result = instruction.matrices[0].array->data;
  Range columns = share.of_columns(plan, instruction.width);
  for (Size column = columns.begin; column < columns.end; ++column) {
    double sum = 0;
    for (const Sums* group : groups) {
      for (const double* totals : group->accumulators_[instruction.number].totals) sum += totals[column];
    }
    if (plan.real == Type::kFloat64) {
      reinterpret_cast<double*>(result)[column] = sum;
    } else {
      reinterpret_cast<float*>(result)[column] = float(sum);
    }
  }
}

void Sums::gather_matrix(const Plan& plan, const Instruction& instruction, Size m,
                         const std::vector<const Sums*>& groups, Share share) {
  Size row_bytes = plan.bytes(instruction.width);
  Range rows = share.of({0, instruction.matrices[m].depth()});
  Size offset = rows.begin * row_bytes, bytes = rows.size() * row_bytes;
  char* result = instruction.matrices[m].array->data + offset;
  if (!groups[0]->accumulators_[instruction.number].begun) std::memset(result, 0, bytes);
  for (size_t group = 1; group < groups.size(); ++group) {
    const Accumulator& accumulator = groups[group]->accumulators_[instruction.number];
    if (accumulator.begun)
      (plan.real == Type::kFloat64 ? add_into<double> : add_into<float>)(result, accumulator.matrices[m] + offset,
                                                                         bytes);
  }
}

}  // namespace funcrnn
