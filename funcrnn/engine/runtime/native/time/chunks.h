// Equal chunks of a loop's steps, and the proof that they join up. The loop's result rests on nothing else.
//
// All chunks run at once, each from a guess. Then each runs again from its predecessor's last state, until it meets its
// earlier run. The first chunk starts from the true state. Any other is *proved* if its start has the very bits of its
// predecessor's last state, and that one is proved too. Only proved chunks count.
#pragma once

#include <deque>

#include "carried.h"
#include "group.h"

namespace funcrnn::in_time {

constexpr Size kTile = 16;  // Steps are transposed in whole tiles wherever possible.

// The distance to the next comparison of two runs, which are expected to meet after about `overlap` steps.
inline Size next_distance(Size done, Size overlap) { return round_up(std::max({kTile, overlap / 4, done / 3}), kTile); }

// A group of chunks for each of some threads, and the steps in each chunk.
struct Cut {
  Size groups, length;
};

class Chunks {
 public:
  Chunks(const Plan& plan, const KernelCode& lanes, Arena& arena)
      : plan_(plan), lanes_(lanes), arena_(arena), last_(plan.state_bytes) {}

  // Takes up the steps from `first` on. Each chunk then needs a start.
  void take(Size first, Cut cut, Size overlap);
  Size count() const { return cut_.groups * plan_.width; }
  void set_start(Size chunk, const State& state) { group_of(chunk).set_start(chunk % plan_.width, state); }

  // Gives the steps of the group that ran longest.
  Size run(ThreadTeam& team);

  // Makes each chunk's last state the start of the next. With `spreads_nan`, a NaN goes to all later starts too.
  void pass_last_states_on(bool spreads_nan);

  // Those whose start is not their predecessor's last state.
  Size count_unmet();

  // Adds the totals of the proved chunks to the loop's, and moves `state` to their end. Gives how many there are.
  Size accept_proved(State& state);

 private:
  Group& group_of(Size chunk) { return groups_[chunk / plan_.width]; }
  void get_last(Size chunk, State& state) { group_of(chunk).get_last(chunk % plan_.width, state); }
  bool follows_on(Size chunk);

  const Plan& plan_;
  const KernelCode& lanes_;
  Arena& arena_;
  std::deque<Group> groups_;
  Cut cut_ = {0, 0};
  State last_;
};

}  // namespace funcrnn::in_time
