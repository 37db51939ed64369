#include "group.h"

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
  return (rows.size() + 4) * depth * product.width;
}

}  // namespace

Group::Group(const Plan& plan, const std::vector<Product>& products, std::vector<Row> rows, bool first, Arena& arena)
    : plan_(plan), products_(products), rows_(std::move(rows)), timetable_(plan, arena), sums_(plan, first, arena) {
  frames_.reserve(kPipelineDepth);
  frames_.emplace_back(plan, nullptr, arena);
  while (plan.tuning.pipelined && frames_.size() < kPipelineDepth) frames_.emplace_back(plan, &frames_[0], arena);
}

void Group::run(Crew& crew) {
  for (const Row& row : rows_) clear_inactive_steps(plan_, row);
  Size batches = divide_up(rows_.size(), plan_.tuning.rows_at_once);
  for (Size batch = 0; batch < batches; ++batch) {
    Range rows = Share{batch, batches}.of({0, Size(rows_.size())});
    timetable_.begin(rows_.data() + rows.begin, rows.size());
    timetable_.fill_each_row_once(frames_[0].block);
    run_phase(kStart, frames_[0], nullptr);
    plan_.tuning.pipelined ? run_pipelined(crew) : run_in_sequence(crew);
    timetable_.fill_each_row_once(frames_[0].block);
    run_phase(kFinish, frames_[0], nullptr);
  }
}

void Group::run_in_sequence(Crew& crew) {
  Frame& frame = frames_[0];
  for (timetable_.fill_next(frame.block); frame.block.turns; timetable_.fill_next(frame.block)) {
    for (Phase phase : {kBefore, kLoop, kAfter}) run_phase(phase, frame, &crew);
  }
}

// The first member runs the loop, while the others finish the block before and prepare the next.
void Group::run_pipelined(Crew& crew) {
  Size members = std::min(plan_.tuning.members, kPipelineDepth);
  Frame *ahead = &frames_[0], *current = &frames_[1], *behind = &frames_[2];
  current->block.turns = behind->block.turns = 0;
  for (timetable_.fill_next(ahead->block); ahead->block.turns || current->block.turns || behind->block.turns;) {
    crew.share(members, [&](Size member) {
      if (member == 0) run_phase(kLoop, *current, nullptr, member);
      if (member == members / 2) run_phase(kBefore, *ahead, nullptr, member);
      if (member == members - 1) run_phase(kAfter, *behind, nullptr, member);
    });
    std::swap(behind, current);
    std::swap(current, ahead);
    timetable_.fill_next(ahead->block);
  }
}

void Group::run_phase(Phase phase, Frame& frame, Crew* crew, Size member) {
  const Block& block = frame.block;
  if (plan_.phases[phase].empty() || !block.turns) return;
  if (phase != kLoop) return run_instructions(phase, frame, {block.all(), false, {}}, crew, member);
  // Every other step reads the matrices backwards, and so begins with what the step before left in the cache.
  for (Size k = 0; k < block.turns; ++k) {
    run_instructions(phase, frame, {block.turn(k), (block.first_turn + k) % 2 == 1, frame.wanted_by(k + 1)}, crew,
                     member);
  }
}

// A crew's members share the columns of each product and the rows of everything else. A guest comes at no fixed time,
// so it shares only the products, whose results are the same to the bit however their columns are dealt.
void Group::run_instructions(Phase phase, const Frame& frame, Turn turn, Crew* crew, Size member) {
  const Range rows = turn.rows;
  const Size members = crew ? plan_.tuning.members : 1;
  auto share = [&](Size pieces, const auto& work) {
    pieces > 1 ? crew->share(pieces, [&](Size piece) { work(Share{piece, pieces}); }) : work(Share{0, 1});
  };
  const std::vector<Instruction>& instructions = plan_.phases[phase];
  for (const Instruction *next = instructions.data(), *end = next + instructions.size(); next != end;) {
    const Instruction* first = next++;
    if (is_rowwise(*first)) {
      Size columns = first->width;
      for (; next != end && is_rowwise(*next); ++next) columns += next->width;
      share(rows.size() > 1 && rows.size() * columns >= kColumnsWorthSharing ? members : 1, [&](Share part) {
        run_rowwise(first, next, frame.views(member + part.piece), part.of(rows), member + part.piece);
      });
      continue;
    }
    Size pieces = members + (crew && crew->has_guest() && members == 1);
    if (pieces > 1 && multiply_adds(*first, rows) < kProductWorthSharing) pieces = 1;
    if (first->kind == Instruction::kProduct) {
      share(pieces, [&](Share part) {
        products_[first->number].run(frame.views(member), rows, part, turn.backwards,
                                     part.piece ? Wanted{} : turn.wanted);
      });
      turn.wanted = {};
    } else {
      share(pieces, [&](Share part) { sums_.add_outer_products(*first, frame.views(member), rows, part); });
      sums_.mark_begun(*first);
    }
  }
}

// A tile of rows goes through the whole run before the next does, so that what lies between stays in the first cache.
void Group::run_rowwise(const Instruction* begin, const Instruction* end, const View* views, Range rows, Size member) {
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
