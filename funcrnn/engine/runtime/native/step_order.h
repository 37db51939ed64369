// Which rows run at which steps.
//
// Rows never see each other, so they need not keep pace: in its k-th turn, each row runs its own k-th active step.
// With the longest rows first, those still running are always the first few, and no work is spent on a masked step.
#pragma once

#include <vector>

#include "memory.h"
#include "plan.h"

namespace funcrnn {

struct Row {
  Size number, turns;
};

// The rows of each group, longest first. The groups have about the same number of active steps.
std::vector<std::vector<Row>> split_rows(const Plan& plan);

// Writes zeros to every output stream at the row's inactive steps.
void clear_inactive_steps(const Plan& plan, const Row& row);

// The rows of some consecutive turns, one turn after the other.
struct Block {
  Block(const Plan& plan, Arena& arena);

  Size* index[kLayouts];  // For each layout, the row of a region that each row of the block uses.
  Size* turn_ends;
  Size turns = 0, first_turn = 0;

  Range turn(Size k) const { return {k ? turn_ends[k - 1] : 0, turn_ends[k]}; }
  Range all() const { return {0, turns ? turn_ends[turns - 1] : 0}; }
};

// Takes up to `rows_at_once` rows through their steps, a block at a time.
class StepOrder {
 public:
  StepOrder(const Plan& plan, Arena& arena);

  void begin(const Row* rows, Size count);
  void fill_next(Block& block);  // With no turns, once every row is done.
  void fill_each_row_once(Block& block) const;

 private:
  void enter(Block& block, Size position, Size slot, Size step) const;

  const Plan& plan_;
  Size* next_step_;
  const Row* rows_ = nullptr;
  Size count_ = 0, running_ = 0, turn_ = 0;
};

}  // namespace funcrnn
