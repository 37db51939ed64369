#include "chunks.h"

namespace funcrnn::in_time {

void Chunks::take(Size first, Cut cut, Size overlap) {
  cut_ = cut;
  std::vector<Size> ends;
  for (Size end = 0; end < cut.length; ends.push_back(end))
    end = std::min(end + next_distance(end, overlap), cut.length);
  while (Size(groups_.size()) < cut.groups) groups_.emplace_back(plan_, lanes_, arena_);
  for (Size i = 0; i < cut.groups; ++i) groups_[i].take(first + i * plan_.width * cut.length, ends, arena_);
}

Size Chunks::run(ThreadTeam& team) {
  std::vector<Size> steps(cut_.groups);
  // A thread takes the same stretch of the arrays in both directions, and so finds what it wrote in its own cache.
  team.share(cut_.groups, [&](Size i) { steps[i] = groups_[plan_.reverse ? cut_.groups - 1 - i : i].run(); });
  return *std::max_element(steps.begin(), steps.end());
}

void Chunks::pass_last_states_on(bool spreads_nan) {
  State start(plan_.state_bytes), before(plan_.state_bytes);
  for (Size chunk = 1; chunk < count(); ++chunk) {
    get_last(chunk - 1, start);
    if (spreads_nan) Carried(lanes_).copy_nans(before, start);
    set_start(chunk, start);
    std::swap(start, before);
  }
}

bool Chunks::follows_on(Size chunk) {
  get_last(chunk - 1, last_);
  return group_of(chunk).starts_from(chunk % plan_.width, last_);
}

Size Chunks::count_unmet() {
  Size unmet = 0;
  for (Size chunk = 1; chunk < count(); ++chunk) unmet += !follows_on(chunk);
  return unmet;
}

Size Chunks::accept_proved(State& state) {
  Size proved = 1;
  while (proved < count() && follows_on(proved)) ++proved;
  for (Size first = 0; first < proved; first += plan_.width) {
    group_of(first).add_totals(std::min(plan_.width, proved - first));
  }
  get_last(proved - 1, state);
  return proved;
}

}  // namespace funcrnn::in_time
