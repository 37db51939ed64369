// The sums over rows and steps. Each group has its own, and they are added up in a fixed order at the end.
#pragma once

#include <memory>
#include <vector>

#include "memory.h"
#include "plan.h"
#include "product.h"

namespace funcrnn {

class Sums {
 public:
  // The first group adds its outer products straight into the results.
  Sums(const Plan& plan, bool first, Arena& arena);

  void add_total(const Instruction& instruction, const View* views, Range rows, Size member);
  void add_outer_products(const Instruction& instruction, const View* views, Range rows, Share share);
  void mark_begun(const Instruction& instruction) { accumulators_[instruction.number].begun = true; }

  // Writes this share of each result.
  static void gather(const Plan& plan, const std::vector<const Sums*>& groups, Share share);

 private:
  struct Accumulator {
    std::vector<double*> totals;  // One for each member.
    std::vector<char*> matrices;
    bool begun = false;  // Until then the matrices are uninitialised.
  };

  static void gather_total(const Plan&, const Instruction&, const std::vector<const Sums*>& groups, Share share);
  static void gather_matrix(const Plan&, const Instruction&, Size m, const std::vector<const Sums*>& groups,
                            Share share);

  const Plan& plan_;
  std::vector<Accumulator> accumulators_;  // For each instruction.
  std::vector<char*> left_panels_;         // For each member, or spare thread.
  char* right_panels_ = nullptr;
};

}  // namespace funcrnn
