#include "step_order.h"

#include <algorithm>
#include <cstring>

namespace funcrnn {
namespace {

Size stream_row(const Plan& plan, Layout layout, Size row, Size step) {
  return layout == Layout::kTimeMajor ? step * plan.rows + row : row * plan.steps + step;
}

bool is_active(const Plan& plan, Size row, Size step) {
  return !plan.active || plan.active->array->data[stream_row(plan, plan.active->layout, row, step)];
}

Size active_steps(const Plan& plan, Size row) {
  if (!plan.active) return plan.steps;
  Size count = 0;
  for (Size step = 0; step < plan.steps; ++step) count += is_active(plan, row, step);
  return count;
}

}  // namespace

std::vector<std::vector<Row>> split_rows(const Plan& plan) {
  std::vector<Row> rows(plan.rows);
  for (Size row = 0; row < plan.rows; ++row) rows[row] = {row, active_steps(plan, row)};
  std::stable_sort(rows.begin(), rows.end(), [](const Row& a, const Row& b) { return a.turns > b.turns; });
  std::vector<std::vector<Row>> groups(plan.tuning.groups);
  std::vector<Size> load(groups.size());
  // Rows of one length are assigned together, as runs of neighbours: threads then write to different parts of memory.
  for (auto next = rows.begin(); next != rows.end();) {
    std::vector<Size> counts(groups.size());
    for (auto row = next; row != rows.end() && row->turns == next->turns; ++row) {
      Size lightest = std::min_element(load.begin(), load.end()) - load.begin();
      load[lightest] += row->turns + 1;
      ++counts[lightest];
    }
    for (size_t group = 0; group < groups.size(); next += counts[group++]) {
      groups[group].insert(groups[group].end(), next, next + counts[group]);
    }
  }
  return groups;
}

void clear_inactive_steps(const Plan& plan, const Row& row) {
  if (row.turns == plan.steps) return;
  for (const Region& region : plan.regions) {
    if (!region.is_stream() || !region.array->writable) continue;
    Size bytes = region.width * size_of(region.array->type);
    for (Size step = 0; step < plan.steps; ++step) {
      if (is_active(plan, row.number, step)) continue;
      std::memset(region.array->data + stream_row(plan, region.layout, row.number, step) * bytes, 0, bytes);
    }
  }
}

Block::Block(const Plan& plan, Arena& arena) : turn_ends(arena.take_array<Size>(plan.tuning.block_rows)) {
  for (Size*& each : index) each = arena.take_array<Size>(plan.tuning.block_rows);
  for (Size i = 0, in_tile = 0; i < plan.tuning.block_rows; ++i) {
    index[int(Layout::kShared)][i] = 0;
    index[int(Layout::kBlock)][i] = i;
    index[int(Layout::kTile)][i] = in_tile;
    if (++in_tile == plan.tuning.tile_rows) in_tile = 0;
  }
}

StepOrder::StepOrder(const Plan& plan, Arena& arena)
    : plan_(plan), next_step_(arena.take_array<Size>(plan.tuning.rows_at_once)) {}

void StepOrder::begin(const Row* rows, Size count) {
  rows_ = rows;
  count_ = running_ = count;
  turn_ = 0;
  std::fill_n(next_step_, count, plan_.reverse ? plan_.steps - 1 : 0);
}

void StepOrder::fill_next(Block& block) {
  Size position = 0, direction = plan_.reverse ? -1 : 1;
  block.first_turn = turn_;
  for (block.turns = 0;; ++turn_) {
    while (running_ && rows_[running_ - 1].turns <= turn_) --running_;
    if (!running_ || position + running_ > plan_.tuning.block_rows) return;
    for (Size slot = 0; slot < running_; ++slot) {
      Size& step = next_step_[slot];
      while (!is_active(plan_, rows_[slot].number, step)) step += direction;
      enter(block, position++, slot, step);
      step += direction;
    }
    block.turn_ends[block.turns++] = position;
  }
}

void StepOrder::fill_each_row_once(Block& block) const {
  for (Size slot = 0; slot < count_; ++slot) enter(block, slot, slot, 0);
  block.turn_ends[0] = count_;
  block.turns = 1;
}

void StepOrder::enter(Block& block, Size position, Size slot, Size step) const {
  Size row = rows_[slot].number;
  block.index[int(Layout::kSlot)][position] = slot;
  block.index[int(Layout::kPerRow)][position] = row;
  block.index[int(Layout::kTimeMajor)][position] = stream_row(plan_, Layout::kTimeMajor, row, step);
  block.index[int(Layout::kBatchMajor)][position] = stream_row(plan_, Layout::kBatchMajor, row, step);
}

}  // namespace funcrnn
