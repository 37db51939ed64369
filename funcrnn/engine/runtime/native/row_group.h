// Takes some rows of the batch through all their steps.
#pragma once

#include <vector>

#include "product.h"
#include "step_order.h"
#include "sums.h"
#include "threads.h"
#include "workspace.h"

namespace funcrnn {

class RowGroup {
 public:
  // `products` has an entry for each instruction. All memory is taken here, so that `run` cannot fail.
  RowGroup(const Plan& plan, const std::vector<Product>& products, std::vector<Row> rows, bool first, Arena& arena);

  // The team is this group's alone.
  void run(ThreadTeam& team);
  const Sums& sums() const { return sums_; }

 private:
  // One pass through the instructions of a phase.
  struct Turn {
    Range rows;
    bool backwards;
    Prefetch prefetch;
  };

  void run_in_sequence(ThreadTeam& team);
  void run_pipelined(ThreadTeam& team);
  void run_phase(Phase phase, Workspace& workspace, ThreadTeam* team, Size member = 0);
  void run_instructions(Phase phase, const Workspace& workspace, Turn turn, ThreadTeam* team, Size member);
  void run_rowwise(const Instruction* begin, const Instruction* end, const View* views, Range rows, Size member);

  const Plan& plan_;
  const std::vector<Product>& products_;
  std::vector<Row> rows_;
  StepOrder step_order_;
  Sums sums_;
  std::vector<Workspace> workspaces_;
};

}  // namespace funcrnn
