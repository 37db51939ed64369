#include "row_group.h"

#include <algorithm>

namespace funcrnn {
namespace {

// A pipeline has three blocks in hand: one being prepared, one in the loop and one being finished.
constexpr Size kPipelineDepth = 3;
// Less work than this takes less time than handing it to another thread, and its results back.
constexpr Size kColumnsWorthSharing = 16 << 10, kProductWorthSharing = 160 << 10;

bool is_rowwise(const Instruction& instruction) { return instruction.kind <= Instruction::kTotal; }

// Reading the matrix costs about as much as four rows do.
Size multiply_adds(const Instruction& product, Range rows) {
  Size depth = 0;
  for (const Matrix& matrix : product.matrices) depth += matrix.depth();
  return (rows.size() + 4) * product.format->panel_rows(depth) * product.width;
}

}  // namespace

RowGroup::RowGroup(const Plan& plan, const std::vector<Product>& products, std::vector<Row> rows, bool first,
                   Arena& arena)
    : plan_(plan), products_(products), rows_(std::move(rows)), step_order_(plan, arena), sums_(plan, first, arena) {
  workspaces_.reserve(kPipelineDepth);
  workspaces_.emplace_back(plan, nullptr, arena);
  while (plan.tuning.pipelined && workspaces_.size() < kPipelineDepth)
    workspaces_.emplace_back(plan, &workspaces_[0], arena);
}

void RowGroup::run(ThreadTeam& team) {
  for (const Row& row : rows_) clear_inactive_steps(plan_, row);
  Size batches = divide_up(rows_.size(), plan_.tuning.rows_at_once);
  for (Size batch = 0; batch < batches; ++batch) {
    Range rows = Share{batch, batches}.of({0, Size(rows_.size())});
    step_order_.begin(rows_.data() + rows.begin, rows.size());
    step_order_.fill_each_row_once(workspaces_[0].block);
    run_phase(kStart, workspaces_[0], nullptr);
    plan_.tuning.pipelined ? run_pipelined(team) : run_in_sequence(team);
    step_order_.fill_each_row_once(workspaces_[0].block);
    run_phase(kFinish, workspaces_[0], nullptr);
  }
}

void RowGroup::run_in_sequence(ThreadTeam& team) {
  Workspace& workspace = workspaces_[0];
  for (step_order_.fill_next(workspace.block); workspace.block.turns; step_order_.fill_next(workspace.block)) {
    for (Phase phase : {kBefore, kLoop, kAfter}) run_phase(phase, workspace, &team);
  }
}

// The first member runs the loop, while the others finish the block before and prepare the next.
void RowGroup::run_pipelined(ThreadTeam& team) {
  Size members = std::min(plan_.tuning.members, kPipelineDepth);
  Workspace *ahead = &workspaces_[0], *current = &workspaces_[1], *behind = &workspaces_[2];
  current->block.turns = behind->block.turns = 0;
  for (step_order_.fill_next(ahead->block); ahead->block.turns || current->block.turns || behind->block.turns;) {
    team.share(members, [&](Size member) {
      if (member == 0) run_phase(kLoop, *current, nullptr, member);
      if (member == members / 2) run_phase(kBefore, *ahead, nullptr, member);
      if (member == members - 1) run_phase(kAfter, *behind, nullptr, member);
    });
    std::swap(behind, current);
    std::swap(current, ahead);
    step_order_.fill_next(ahead->block);
  }
}

void RowGroup::run_phase(Phase phase, Workspace& workspace, ThreadTeam* team, Size member) {
  const Block& block = workspace.block;
  if (plan_.phases[phase].empty() || !block.turns) return;
  if (phase != kLoop) return run_instructions(phase, workspace, {block.all(), false, {}}, team, member);
  // Every other step reads the matrices backwards, and so begins with what the step before left in the cache.
  for (Size k = 0; k < block.turns; ++k) {
    run_instructions(phase, workspace, {block.turn(k), (block.first_turn + k) % 2 == 1, workspace.prefetch_for(k + 1)},
                     team, member);
  }
}

// A team's members share the columns of each product and the rows of everything else. A spare thread comes at no fixed
// time, so it shares only the products, whose results are the same to the bit however their columns are split.
void RowGroup::run_instructions(Phase phase, const Workspace& workspace, Turn turn, ThreadTeam* team, Size member) {
  const Range rows = turn.rows;
  const Size members = team ? plan_.tuning.members : 1;
  auto share = [&](Size pieces, const auto& work) {
    pieces > 1 ? team->share(pieces, [&](Size piece) { work(Share{piece, pieces}); }) : work(Share{0, 1});
  };
  const std::vector<Instruction>& instructions = plan_.phases[phase];
  for (const Instruction *next = instructions.data(), *end = next + instructions.size(); next != end;) {
    const Instruction* first = next++;
    if (is_rowwise(*first)) {
      Size columns = first->width;
      for (; next != end && is_rowwise(*next); ++next) columns += next->width;
      share(rows.size() > 1 && rows.size() * columns >= kColumnsWorthSharing ? members : 1, [&](Share part) {
        run_rowwise(first, next, workspace.views(member + part.piece), part.of(rows), member + part.piece);
      });
      continue;
    }
    Size pieces = members + (team && team->has_spare_thread() && members == 1);
    if (pieces > 1 && multiply_adds(*first, rows) < kProductWorthSharing) pieces = 1;
    if (first->kind == Instruction::kProduct) {
      share(pieces, [&](Share part) {
        products_[first->number].run(workspace.views(member), rows, part, turn.backwards,
                                     part.piece ? Prefetch{} : turn.prefetch);
      });
      turn.prefetch = {};
    } else {
      share(pieces, [&](Share part) { sums_.add_outer_products(*first, workspace.views(member), rows, part); });
      sums_.mark_begun(*first);
    }
  }
}

// A tile of rows goes through the whole run before the next does, so that what lies between stays in the first cache.
void RowGroup::run_rowwise(const Instruction* begin, const Instruction* end, const View* views, Range rows,
                           Size member) {
  for (Size row = rows.begin; row < rows.end; row += plan_.tuning.tile_rows) {
    Range tile = {row, std::min(rows.end, row + plan_.tuning.tile_rows)};
    for (const Instruction* instruction = begin; instruction != end; ++instruction) {
      if (instruction->kind == Instruction::kTotal) {
        sums_.add_total(*instruction, views, tile, member);
      } else {
        instruction->run(views, instruction->operands.data(), tile, instruction->width);
      }
    }
  }
}

}  // namespace funcrnn
