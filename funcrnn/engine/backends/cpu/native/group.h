// Takes some rows of the batch through all their steps.
#pragma once

#include <vector>

#include "crew.h"
#include "frame.h"
#include "product.h"
#include "sums.h"
#include "timetable.h"

namespace funcrnn {

class Group {
 public:
  // `products` has an entry for each instruction. All memory is taken here, so that `run` cannot fail.
  Group(const Plan& plan, const std::vector<Product>& products, std::vector<Row> rows, bool first, Arena& arena);

  // The crew is this group's alone.
  void run(Crew& crew);
  const Sums& sums() const { return sums_; }

 private:
  // One pass through the instructions of a phase.
  struct Turn {
    Range rows;
    bool backwards;
    Wanted wanted;
  };

  void run_in_sequence(Crew& crew);
  void run_pipelined(Crew& crew);
  void run_phase(Phase phase, Frame& frame, Crew* crew, Size member = 0);
  void run_instructions(Phase phase, const Frame& frame, Turn turn, Crew* crew, Size member);
  void run_rowwise(const Instruction* begin, const Instruction* end, const View* views, Range rows, Size member);

  const Plan& plan_;
  const std::vector<Product>& products_;
  std::vector<Row> rows_;
  Timetable timetable_;
  Sums sums_;
  std::vector<Frame> frames_;
};

}  // namespace funcrnn
